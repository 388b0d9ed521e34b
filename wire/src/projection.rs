//! What a reader wants of a thread: which entries, and in which shape.

use serde::{Deserialize, Serialize};

use crate::{Batch, BatchBuilder, Kind, Record, Run};

/// The shape in which entries are shown.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
#[serde(rename_all = "camelCase")]
pub enum View {
    /// The entries themselves.
    #[default]
    Entries,
    /// Logged events with dotted types, such as `assistant.delta`.
    Events,
    /// The ten events of an agent loop, from `agent_start` to `agent_end`.
    Agent,
}

/// Which entries a reader sees. Its cursor passes the hidden ones all the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Filter {
    pub without_deltas: bool,
    /// Only the entries of this invocation.
    pub invocation: Option<String>,
    /// Without reasoning, commands or costs. That also takes fields out of entries, which only [`Self::apply`] does.
    pub conversation_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Projection {
    pub view: View,
    pub filter: Filter,
}

impl Filter {
    pub fn keeps_all(&self) -> bool {
        !self.without_deltas && self.invocation.is_none() && !self.conversation_only
    }

    pub fn keeps(&self, record: &Record<'_>) -> bool {
        !(self.without_deltas && record.is_delta())
            && self.invocation.as_ref().is_none_or(|id| id.as_bytes() == record.invocation_bytes())
    }

    /// The stretches of `run` that pass. They share its bytes, unless fields were taken out.
    pub fn apply(&self, run: &Run) -> Vec<Run> {
        if self.keeps_all() {
            return vec![run.clone()];
        }
        if self.conversation_only {
            return self.redact(run);
        }
        let mut stretches: Vec<(u64, u32, std::ops::Range<usize>)> = Vec::new();
        let mut at = 0;
        for (seq, record) in run.iter() {
            let end = at + record.as_bytes().len();
            if self.keeps(&record) {
                match stretches.last_mut() {
                    Some((_, count, range)) if range.end == at => (*count, range.end) = (*count + 1, end),
                    _ => stretches.push((seq, 1, at..end)),
                }
            }
            at = end;
        }
        let cut =
            |(first, count, range)| Run { first, batch: Batch::from_parts(run.batch.bytes().slice(range), count) };
        stretches.into_iter().map(cut).collect()
    }

    fn redact(&self, run: &Run) -> Vec<Run> {
        let mut stretches: Vec<(u64, BatchBuilder)> = Vec::new();
        for (seq, record) in run.iter().filter(|(_, record)| self.keeps(record)) {
            let is_plain = record.kind() == Some(Kind::MessageDelta) && !record.has_billing();
            let redacted = (!is_plain).then(|| record.to_new_entry().ok()?.into_conversation());
            if matches!(redacted, Some(None)) {
                continue;
            }
            let (first, mut batch) = stretches
                .pop_if(|(first, batch)| *first + u64::from(batch.count()) == seq)
                .unwrap_or((seq, BatchBuilder::default()));
            match redacted.flatten() {
                Some(entry) => batch.push(&entry, record.ms()).expect("its ids came from a record"),
                None => batch.push_record(&record),
            }
            stretches.push((first, batch));
        }
        stretches.into_iter().map(|(first, batch)| Run { first, batch: batch.finish() }).collect()
    }
}
