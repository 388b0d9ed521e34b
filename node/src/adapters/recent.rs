//! A thread's inputs, newest first, as the model's context still has them.

use std::collections::{HashMap, HashSet};

use fascicle_log::Log;
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::journal::Read;
use fascicle_wire::payload::ClientMessage;
use fascicle_wire::{Fault, Filter, Kind, NewEntry, Payload, Run};

use super::chat::hash;

/// The usual request needs only the last run, so the log is read backwards, in windows that grow.
const FIRST_WINDOW: u64 = 256;
const LARGEST_WINDOW: u64 = 16_384;
const READ_BYTES: u32 = 1 << 20;

/// A message that was given to the thread's agent from outside.
#[derive(Clone, Debug, Default)]
pub struct Input {
    /// The `seq` of its `input:queued`.
    pub seq: u64,
    pub invocation: String,
    pub client: Option<Box<ClientMessage>>,
    pub text_hash: u128,
    /// It joined an invocation that another message started.
    pub joins: bool,
    pub has_ended: bool,
    /// It never entered the conversation.
    pub is_withdrawn: bool,
    /// The `seq` from which the conversation can be cut to remove it; `None` once a summary covers it.
    pub cut: Option<u64>,
}

pub struct Recent<'a> {
    log: &'a Log,
    thread: &'a str,
    /// The entries up to here are yet to be read.
    unread: u64,
    window: u64,
    /// What is left of the window, oldest first.
    facts: Vec<(u64, Fact)>,
    later: Later,
}

enum Fact {
    Queued(Input),
    Started { input: u64, is_nested: bool },
    Withdrawn { input: u64 },
    Ended(String),
    Forgot { from: u64 },
    Compacted { through: u64 },
}

/// What the entries after the present one have said.
#[derive(Default)]
struct Later {
    ended: HashSet<String>,
    /// By input, the `seq` at which it left the queue.
    taken: HashMap<u64, u64>,
    withdrawn: HashSet<u64>,
    nested: HashSet<u64>,
    /// The first `seq` of what resets have removed.
    forgotten: Option<u64>,
    /// The inputs that they removed.
    gone: HashSet<u64>,
    compacted: u64,
}

impl<'a> Recent<'a> {
    pub fn new(log: &'a Log, thread: &'a ThreadInfo) -> Self {
        Self {
            log,
            thread: &thread.id,
            unread: thread.seq,
            window: FIRST_WINDOW,
            facts: Vec::new(),
            later: Later::default(),
        }
    }

    pub async fn next(&mut self) -> Result<Option<Input>, Fault> {
        while self.later.forgotten.is_none_or(|from| from > 1) {
            match self.facts.pop() {
                Some((seq, fact)) => {
                    if let Some(input) = self.later.precede(seq, fact) {
                        return Ok(Some(input));
                    }
                }
                // `thread:start` says nothing.
                None if self.unread <= 1 => break,
                None => self.read_window().await?,
            }
        }
        Ok(None)
    }

    async fn read_window(&mut self) -> Result<(), Fault> {
        let (end, mut after) = (self.unread, self.unread.saturating_sub(self.window));
        (self.unread, self.window) = (after, (2 * self.window).min(LARGEST_WINDOW));
        while after < end {
            let filter = Filter { without_deltas: true, ..Filter::default() };
            let max_entries = (end - after) as u32;
            let read = Read { thread: self.thread.into(), after, filter, max_entries, max_bytes: READ_BYTES };
            let slice = self.log.read(read).await?;
            for (seq, record) in slice.runs.iter().flat_map(Run::iter).take_while(|(seq, _)| *seq <= end) {
                if record.kind().is_some_and(Fact::is_told_by) {
                    self.facts.extend(Fact::of(record.to_new_entry()?).map(|fact| (seq, fact)));
                }
            }
            after = slice.through;
        }
        Ok(())
    }
}

impl Fact {
    fn is_told_by(kind: Kind) -> bool {
        use Kind::*;
        kind.is_ending()
            || matches!(kind, InputQueued | PathwayStart | InputWithdrawn | ContextReset | ContextCompacted)
    }

    fn of(entry: NewEntry) -> Option<Self> {
        Some(match entry.payload {
            Payload::InputQueued(input) => Self::Queued(Input {
                invocation: entry.invocation_id?,
                client: input.client,
                text_hash: hash(&input.content),
                joins: input.joins == Some(true),
                ..Input::default()
            }),
            Payload::PathwayStart(start) => Self::Started { input: start.input?, is_nested: start.parent.is_some() },
            Payload::InputWithdrawn(withdrawn) => Self::Withdrawn { input: withdrawn.input? },
            Payload::ContextReset(reset) => Self::Forgot { from: reset.from.unwrap_or(1) },
            Payload::ContextCompacted(compacted) => Self::Compacted { through: compacted.through },
            _ => Self::Ended(entry.invocation_id?),
        })
    }
}

impl Later {
    fn precede(&mut self, seq: u64, fact: Fact) -> Option<Input> {
        match fact {
            Fact::Ended(invocation) => drop(self.ended.insert(invocation)),
            Fact::Started { input, is_nested } => {
                self.nested.extend(is_nested.then_some(input));
                self.take(input, seq);
            }
            Fact::Withdrawn { input } => {
                self.withdrawn.insert(input);
                self.take(input, seq);
            }
            Fact::Forgot { from } => self.forgotten = Some(self.forgotten.map_or(from, |later| later.min(from))),
            Fact::Compacted { through } if self.is_forgotten(through) => {}
            Fact::Compacted { through } => self.compacted = self.compacted.max(through),
            Fact::Queued(input) => {
                let cut = self.taken.remove(&seq).unwrap_or(seq);
                let (is_withdrawn, has_ended) = (self.withdrawn.remove(&seq), self.ended.contains(&input.invocation));
                if !(self.nested.remove(&seq) | self.gone.remove(&seq) || self.is_forgotten(seq)) {
                    return Some(Input {
                        seq,
                        has_ended,
                        is_withdrawn,
                        cut: (cut > self.compacted).then_some(cut),
                        ..input
                    });
                }
            }
        }
        None
    }

    fn take(&mut self, input: u64, seq: u64) {
        self.taken.insert(input, seq);
        self.gone.extend(self.is_forgotten(seq).then_some(input));
    }

    fn is_forgotten(&self, seq: u64) -> bool {
        self.forgotten.is_some_and(|from| seq >= from)
    }
}
