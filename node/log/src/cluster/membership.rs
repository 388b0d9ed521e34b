//! Changes to the roster: invitations, admission, draining and removal.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fascicle_wire::cluster::{Invited, Standing};
use fascicle_wire::journal::RequestId;
use fascicle_wire::{Code, Fault};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::identity::Credentials;
use super::invitation::{Invitation, secret_digest};
use super::start::{Admission, is_loopback};
use super::{Cluster, Roster};
use crate::MetaChange;
use crate::peer::{self, Application};
use crate::propose::now_ms;
use crate::raft::NodeId;

const ROSTER: &str = "cluster/roster";
const INVITATIONS: &str = "cluster/invitation/";
const DEFAULT_LIFE_S: u64 = 3600;
const MAX_LIFE_S: u64 = 30 * 86_400;
/// An old invitation is kept this long, so that its refusal can say what became of it.
const REMEMBERED_MS: u64 = 7 * 86_400_000;
const MAX_INVITATIONS: usize = 1000;
/// Reports go from every node to every other.
const MAX_MEMBERS: usize = 64;

#[derive(Serialize, Deserialize)]
struct Record {
    expires_ms: u64,
    /// Of the request that made it, if that had an idempotency key.
    request: Option<String>,
    used_by: Option<NodeId>,
}

impl Cluster {
    pub async fn invite(&self, life_s: Option<u64>, request: Option<RequestId>) -> Result<Invited, Fault> {
        let life_s = life_s.unwrap_or(DEFAULT_LIFE_S);
        if !(1..=MAX_LIFE_S).contains(&life_s) {
            return Err(Fault::bad_request(format_args!("expiresInS must be from 1 to {MAX_LIFE_S} (30 days)")));
        }
        let (secret, request) = match request {
            Some(RequestId::Key { key, hash }) => (self.identity.derive_secret(&key), Some(hash.to_string())),
            _ => (super::invitation::random_secret()?, None),
        };
        let key = format!("{INVITATIONS}{}", secret_digest(&secret));
        let (roster, expires_ms) = self
            .edit(|_, changes| {
                if let Some(earlier) = self.stored::<Record>(&key)?.1 {
                    let conflict = || Fault::new(Code::Conflict, "the idempotency key was used for another request");
                    return (earlier.request == request).then_some(earlier.expires_ms).ok_or_else(conflict);
                }
                let mut open = 0;
                for (key, value) in self.local.storage.meta.scan(INVITATIONS) {
                    let record: Record = parse(&value)?;
                    open += usize::from(record.used_by.is_none() && record.expires_ms > now_ms());
                    if record.expires_ms + REMEMBERED_MS < now_ms() {
                        changes.push(MetaChange { key, value: None, expect: None });
                    }
                }
                if open >= MAX_INVITATIONS {
                    let message = format_args!("{MAX_INVITATIONS} invitations are open; use them, or let them expire");
                    return Err(Fault::new(Code::Conflict, message));
                }
                let record = Record { expires_ms: now_ms() + life_s * 1000, request: request.clone(), used_by: None };
                changes.push(put(&key, &record, None));
                Ok(record.expires_ms)
            })
            .await?;
        let staying = roster.present().filter(|(_, member)| member.standing != Standing::Leaving);
        let addresses: Vec<_> = staying.map(|(_, member)| member.addresses.peer.clone()).collect();
        let loopback_only = addresses.iter().all(|address| is_loopback(address));
        let invitation = Invitation { fingerprint: self.identity.fingerprint(), secret, addresses }.to_string();
        Ok(Invited { invitation, expires_ms, loopback_only })
    }

    /// Asking again with the same key and invitation gives the same answer.
    pub(super) async fn consider(&self, key: String, application: Application) -> Result<Admission, Fault> {
        let refuse =
            |why: &str| Fault::new(Code::Forbidden, format_args!("{why}; `fascicle cluster invite` makes another"));
        let record_key = format!("{INVITATIONS}{}", secret_digest(&application.secret));
        let (roster, node) = self
            .edit(|roster, changes| {
                let (before, record) = self.stored::<Record>(&record_key)?;
                let mut record =
                    record.ok_or_else(|| refuse("the invitation is unknown to this cluster, or long expired"))?;
                let known = roster.with_key(&key).map(|(node, member)| (node, member.standing));
                let node = match known {
                    Some((node, Standing::Removed)) => return Err(peer::removed(node)),
                    Some((node, _)) if record.used_by == Some(node) => node,
                    _ if record.used_by.is_some() => return Err(refuse("the invitation has already been used")),
                    _ if record.expires_ms < now_ms() => return Err(refuse("the invitation has expired")),
                    Some((node, _)) => node,
                    None if roster.present().count() >= MAX_MEMBERS => {
                        return Err(Fault::new(
                            Code::Forbidden,
                            format_args!("a cluster has at most {MAX_MEMBERS} nodes"),
                        ));
                    }
                    None => roster.admit(key.clone(), application.addresses.clone()),
                };
                if record.used_by.replace(node).is_none() {
                    changes.push(put(&record_key, &record, before));
                }
                Ok(node)
            })
            .await?;
        tracing::info!("admitted node {node}");
        let authority = self.identity.credentials().authority.clone();
        Ok(Admission { node, authority, shards: self.shards, roster })
    }

