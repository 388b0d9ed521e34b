//! Entries of any size, and a check that finds their texts in records and in JSON alike.

use std::rc::Rc;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use fascicle_client::wire::{NewEntry, Payload};
use fascicle_loadtest::token::{self, TEXT_BYTES};
use memchr::memmem::Finder;
use serde_json::json;

/// Each entry's filler starts this much further on, up to [`SHIFTS`] times, so that neighbours differ throughout.
const SHIFT_BYTES: usize = 4099;
const SHIFTS: usize = 251;

/// Finds the part that all tokens of thread 0 share.
static START: LazyLock<Finder> = LazyLock::new(|| Finder::new(&token::text(0, 0)[..TEXT_BYTES - 8]).into_owned());

/// A text is a token, and then random letters.
#[derive(Clone)]
pub struct Texts {
    pub bytes: usize,
    filler: Rc<str>,
}

impl Texts {
    pub fn tokens() -> Self {
        Self::of(TEXT_BYTES)
    }

    pub fn of(bytes: usize) -> Self {
        let (bytes, mut random) = (bytes.max(TEXT_BYTES), fastrand::Rng::with_seed(1));
        let letters = if bytes == TEXT_BYTES { 0 } else { bytes + SHIFTS * SHIFT_BYTES };
        Self { bytes, filler: (0..letters).map(|_| random.alphabetic()).collect::<String>().into() }
    }

    fn filler(&self, index: u32) -> &str {
        let shifted = self.filler.get(index as usize % SHIFTS * SHIFT_BYTES..);
        &shifted.unwrap_or_default()[..self.bytes - TEXT_BYTES]
    }

    /// A token is a delta, and anything larger a tool's result. Every view shows either once.
    pub fn entry(&self, index: u32) -> NewEntry {
        if self.bytes == TEXT_BYTES {
            return token::entry(0, index);
        }
        let result = json!({"callId": "c1", "tool": "read", "content": "", "status": "completed"});
        let mut payload = Payload::ToolResult(serde_json::from_value(result).expect("it has every required field"));
        if let Payload::ToolResult(result) = &mut payload {
            result.content = [&String::from_utf8_lossy(&token::text(0, index)), self.filler(index)].concat();
        }
        NewEntry::new(payload)
    }

    /// Expects the text with this index first.
    pub fn check_from(&self, next: u32) -> Check {
        Check { texts: self.clone(), next, unchecked: Vec::new() }
    }
}

pub struct Check {
    texts: Texts,
    /// The index of the text that must come next.
    pub next: u32,
    unchecked: Vec<u8>,
}

impl Check {
    /// Takes the next bytes, which may end anywhere.
    pub fn take(&mut self, bytes: &[u8]) -> Result<()> {
        self.unchecked.extend_from_slice(bytes);
        let mut rest = &self.unchecked[..];
        loop {
            let start = START.find(rest).unwrap_or(rest.len().saturating_sub(START.needle().len() - 1));
            rest = &rest[start..];
            let Some(text) = rest.split_off(..self.texts.bytes) else { break };
            let (head, filler) = text.split_at(TEXT_BYTES);
            ensure!(
                head == token::text(0, self.next),
                "\"{}\" came in place of entry {}",
                head.escape_ascii(),
                self.next
            );
            ensure!(filler == self.texts.filler(self.next).as_bytes(), "entry {} was altered", self.next);
            self.next += 1;
        }
        self.unchecked.drain(..self.unchecked.len() - rest.len());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many entries pass, when their JSON comes seven bytes at a time.
    fn passed(indices: &[u32], damage: fn(&mut Vec<u8>)) -> Option<u32> {
        let texts = Texts::of(100);
        let payloads: Vec<_> = indices.iter().map(|&index| texts.entry(index).payload).collect();
        let (mut json, mut check) = (serde_json::to_vec(&payloads).unwrap(), texts.check_from(0));
        damage(&mut json);
        json.chunks(7).try_for_each(|chunk| check.take(chunk)).ok().map(|()| check.next)
    }

    #[test]
    fn only_whole_texts_in_their_order_pass() {
        assert_eq!(passed(&[0, 1, 2], |_| {}), Some(3));
        assert_eq!(passed(&[0, 2], |_| {}), None);
        assert_eq!(passed(&[0, 0], |_| {}), None);
        assert_eq!(passed(&[0], |json| json[100] ^= 1), None);
        assert_eq!(passed(&[0], |json| json.truncate(100)), Some(0));
    }
}
