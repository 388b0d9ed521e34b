//! The check that each subscriber makes of each entry.

use std::fmt;
use std::rc::Rc;
use std::time::Instant;

use crate::tally::Tally;
use crate::token::{self, Mould};

/// A subscriber got an entry that was missing, repeated, altered or never sent. No amount of load excuses it.
#[derive(Debug)]
pub struct WrongEntry(pub String);

impl fmt::Display for WrongEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WrongEntry {}

/// A place in one thread's tokens. Give it what arrives, then call [`Self::arrived`].
pub struct Subscriber {
    thread: u32,
    /// The index of the token that must come next.
    next: u32,
    /// The tokens before this one are in the tally.
    counted: u32,
    mould: &'static Mould,
    tally: Rc<Tally>,
}

impl Subscriber {
    pub(crate) fn new(thread: u32, tally: Rc<Tally>) -> Self {
        Self { thread, next: 0, counted: 0, mould: Mould::get(), tally }
    }

    pub fn thread(&self) -> u32 {
        self.thread
    }

    /// How many tokens have passed the check.
    pub fn checked(&self) -> u32 {
        self.next
    }

    /// Checks one or more records, back to back.
    #[inline]
    pub fn check_records(&mut self, records: &[u8]) -> Result<(), WrongEntry> {
        for record in records.chunks(token::RECORD_BYTES) {
            self.step(self.mould.is_record(record, self.thread, self.next), record)?;
        }
        Ok(())
    }

    /// Checks one entry's JSON.
    #[inline]
    pub fn check_json(&mut self, json: &[u8]) -> Result<(), WrongEntry> {
        self.step(self.mould.is_json(json, self.thread, self.next), json)
    }

    /// Checks the text of one or more tokens, as a coalesced delta has it.
    pub fn check_text(&mut self, text: &[u8]) -> Result<(), WrongEntry> {
        text.chunks(token::TEXT_BYTES).try_for_each(|text| self.step(text == token::text(self.thread, self.next), text))
    }

    /// Counts and times the tokens checked since the last call.
    #[inline]
    pub fn arrived(&mut self, now: Instant) -> Result<(), WrongEntry> {
        let tokens = std::mem::replace(&mut self.counted, self.next)..self.next;
        if self.next > self.tally.sent(self.thread) {
            return Err(WrongEntry(format!("thread {} has a token {} that nobody sent", self.thread, self.next - 1)));
        }
        self.tally.delivered(self.thread, tokens, now);
        Ok(())
    }

    #[inline]
    fn step(&mut self, matches: bool, found: &[u8]) -> Result<(), WrongEntry> {
        if !matches {
            return Err(self.mismatch(found));
        }
        self.next += 1;
        Ok(())
    }

    #[cold]
    fn mismatch(&self, found: &[u8]) -> WrongEntry {
        let Self { thread, next, .. } = self;
        let (expected, found) = (token::text(*thread, *next), &found[..found.len().min(300)]);
        WrongEntry(format!(
            "thread {thread} should have gone on with token {next}, \"{}\", but gave \"{}\"",
            expected.escape_ascii(),
            found.escape_ascii()
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A subscriber of thread 1, to which three tokens were sent.
    fn subscriber() -> Subscriber {
        let tally = Tally::new(2);
        tally.send(1, 3);
        Subscriber::new(1, tally)
    }

    /// Whether these tokens pass as records, as JSON and as text.
    fn passes(tokens: &[(u32, u32)]) -> [bool; 3] {
        type Write = fn(&mut Vec<u8>, u32, u32);
        type Check = fn(&mut Subscriber, &[u8]) -> Result<(), WrongEntry>;
        let forms: [(Write, Check); 3] = [
            (|out, thread, index| Mould::get().write_record(out, thread, index), Subscriber::check_records),
            (|out, thread, index| Mould::get().write_json(out, thread, index), Subscriber::check_json),
            (|out, thread, index| out.extend(token::text(thread, index)), Subscriber::check_text),
        ];
        forms.map(|(write, check)| {
            let mut subscriber = subscriber();
            tokens.iter().all(|&(thread, index)| {
                let mut bytes = Vec::new();
                write(&mut bytes, thread, index);
                check(&mut subscriber, &bytes).and_then(|()| subscriber.arrived(Instant::now())).is_ok()
            })
        })
    }

    #[test]
    fn only_the_tokens_that_were_sent_pass_and_only_in_order() {
        assert_eq!(passes(&[(1, 0), (1, 1), (1, 2)]), [true; 3]);
        assert_eq!(passes(&[(1, 0), (1, 2)]), [false; 3], "missing");
        assert_eq!(passes(&[(1, 0), (1, 0)]), [false; 3], "repeated");
        assert_eq!(passes(&[(1, 0), (0, 1)]), [false; 3], "from another thread");
        assert_eq!(passes(&[(1, 0), (1, 1), (1, 2), (1, 3)]), [false; 3], "never sent");
    }

    #[test]
    fn any_altered_byte_but_the_time_fails() {
        let mut record = Vec::new();
        Mould::get().write_record(&mut record, 1, 0);
        let unnoticed = (0..record.len()).filter(|&at| {
            let mut altered = record.clone();
            altered[at] ^= 1;
            subscriber().check_records(&altered).is_ok()
        });
        assert_eq!(unnoticed.collect::<Vec<_>>(), [2, 3, 4, 5, 6, 7]);
        assert!(subscriber().check_records(&record[..record.len() - 1]).is_err());
    }
}