    pub async fn set_standing(&self, node: NodeId, standing: Standing) -> Result<(), Fault> {
        let conflict = |why: &str| Err(Fault::new(Code::Conflict, format_args!("node {node} {why}")));
        let change = |roster: &mut Roster, _: &mut _| {
            let unknown = format_args!("there is no node {node}; `fascicle cluster status` lists them");
            let before = roster.members.get(&node).ok_or_else(|| Fault::new(Code::NotFound, unknown))?.standing;
            let has_other = |wanted: &[Standing]| {
                roster.present().any(|(other, member)| other != node && wanted.contains(&member.standing))
            };
            match (before, standing) {
                (Standing::Removed, Standing::Leaving | Standing::Removed) => return Ok(()),
                (Standing::Removed, _) => return conflict("was removed"),
                (Standing::Leaving, Standing::Active | Standing::Draining) => return conflict("is being removed"),
                (_, Standing::Leaving) if !has_other(&[Standing::Active, Standing::Draining]) => {
                    return conflict("is the last node, and its data would be lost");
                }
                (_, Standing::Draining) if !has_other(&[Standing::Active]) => {
                    return conflict("is the last node that takes work");
                }
                _ => {}
            }
            roster.members.entry(node).and_modify(|member| member.standing = standing);
            Ok(())
        };
        self.edit(change).await.map(drop)
    }

    /// Takes each roster that the metadata group commits.
    pub(super) async fn follow_roster(self: Arc<Self>) {
        let mut changes = self.local.storage.meta.changes();
        loop {
            self.adopt_stored_roster();
            _ = changes.changed().await;
        }
    }

    pub(super) fn adopt_stored_roster(&self) {
        match self.stored(ROSTER) {
            Ok((_, roster)) => roster.into_iter().for_each(|roster| self.members.adopt(roster)),
            Err(fault) => tracing::error!("{fault}"),
        }
    }

    /// Keeps the roster's file, the links and the clients' addresses in step with the roster.
    pub(super) async fn act_on_roster(self: Arc<Self>) {
        let (mut changes, mut expelled) = (self.members.changes(), self.peers.expelled().subscribe());
        let mut before = Arc::<Roster>::default();
        loop {
            let mut roster = changes.borrow_and_update().clone();
            if expelled.borrow_and_update().is_some() {
                Arc::make_mut(&mut roster).members.entry(self.me).and_modify(|own| own.standing = Standing::Removed);
            }
            for (node, member) in roster.present() {
                if before.members.get(&node).is_some_and(|old| old.addresses.peer != member.addresses.peer) {
                    self.peers.moved(node);
                }
            }
            self.client_addresses.send_replace(self.list_client_addresses(&roster));
            let (dir, saved) = (self.dir.clone(), roster.clone());
            if let Ok(Err(fault)) = tokio::task::spawn_blocking(move || saved.save(&dir)).await {
                tracing::warn!("{fault}");
            }
            if roster.present().all(|(node, _)| node != self.me) {
                let dir = self.dir.clone();
                tokio::task::spawn_blocking(move || Credentials::erase_keys(&dir)).await.ok();
                return self.local.storage.health.fail(peer::removed(self.me));
            }
            before = roster;
            tokio::select! {
                _ = changes.changed() => {}
                _ = expelled.changed() => {}
            }
        }
    }

    pub(super) fn list_client_addresses(&self, roster: &Roster) -> Vec<String> {
        let others = roster.present().filter(|(node, _)| *node != self.me);
        [&self.addresses]
            .into_iter()
            .chain(others.map(|(_, member)| &member.addresses))
            .map(|at| at.client.clone())
            .collect()
    }

    /// Writes this node's addresses into the roster, if it has moved.
    pub(super) async fn register(self: Arc<Self>) {
        let has_moved = |roster: &Arc<Roster>| {
            roster.version > 0 && roster.members.get(&self.me).is_some_and(|own| own.addresses != self.addresses)
        };
        loop {
            _ = self.members.changes().wait_for(has_moved).await;
            if self.edit(|_, _| Ok(())).await.is_err() {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    }

    /// Changes the roster, and other keys with it, starting again if another node changes them first.
    async fn edit<T>(
        &self,
        mut change: impl FnMut(&mut Roster, &mut Vec<MetaChange>) -> Result<T, Fault>,
    ) -> Result<(Roster, T), Fault> {
        loop {
            self.sync_meta().await?;
            let (before, stored) = self.stored::<Roster>(ROSTER)?;
            // A lone node stores none until it first invites.
            let mut roster = stored.clone().unwrap_or_else(|| Roster::clone(&self.members.now()));
            roster.members.entry(self.me).and_modify(|own| own.addresses = self.addresses.clone());
            let mut changes = Vec::new();
            let answer = change(&mut roster, &mut changes)?;
            if stored.as_ref() != Some(&roster) {
                roster.version += 1;
                changes.push(put(ROSTER, &roster, before));
            }
            match if changes.is_empty() { Ok(()) } else { self.write_meta(changes).await } {
                Err(fault) if fault.code == Code::Conflict => continue,
                outcome => outcome?,
            }
            self.members.adopt(roster.clone());
            return Ok((roster, answer));
        }
    }

    fn stored<T: DeserializeOwned>(&self, key: &str) -> Result<(Option<Bytes>, Option<T>), Fault> {
        let bytes = self.local.storage.meta.get(key);
        let value = bytes.as_deref().map(parse).transpose()?;
        Ok((bytes, value))
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Fault> {
    serde_json::from_slice(bytes).map_err(|error| Fault::internal(error).within("the cluster's metadata"))
}

fn put(key: &str, value: &impl Serialize, before: Option<Bytes>) -> MetaChange {
    let value = serde_json::to_vec(value).expect("its keys are numbers and text");
    MetaChange { key: key.into(), value: Some(value.into()), expect: Some(before) }
}
