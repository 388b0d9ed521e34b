//! A pipelined connection, and the pieces of text protocols.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use anyhow::{Result, anyhow};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::poll_read_buf;

pub const READ_BYTES: usize = 64 << 10;

trait Stream: AsyncRead + AsyncWrite {}
impl<T: AsyncRead + AsyncWrite> Stream for T {}

pub struct Pipe {
    stream: Pin<Box<dyn Stream>>,
    /// What is yet to be sent.
    pub output: Vec<u8>,
    flushing: bool,
    input: Vec<u8>,
}

impl Pipe {
    pub fn new(stream: impl AsyncRead + AsyncWrite + 'static) -> Self {
        Self { stream: Box::pin(stream), output: Vec::new(), flushing: false, input: Vec::new() }
    }

    /// Sends the output, and hands what arrives to `parse` until that gives something.
    ///
    /// `parse` advances its input past what it has used, and may add to the output.
    pub fn poll_parse<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut parse: impl FnMut(&mut &[u8], &mut Vec<u8>) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        loop {
            if !self.input.is_empty() {
                let mut rest = &self.input[..];
                let parsed = parse(&mut rest, &mut self.output)?;
                self.input.drain(..self.input.len() - rest.len());
                if let Some(parsed) = parsed {
                    return Poll::Ready(Ok(parsed));
                }
            }
            let _ = self.poll_send(cx)?;
            self.input.reserve(READ_BYTES);
            if ready!(poll_read_buf(self.stream.as_mut(), cx, &mut self.input))? == 0 {
                return Poll::Ready(Err(anyhow!("the server closed the connection")));
            }
        }
    }

    pub async fn parse<T>(
        &mut self,
        mut parse: impl FnMut(&mut &[u8], &mut Vec<u8>) -> Result<Option<T>>,
    ) -> Result<T> {
        poll_fn(|cx| self.poll_parse(cx, &mut parse)).await
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while !self.output.is_empty() {
            let written = ready!(self.stream.as_mut().poll_write(cx, &self.output))?;
            self.output.drain(..written);
            self.flushing = true;
        }
        if self.flushing {
            ready!(self.stream.as_mut().poll_flush(cx))?;
            self.flushing = false;
        }
        Poll::Ready(Ok(()))
    }
}

/// Runs `parse`, and puts the input back if the item is not whole yet.
#[inline]
pub fn whole<'a, T>(input: &mut &'a [u8], parse: impl FnOnce(&mut &'a [u8]) -> Option<T>) -> Option<T> {
    let mut rest = *input;
    let item = parse(&mut rest)?;
    *input = rest;
    Some(item)
}

/// Up to the next CRLF. These lines are so short that a loop is quicker than `memchr`.
#[inline]
pub fn line<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = input.iter().position(|&byte| byte == b'\r')?;
    counted(input, length)
}

/// This many bytes, and the CRLF after them.
#[inline]
pub fn counted<'a>(input: &mut &'a [u8], length: usize) -> Option<&'a [u8]> {
    input.split_off(..length.saturating_add(2)).map(|bytes| &bytes[..length])
}

#[inline]
pub fn decimal(digits: &[u8]) -> usize {
    digits.iter().fold(0usize, |number, digit| number.wrapping_mul(10).wrapping_add(usize::from(digit & 0xf)))
}

#[inline]
pub fn put_decimal(out: &mut Vec<u8>, number: impl itoa::Integer) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}
