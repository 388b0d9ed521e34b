//! What callers ask of capsules: to answer escalations, and to install and remove modules.

use std::sync::Arc;
use std::time::Duration;

use fascicle_actors::Awake;
use fascicle_actors::capsule::{Capsules, Decision, Escalation, Options, Session, thread_of_escalation};
use fascicle_log::Log;
use fascicle_wire::api::Scope;
use fascicle_wire::journal::Table;
use fascicle_wire::payload::CapsuleManifest;
use fascicle_wire::{Code, Fault};
use serde::{Deserialize, Serialize};

use super::workspaces::Cluster;
use super::{Operation, Service, owner};
use crate::{Caller, Settings};

const PAGE: usize = 256;

pub(super) fn capsules(log: &Log, settings: &Settings) -> Arc<Capsules> {
    Capsules::new(Options {
        sandbox: settings.sandbox,
        // A command that could edit `agent.toml` could have its own policy reloaded.
        hidden: settings.agent.iter().flat_map(|folder| [".env", "agent.toml"].map(|file| folder.join(file))).collect(),
        command_time: Duration::from_secs(settings.limits.command_s),
        peers: Some(Arc::new(Cluster(log.clone()))),
        ..Options::new(settings.data.clone().unwrap_or_default())
    })
}

impl Service {
    pub(super) fn offer_capsules(&self) {
        self.offer::<Decide>();
        self.offer::<InstallModule>();
        self.offer::<RemoveModule>();
        self.offer_workspaces();
    }

    /// Says which sandbox commands get. It starts one to find out, so it runs beside the node's start.
    pub(super) async fn report_sandbox(self) {
        match self.capsules().tier().await {
            Ok(fascicle_actors::capsule::Tier::Off) => tracing::warn!("commands run with no sandbox"),
            Ok(tier) => tracing::info!(%tier, "commands run in a sandbox"),
            Err(cause) => tracing::warn!("commands will be refused: {cause}"),
        }
    }

    /// The cluster's pending escalations that `caller` may read or answer, the oldest first.
    pub async fn escalations(&self, caller: &Caller) -> Result<Vec<Escalation>, Fault> {
        let scope = if caller.has(Scope::Approve).is_ok() { Scope::Approve } else { Scope::Read };
        caller.has(scope)?;
        if scope == Scope::Read {
            caller.may_see_internals()?;
        }
        let shards = (0..self.log().shard_count()).map(|shard| self.escalations_in(shard));
        let mut pending = futures_util::future::try_join_all(shards).await?.concat();
        pending.retain(|escalation| caller.may_on(scope, &escalation.thread_id).is_ok());
        pending.sort_by_key(|escalation| escalation.created_ms);
        Ok(pending)
    }

    async fn escalations_in(&self, shard: u16) -> Result<Vec<Escalation>, Fault> {
        let mut found: Vec<Escalation> = Vec::new();
        loop {
            let after = found.last().map(|last| (last.thread_id.as_str(), last.escalation_id.as_str()));
            let page = owner::patiently(true, || self.log().scan_notes(shard, Table::Escalation, after, PAGE)).await?;
            for (.., value) in &page {
                found.push(serde_json::from_slice(value).map_err(Fault::internal)?);
            }
            if page.len() < PAGE {
                return Ok(found);
            }
        }
    }

    /// Returns the decision that stands. Giving the same answer again changes nothing.
    pub async fn decide(
        &self,
        caller: &Caller,
        id: &str,
        allow: bool,
        reason: Option<String>,
    ) -> Result<Decision, Fault> {
        caller.has(Scope::Approve)?;
        let unknown = || Fault::new(Code::NotFound, "there is no such escalation; `fascicle escalations` lists them");
        let thread = thread_of_escalation(id).filter(|thread| id.len() < 1024 && self.check_length("", thread).is_ok());
        let thread = thread.ok_or_else(unknown)?;
        caller.may_on(Scope::Approve, &thread)?;
        if reason.as_ref().is_some_and(|reason| reason.len() > 4096) {
            return Err(Fault::new(Code::TooLarge, "reason is past the limit of 4096 bytes"));
        }
        let (shard, decision) =
            (self.log().shard_of(&thread), Decision { allow, by: caller.name().to_owned(), reason });
        match self.on_owner(shard, Decide { thread, id: id.to_owned(), decision }).await {
            Err(fault) if matches!(fault.code, Code::NotFound | Code::Gone | Code::BadRequest) => Err(unknown()),
            decided => decided,
        }
    }

    /// Like a thread's settings, its modules are the operator's to choose.
    pub async fn install_module(
        &self,
        caller: &Caller,
        thread: String,
        package: String,
        name: Option<String>,
    ) -> Result<CapsuleManifest, Fault> {
        caller.may_on(Scope::Admin, &thread)?;
        self.check_length("the thread's id", &thread)?;
        self.check_length("module", name.as_deref().unwrap_or(&package))?;
        self.on_owner(self.log().shard_of(&thread), InstallModule { thread, package, name }).await
    }

    pub async fn remove_module(&self, caller: &Caller, thread: String, module: String) -> Result<u64, Fault> {
        caller.may_on(Scope::Admin, &thread)?;
        self.check_length("the thread's id", &thread)?;
        self.on_owner(self.log().shard_of(&thread), RemoveModule { thread, module }).await
    }

    /// On the thread's owner. It stays awake while the first of the two is held.
    pub(super) async fn session(&self, thread: &str) -> Result<(Awake, Arc<Session>), Fault> {
        let awake = self.actors().wake(thread).await?;
        let session =
            awake.extension().ok_or_else(|| Fault::bad_request("the thread has no agent, and so no capsule"))?;
        Ok((awake, session))
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Decide {
    thread: String,
    id: String,
    decision: Decision,
}

impl Operation for Decide {
    const SERVICE: u8 = 0x14;
    type Output = Decision;

    async fn perform(self, service: &Service) -> Result<Decision, Fault> {
        let (_awake, session) = service.session(&self.thread).await?;
        session.decide(&self.id, self.decision).await
    }

    fn is_repeatable(&self) -> bool {
        true
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct InstallModule {
    thread: String,
    package: String,
    name: Option<String>,
}

impl Operation for InstallModule {
    const SERVICE: u8 = 0x15;
    type Output = CapsuleManifest;

    async fn perform(self, service: &Service) -> Result<CapsuleManifest, Fault> {
        let (_awake, session) = service.session(&self.thread).await?;
        session.install_module(&self.package, self.name).await
    }

    fn is_repeatable(&self) -> bool {
        true
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct RemoveModule {
    thread: String,
    module: String,
}

impl Operation for RemoveModule {
    const SERVICE: u8 = 0x16;
    type Output = u64;

    async fn perform(self, service: &Service) -> Result<u64, Fault> {
        let (_awake, session) = service.session(&self.thread).await?;
        session.remove_module(&self.module).await
    }
}
