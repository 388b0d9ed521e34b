//! Output on its way out of a capsule: decoded, and kept within bounds.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Decodes UTF-8 that may be split anywhere.
#[derive(Default)]
pub(crate) struct Utf8 {
    unfinished: Vec<u8>,
}

impl Utf8 {
    pub fn push(&mut self, mut bytes: Vec<u8>) -> String {
        bytes.splice(..0, self.unfinished.drain(..));
        let cut_short = |start: &usize| {
            str::from_utf8(&bytes[*start..]).is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
        };
        if let Some(start) = (bytes.len().saturating_sub(3)..bytes.len()).find(cut_short) {
            self.unfinished = bytes.split_off(start);
        }
        String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
    }

    pub fn finish(&mut self) -> &'static str {
        if std::mem::take(&mut self.unfinished).is_empty() { "" } else { "\u{fffd}" }
    }
}

/// Lets text through up to a limit, and marks the place where it stopped.
pub struct Cap {
    limit_bytes: usize,
    seen_bytes: usize,
}

impl Cap {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, seen_bytes: 0 }
    }

    /// The part of `text` that is within the limit, if any is.
    pub fn admit(&mut self, mut text: String) -> Option<String> {
        let room = self.limit_bytes.checked_sub(self.seen_bytes)?;
        self.seen_bytes += text.len();
        if text.len() > room {
            text.truncate(text.floor_char_boundary(room));
            text.push_str(&format!("\n[output cut after {} bytes]\n", self.limit_bytes));
        }
        (!text.is_empty()).then_some(text)
    }
}

/// The start and the end of a text of any length.
#[derive(Clone)]
pub struct Excerpt {
    half_bytes: usize,
    head: String,
    tail: String,
    cut_bytes: usize,
}

impl Excerpt {
    pub fn new(limit_bytes: usize) -> Self {
        Self { half_bytes: limit_bytes / 2, head: String::new(), tail: String::new(), cut_bytes: 0 }
    }

    pub fn push(&mut self, mut text: &str) {
        if self.tail.is_empty() && self.cut_bytes == 0 {
            let (head, rest) = text.split_at(text.floor_char_boundary(self.half_bytes - self.head.len()));
            self.head.push_str(head);
            text = rest;
        }
        self.tail.push_str(text);
        // Trimming only at twice the size keeps the copying linear.
        if self.tail.len() > 2 * self.half_bytes {
            self.trim();
        }
    }

    fn trim(&mut self) {
        let start = self.tail.ceil_char_boundary(self.tail.len().saturating_sub(self.half_bytes));
        self.tail.drain(..start);
        self.cut_bytes += start;
    }

    pub fn finish(mut self) -> String {
        self.trim();
        match self.cut_bytes {
            0 => self.head + &self.tail,
            cut => format!("{}\n[{cut} bytes cut]\n{}", self.head, self.tail),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoding_does_not_depend_on_where_the_bytes_are_split() {
        let bytes = ["aé€😀".as_bytes(), b"\xff\xe2\x82z\xf0\x9f"].concat();
        for size in 1..=bytes.len() {
            let mut decoder = Utf8::default();
            let text: String = bytes.chunks(size).map(|chunk| decoder.push(chunk.to_vec())).collect();
            assert_eq!(text + decoder.finish(), String::from_utf8_lossy(&bytes));
        }
    }

    #[test]
    fn a_cap_cuts_between_characters_and_marks_the_cut_once() {
        let mut cap = Cap::new(5);
        let admitted = ["ab", "éé", "more"].map(|text| cap.admit(text.to_owned()));
        assert_eq!(admitted, [Some("ab".to_owned()), Some("é\n[output cut after 5 bytes]\n".to_owned()), None]);
    }

    #[test]
    fn an_excerpt_keeps_both_ends() {
        let mut excerpt = Excerpt::new(8);
        excerpt.push("start-");
        assert_eq!(excerpt.clone().finish(), "start-");
        (0..100).for_each(|_| excerpt.push("é"));
        excerpt.push("end");
        assert_eq!(excerpt.finish(), "star\n[202 bytes cut]\nend");
    }
}
