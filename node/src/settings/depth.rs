//! Holds free-form JSON from clients to `--json-depth`.
//!
//! The parser has a ceiling of its own, so at the default there is nothing to do here.

use std::io;

use fascicle_wire::json::MAX_DEPTH;
use fascicle_wire::{Batch, Code, Fault};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use super::Limits;

impl Limits {
    /// [`Batch::admit`], within these limits.
    #[inline]
    pub(crate) fn admit(&self, records: &[u8], now_ms: u64) -> Result<Batch, Fault> {
        let batch = Batch::admit(records, now_ms, self.entry_bytes)?;
        if self.json_depth < MAX_DEPTH {
            let mut others = batch.iter().filter(|record| !record.is_delta());
            others.try_for_each(|record| self.check_depth(&record.to_new_entry()?))?;
        }
        Ok(batch)
    }

    /// Checks each free-form value inside `input`.
    pub(crate) fn check_depth(&self, input: &impl Serialize) -> Result<(), Fault> {
        let most = self.json_depth;
        if most >= MAX_DEPTH {
            return Ok(());
        }
        let checked = input.serialize(&mut Serializer::with_formatter(io::sink(), Shallow(most)));
        checked.map_err(|error| Fault::new(Code::TooLarge, error))
    }
}

/// Free-form values are kept as text, and so reach a formatter as raw fragments.
struct Shallow(usize);

impl Formatter for Shallow {
    fn write_raw_fragment<W: ?Sized + io::Write>(&mut self, _: &mut W, json: &str) -> io::Result<()> {
        let (mut bytes, mut depth, mut in_string) = (json.bytes(), 0, false);
        while let Some(byte) = bytes.next() {
            match byte {
                b'\\' => _ = bytes.next(),
                b'"' => in_string = !in_string,
                b'[' | b'{' if !in_string => depth += 1,
                b']' | b'}' if !in_string => depth -= 1,
                _ => {}
            }
            if depth > self.0 {
                return Err(io::Error::other(format!("JSON is nested deeper than {} levels", self.0)));
            }
        }
        Ok(())
    }
}
