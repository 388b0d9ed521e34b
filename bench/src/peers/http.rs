//! As much of an HTTP/1.1 client as appends and event streams need.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fascicle_loadtest::Subscriber;

use super::pipe::{Pipe, counted, decimal, line, whole};

/// Takes the head of a successful response, and returns the length of its body if it states one.
pub fn head(input: &mut &[u8]) -> Result<Option<usize>> {
    const LENGTH: &[u8] = b"content-length: ";
    let parsed = whole(input, |input| {
        let (status, mut length) = (line(input)?, 0);
        loop {
            match line(input)? {
                [] => return Some((status, length)),
                header => match header.split_at_checked(LENGTH.len()) {
                    Some((name, value)) if name.eq_ignore_ascii_case(LENGTH) => length = decimal(value),
                    _ => {}
                },
            }
        }
    });
    let Some((status, length)) = parsed else { return Ok(None) };
    ensure!(status.starts_with(b"HTTP/1.1 2"), "the server answered {}", status.escape_ascii());
    Ok(Some(length))
}

/// Sends a request without a body. `headers` are whole lines.
pub async fn request(pipe: &mut Pipe, method: &str, path: &str, headers: &str) -> Result<usize> {
    let request = format!("{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 0\r\n{headers}\r\n");
    pipe.output.extend_from_slice(request.as_bytes());
    pipe.parse(|input, _| head(input)).await
}

/// Gives `check` the value of each `data` line in a chunked event stream, whose chunks hold whole lines.
pub async fn read_events(
    mut pipe: Pipe,
    mut subscriber: Subscriber,
    mut check: impl FnMut(&mut Subscriber, &[u8]) -> Result<()>,
) -> Result<()> {
    pipe.parse(|input, _| {
        let now = Instant::now();
        while let Some(chunk) = whole(input, chunk) {
            let chunk = chunk.context("the event stream ended")?;
            let mut start = 0;
            for end in memchr::memchr_iter(b'\n', chunk) {
                if let Some(data) = chunk[std::mem::replace(&mut start, end + 1)..end].strip_prefix(b"data:") {
                    check(&mut subscriber, data.trim_ascii_start())?;
                }
            }
        }
        subscriber.arrived(now)?;
        Ok(None)
    })
    .await
}

/// The last chunk is empty, and gives `Some(None)`.
fn chunk<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let length = usize::from_str_radix(str::from_utf8(line(input)?).ok()?, 16).ok()?;
    counted(input, length).map(|chunk| (length > 0).then_some(chunk))
}
