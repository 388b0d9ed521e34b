//! Free-form JSON inside entries, and JSON output that stays on one line.

use std::{fmt, io};

use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::{Code, Fault};

/// How deeply a free-form value may nest.
pub const MAX_DEPTH: usize = 128;

/// A free-form JSON value, kept as compact text.
///
/// Text keeps archives flat, and keeps big numbers and the order of keys as their author wrote them.
#[derive(Clone, PartialEq, Eq, Hash, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
#[rkyv(derive(Debug))]
pub struct Json(Box<str>);

impl Json {
    pub fn parse(text: &str) -> Result<Self, Fault> {
        Self::compact(serde_json::from_str::<&RawValue>(text).map_err(Fault::bad_request)?.get())
    }

    /// Fails if the value nests deeper than [`MAX_DEPTH`].
    pub fn of(value: &(impl Serialize + ?Sized)) -> Result<Self, Fault> {
        Self::compact(&serde_json::to_string(value).map_err(Fault::bad_request)?)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        serde_json::from_str(&self.0).map_err(Fault::bad_request)
    }

    /// Drops the white space between the tokens of valid JSON, and checks its depth.
    fn compact(valid: &str) -> Result<Self, Fault> {
        let mut out = String::with_capacity(valid.len());
        let (mut depth, mut kept_from, mut in_string, mut escaped) = (0, 0, false, false);
        for (at, byte) in valid.bytes().enumerate() {
            match byte {
                _ if escaped => escaped = false,
                b'"' => in_string = !in_string,
                _ if in_string => escaped = byte == b'\\',
                b'[' | b'{' if depth == MAX_DEPTH => {
                    return Err(Fault::new(
                        Code::TooLarge,
                        format_args!("JSON is nested deeper than {MAX_DEPTH} levels"),
                    ));
                }
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth -= 1,
                b' ' | b'\t' | b'\r' | b'\n' => {
                    out.push_str(&valid[kept_from..at]);
                    kept_from = at + 1;
                }
                _ => {}
            }
        }
        out.push_str(&valid[kept_from..]);
        Ok(Self(out.into()))
    }

    /// For an optional field in which `null` is a value of its own.
    pub(crate) fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Self>, D::Error> {
        Self::deserialize(deserializer).map(Some)
    }
}

impl ArchivedJson {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for Json {
    fn default() -> Self {
        Self("null".into())
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<&RawValue>(&self.0).map_err(S::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::compact(Box::<RawValue>::deserialize(deserializer)?.get()).map_err(D::Error::custom)
    }
}

/// Appends `value` as JSON that every language's line reader sees as one line, and no terminal as a command.
pub fn write_line(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) -> Result<(), Fault> {
    value.serialize(&mut serde_json::Serializer::with_formatter(out, OneLine)).map_err(Fault::bad_request)
}

/// [`write_line`] for text that should be UTF-8. Most needs no escapes, and is only copied.
#[inline]
pub fn write_text(out: &mut Vec<u8>, text: &[u8]) -> Result<(), Fault> {
    // A fold, since the compiler makes vector instructions of it and not of a search.
    if !text.iter().fold(true, |plain, byte| plain & (b' '..=b'~').contains(byte) & (*byte != b'"') & (*byte != b'\\'))
    {
        return write_line(out, str::from_utf8(text).map_err(Fault::bad_request)?);
    }
    out.push(b'"');
    out.extend_from_slice(text);
    out.push(b'"');
    Ok(())
}

/// [`write_line`], as a string with no line end.
pub fn to_line(value: &(impl Serialize + ?Sized)) -> Result<String, Fault> {
    let mut out = Vec::new();
    write_line(&mut out, value)?;
    String::from_utf8(out).map_err(Fault::internal)
}

/// Also escapes DEL, the C1 controls and the Unicode line separators, which JSON allows raw.
struct OneLine;

impl serde_json::ser::Formatter for OneLine {
    fn write_string_fragment<W: ?Sized + io::Write>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()> {
        let mut written = 0;
        // A fold, for the same reason as in `write_text`.
        if fragment.bytes().fold(0, u8::max) >= 0x7f {
            for (at, found) in fragment.match_indices(|c| matches!(c, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}')) {
                writer.write_all(&fragment.as_bytes()[written..at])?;
                found.encode_utf16().try_for_each(|unit| write!(writer, "\\u{unit:04x}"))?;
                written = at + found.len();
            }
        }
        writer.write_all(&fragment.as_bytes()[written..])
    }

    fn write_raw_fragment<W: ?Sized + io::Write>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()> {
        // In valid JSON those characters occur only inside strings.
        self.write_string_fragment(writer, fragment)
    }
}
