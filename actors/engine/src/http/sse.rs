//! SSE framing. Libraries for it allocate for each event and put no bound on a line.

use crate::{EngineError, ErrorKind};

pub(super) const MAX_EVENT_BYTES: usize = 16 << 20;
const MAX_STRAY_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Framer {
    /// The start of a line that a later chunk ends.
    partial: Vec<u8>,
    /// The current event's `data` lines, each with a line feed after it.
    data: Vec<u8>,
    /// The last chunk ended in a carriage return, so a line feed that opens the next belongs to it.
    after_cr: bool,
    /// The first lines that were not SSE. They explain an answer that turns out to be an error or a web page.
    pub stray: Vec<u8>,
}

impl Framer {
    /// Calls `on_data` with the data of each event that `chunk` completes.
    pub(super) fn feed(
        &mut self,
        mut chunk: &[u8],
        mut on_data: impl FnMut(&[u8]) -> Result<(), EngineError>,
    ) -> Result<(), EngineError> {
        while !chunk.is_empty() {
            if std::mem::take(&mut self.after_cr) && chunk[0] == b'\n' {
                chunk = &chunk[1..];
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', chunk);
            if self.data.len() + self.partial.len() + end.unwrap_or(chunk.len()) > MAX_EVENT_BYTES {
                return Err(EngineError::new(ErrorKind::TooLarge, "the provider sent an event of more than 16 MiB"));
            }
            let Some(end) = end else {
                self.partial.extend_from_slice(chunk);
                break;
            };
            if self.partial.is_empty() {
                self.line(&chunk[..end], &mut on_data)?;
            } else {
                let mut line = std::mem::take(&mut self.partial);
                line.extend_from_slice(&chunk[..end]);
                self.line(&line, &mut on_data)?;
            }
            self.after_cr = chunk[end] == b'\r';
            chunk = &chunk[end + 1..];
        }
        Ok(())
    }

    fn line(
        &mut self,
        line: &[u8],
        on_data: &mut impl FnMut(&[u8]) -> Result<(), EngineError>,
    ) -> Result<(), EngineError> {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        if let Some(data) = line.strip_prefix(b"data:") {
            self.data.extend_from_slice(data);
            self.data.push(b'\n');
        } else if line.is_empty() {
            let data = self.data.trim_ascii();
            let handled = if data.is_empty() { Ok(()) } else { on_data(data) };
            self.data.clear();
            return handled;
        } else if ![&b"event:"[..], b":", b"id:", b"retry:"].iter().any(|field| line.starts_with(field)) {
            self.stray.extend(line.iter().take(MAX_STRAY_BYTES - self.stray.len()));
        }
        Ok(())
    }
}
