//! The unit of load: a delta with 20 bytes of text that name its thread and its place there.
//!
//! Writers stamp tokens from one mould and subscribers compare against it, so neither encodes or parses an entry.

use std::sync::LazyLock;
use std::time::SystemTime;

use fascicle_wire::{Batch, NewEntry, Payload};
use memchr::memmem;

pub const TEXT_BYTES: usize = 20;
/// Known when compiling, and a whole number of words, so that checking a record takes a few instructions.
pub const RECORD_BYTES: usize = 40;
const _: () = assert!(RECORD_BYTES.is_multiple_of(8));
const THREAD_AT: usize = 3;
const INDEX_AT: usize = 12;

/// The text of a thread's token.
#[inline]
pub fn text(thread: u32, index: u32) -> [u8; TEXT_BYTES] {
    let mut text = *b"to ........ ........";
    text[THREAD_AT..][..8].copy_from_slice(&letters(thread));
    text[INDEX_AT..][..8].copy_from_slice(&letters(index));
    text
}

/// A number as eight letters from `a` to `p`, one for each four bits.
#[inline]
pub fn letters(number: u32) -> [u8; 8] {
    let mut spread = u64::from(number);
    spread = (spread | spread << 16) & 0x0000_ffff_0000_ffff;
    spread = (spread | spread << 8) & 0x00ff_00ff_00ff_00ff;
    spread = (spread | spread << 4) & 0x0f0f_0f0f_0f0f_0f0f;
    (spread + u64::from_ne_bytes([b'a'; 8])).to_be_bytes()
}

/// The inverse of [`letters`].
#[inline]
pub fn number(letters: &[u8]) -> u32 {
    letters.iter().fold(0, |number, letter| number << 4 | u32::from(letter.wrapping_sub(b'a') & 0xf))
}

pub fn entry(thread: u32, index: u32) -> NewEntry {
    NewEntry::new(Payload::MessageDelta(String::from_utf8_lossy(&text(thread, index)).into())).with_id("m1")
}

/// The bytes of a token in both of Fascicle's forms, and the places in them that vary.
pub struct Mould {
    record: [u8; RECORD_BYTES],
    /// Clear over the text, and over the time, which the node sets and a subscriber cannot predict.
    record_mask: [u8; RECORD_BYTES],
    record_text_at: usize,
    /// The JSON up to its time, and from its type on.
    json_head: Vec<u8>,
    json_tail: Vec<u8>,
    json_text_at: usize,
}

impl Mould {
    pub fn get() -> &'static Self {
        static MOULD: LazyLock<Mould> = LazyLock::new(|| Mould::new().expect("a token is RECORD_BYTES long"));
        &MOULD
    }

    fn new() -> Option<Self> {
        let encode = |ms| Batch::encode([&entry(0, 0)], ms).ok();
        let (earliest, latest) = (encode(0)?, encode(u64::MAX)?);
        let record_text_at = memmem::find(earliest.bytes(), &text(0, 0))?;
        let is_fixed = |at| {
            earliest.bytes().get(at) == latest.bytes().get(at)
                && !(record_text_at..record_text_at + TEXT_BYTES).contains(&at)
        };
        let batch = encode(SystemTime::UNIX_EPOCH.elapsed().ok()?.as_millis() as u64)?;
        let mut json = Vec::new();
        batch.iter().next()?.write_json(&mut json, "", 0).ok()?;
        let json_tail = json[memmem::find(&json, br#","type":"#)?..].to_vec();
        Some(Self {
            record: batch.bytes()[..].try_into().ok()?,
            record_mask: std::array::from_fn(|at| if is_fixed(at) { 0xff } else { 0 }),
            record_text_at,
            json_head: json[..memmem::find(&json, br#""ms":"#)?].to_vec(),
            json_text_at: memmem::find(&json_tail, &text(0, 0))?,
            json_tail,
        })
    }

    /// Appends a token as the record that Fascicle stores and sends.
    #[inline]
    pub fn write_record(&self, out: &mut Vec<u8>, thread: u32, index: u32) {
        let at = out.len() + self.record_text_at;
        out.extend_from_slice(&self.record);
        out[at..at + TEXT_BYTES].copy_from_slice(&text(thread, index));
    }

    /// Appends a token as the JSON that Fascicle would serve for it.
    pub fn write_json(&self, out: &mut Vec<u8>, thread: u32, index: u32) {
        let mut record = Vec::with_capacity(self.record.len());
        self.write_record(&mut record, thread, index);
        let name = letters(thread);
        fascicle_wire::Records(&record)
            .try_for_each(|record| record.write_json(out, &String::from_utf8_lossy(&name), u64::from(index) + 2))
            .expect("a token has a JSON form");
    }

    #[inline]
    pub(crate) fn is_record(&self, found: &[u8], thread: u32, index: u32) -> bool {
        let Ok(found) = <&[u8; RECORD_BYTES]>::try_from(found) else { return false };
        let [found_words, words, masks] =
            [found, &self.record, &self.record_mask].map(|bytes| bytes.as_chunks::<8>().0);
        let word = u64::from_ne_bytes;
        let differences = (0..RECORD_BYTES / 8).map(|at| (word(found_words[at]) ^ word(words[at])) & word(masks[at]));
        differences.fold(0, |all, one| all | one) == 0
            && found[self.record_text_at..][..TEXT_BYTES] == text(thread, index)
    }

    #[inline]
    pub(crate) fn is_json(&self, found: &[u8], thread: u32, index: u32) -> bool {
        let Some(tail_at) = found.len().checked_sub(self.json_tail.len()) else { return false };
        let (tail, at) = (&found[tail_at..], self.json_text_at);
        tail[at..at + TEXT_BYTES] == text(thread, index)
            && found.starts_with(&self.json_head)
            && tail[..at] == self.json_tail[..at]
            && tail[at + TEXT_BYTES..] == self.json_tail[at + TEXT_BYTES..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn letters_read_back_as_their_number() {
        assert_eq!(&letters(0x0123_abcf), b"abcdklmp");
        for value in [0, 1, 255, 65_536, u32::MAX] {
            assert_eq!(number(&letters(value)), value);
        }
    }

    #[test]
    fn a_stamped_record_is_the_entry_that_it_stands_for() {
        let mut bytes = Vec::new();
        Mould::get().write_record(&mut bytes, 7, 9);
        let batch = Batch::admit(&bytes, 1, 1024).unwrap();
        assert_eq!(batch.iter().next().unwrap().to_new_entry().unwrap(), entry(7, 9));
    }
}
