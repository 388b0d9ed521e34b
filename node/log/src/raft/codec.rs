//! The flat form of openraft's types, on disk and between peers.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::{EmptyNode, EntryPayload};

use super::{Command, Entry, LogId, Membership, NodeId, SnapshotMeta, StoredMembership, Vote};
use crate::codec::{Put, Reader};

const BLANK: u8 = 0;
const COMMAND: u8 = 1;
const MEMBERSHIP: u8 = 2;

pub fn put_vote(out: &mut Vec<u8>, vote: &Vote) {
    put_leader(out, &vote.leader_id);
    out.push(vote.committed.into());
}

pub fn get_vote(reader: &mut Reader<'_>) -> Option<Vote> {
    Some(Vote { leader_id: get_leader(reader)?, committed: reader.flag()? })
}

pub fn put_log_id(out: &mut Vec<u8>, log_id: Option<&LogId>) {
    out.push(log_id.is_some().into());
    if let Some(log_id) = log_id {
        put_leader(out, &log_id.leader_id);
        out.put_number(log_id.index);
    }
}

pub fn get_log_id(reader: &mut Reader<'_>) -> Option<Option<LogId>> {
    reader.optional(|reader| Some(LogId::new(get_leader(reader)?, reader.number().filter(|index| *index < u64::MAX)?)))
}

pub fn put_entry(out: &mut Vec<u8>, entry: &Entry) {
    put_log_id(out, Some(&entry.log_id));
    match &entry.payload {
        EntryPayload::Blank => out.push(BLANK),
        EntryPayload::Normal(command) => {
            out.push(COMMAND);
            out.put_bytes(&command.0);
        }
        EntryPayload::Membership(membership) => {
            out.push(MEMBERSHIP);
            put_membership(out, membership);
        }
    }
}

/// `reader` reads from `source`, whose bytes the entry shares.
pub fn get_entry(reader: &mut Reader<'_>, source: &Bytes) -> Option<Entry> {
    let log_id = get_log_id(reader)??;
    let payload = match reader.byte()? {
        BLANK => EntryPayload::Blank,
        COMMAND => EntryPayload::Normal(Command(source.slice_ref(reader.bytes()?))),
        MEMBERSHIP => EntryPayload::Membership(get_membership(reader)?),
        _ => return None,
    };
    Some(Entry { log_id, payload })
}

pub fn put_snapshot_meta(out: &mut Vec<u8>, meta: &SnapshotMeta) {
    put_log_id(out, meta.last_log_id.as_ref());
    put_log_id(out, meta.last_membership.log_id().as_ref());
    put_membership(out, meta.last_membership.membership());
}

pub fn get_snapshot_meta(reader: &mut Reader<'_>) -> Option<SnapshotMeta> {
    let last_log_id = get_log_id(reader)?;
    let last_membership = StoredMembership::new(get_log_id(reader)?, get_membership(reader)?);
    Some(SnapshotMeta { last_log_id, last_membership })
}

fn put_leader(out: &mut Vec<u8>, leader: &LeaderId<u64, NodeId>) {
    out.put_number(leader.term);
    out.put_number(leader.node_id);
}

fn get_leader(reader: &mut Reader<'_>) -> Option<LeaderId<u64, NodeId>> {
    Some(LeaderId { term: reader.number()?, node_id: reader.number()? })
}

fn put_membership(out: &mut Vec<u8>, membership: &Membership) {
    let nodes = membership.nodes().map(|(id, _)| *id).collect();
    out.put_number(membership.get_joint_config().len() as u64);
    for ids in membership.get_joint_config().iter().chain([&nodes]) {
        out.put_number(ids.len() as u64);
        ids.iter().for_each(|id| out.put_number(*id));
    }
}

fn get_membership(reader: &mut Reader<'_>) -> Option<Membership> {
    fn ids(reader: &mut Reader<'_>) -> Option<BTreeSet<NodeId>> {
        (0..reader.number()?).map(|_| reader.number()).collect()
    }
    let voters = (0..reader.number()?).map(|_| ids(reader)).collect::<Option<_>>()?;
    let nodes: BTreeMap<_, _> = ids(reader)?.into_iter().map(|id| (id, EmptyNode::default())).collect();
    Membership::new(voters, nodes).ok()
}
