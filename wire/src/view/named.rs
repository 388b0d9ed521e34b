//! The earlier entries that one entry repeats in the `agent` view.

use std::collections::{BTreeMap, VecDeque};

use crate::{Entry, Payload};

/// Gathers the entries that an entry names, without knowing where they are stored or whether reading them waits.
///
/// Answer each [`wanted`](Self::wanted) with a [`supply`](Self::supply). A message whose entries are not supplied is
/// shown as omitted.
#[derive(Debug, Default)]
pub struct Named {
    wanted: VecDeque<u64>,
    found: BTreeMap<u64, Entry>,
}

impl Named {
    pub fn by(entry: &Entry) -> Self {
        let mut named = Self::default();
        named.want_parts(entry);
        let messages = match &entry.payload {
            Payload::TurnEnd(end) => {
                named.wanted.extend(end.message);
                &end.results
            }
            Payload::ToolUpdate(update) => {
                named.wanted.extend(update.call);
                &None
            }
            Payload::ToolResult(result) => &result.messages,
            Payload::PathwayComplete(ending) => &ending.messages,
            Payload::PathwayAbort(ending) => &ending.messages,
            Payload::PathwayError(ending) => &ending.messages,
            _ => &None,
        };
        named.wanted.extend(messages.iter().flatten());
        named.wanted.retain(|seq| (1..entry.time.seq).contains(seq));
        named
    }

    /// For entries that are at hand.
    pub fn find(entry: &Entry, mut lookup: impl FnMut(u64) -> Option<Entry>) -> Self {
        let mut named = Self::by(entry);
        while let Some(seq) = named.wanted() {
            lookup(seq).into_iter().for_each(|found| named.supply(found));
        }
        named
    }

    /// The `seq` of the next entry to look up.
    pub fn wanted(&mut self) -> Option<u64> {
        std::iter::from_fn(|| self.wanted.pop_front()).find(|seq| !self.found.contains_key(seq))
    }

    pub fn supply(&mut self, entry: Entry) {
        self.want_parts(&entry);
        self.found.insert(entry.time.seq, entry);
    }

    /// The parts of a model's message come next, so that a caller who stops early has whole messages.
    fn want_parts(&mut self, entry: &Entry) {
        if let Payload::ModelEnd(end) = &entry.payload {
            for seq in [end.thinking, end.message].into_iter().flatten().filter(|seq| (1..entry.time.seq).contains(seq))
            {
                self.wanted.push_front(seq);
            }
        }
    }

    /// Each entry is given out once, so events are never much larger than what was supplied.
    pub(super) fn take(&mut self, seq: u64) -> Option<Entry> {
        self.found.remove(&seq)
    }
}
