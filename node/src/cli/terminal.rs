//! Output. Text from a model, a user or a node may hold escape sequences, and here it stays text.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

/// Whoever read our output has had enough, as `head` does. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
pub struct ClosedPipe;

/// Writes to stdout at once, unchanged.
pub fn write(bytes: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => ClosedPipe.into(),
        _ => anyhow::Error::from(error).context("cannot write the output"),
    })
}

/// Writes one line to stdout.
pub fn line(text: impl Display) -> anyhow::Result<()> {
    write(format!("{}\n", one_line(&text.to_string())))
}

/// Writes one line to stderr.
pub fn note(text: impl Display) {
    // There is nowhere to report that stderr is closed.
    writeln!(io::stderr(), "{}", one_line(&text.to_string())).ok();
}

/// Writes each value as a line of JSON.
pub fn json_lines(values: impl IntoIterator<Item = impl Serialize>) -> anyhow::Result<()> {
    let mut out = Vec::new();
    for value in values {
        fascicle_wire::json::write_line(&mut out, &value)?;
        out.push(b'\n');
    }
    write(out)
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> anyhow::Result<()> {
    let rows = rows.into_iter().map(|row| row.map(|cell| one_line(&cell)));
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [_; N] = std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let mut out = String::new();
    for row in rows {
        let start = out.len();
        for (cell, width) in row.iter().zip(widths) {
            out.push_str(cell);
            out.extend(std::iter::repeat_n(' ', width + 2 - cell.width()));
        }
        out.truncate(start + out[start..].trim_end().len());
        out.push('\n');
    }
    write(out)
}

/// Such as `2027-01-02T14:51:27Z`.
pub fn time(ms: u64) -> String {
    const YEAR_9999_MS: u64 = 253_370_764_800_000;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(ms.min(YEAR_9999_MS))).to_string()
}

/// Keeps line feeds and tabs, drops carriage returns, and spells out whatever else a terminal would obey.
pub fn safe(text: &str) -> Cow<'_, str> {
    let is_command = |c: char| {
        (c.is_control() && !matches!(c, '\n' | '\t')) || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    // The fold becomes vector instructions, and settles most text.
    let is_plain = text.bytes().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~' | b'\n'));
    if is_plain || !text.contains(is_command) {
        return text.into();
    }
    let mut out = String::with_capacity(text.len());
    for c in text.chars().filter(|&c| c != '\r') {
        if is_command(c) { out.extend(c.escape_unicode()) } else { out.push(c) }
    }
    out.into()
}

/// [`safe`], with each line break as a space.
pub fn one_line(text: &str) -> String {
    safe(text.trim_end()).replace(['\n', '\u{2028}', '\u{2029}'], " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_become_visible_and_plain_text_stays() {
        assert_eq!(safe("a\x1b[2J\u{9b}b\r\n\té👩‍💻\u{202e}"), "a\\u{1b}[2J\\u{9b}b\n\té👩‍💻\\u{202e}");
        assert_eq!(one_line("one\r\ntwo\n"), "one two");
    }
}
