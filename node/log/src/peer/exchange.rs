//! One request and its replies, on a QUIC stream of their own.
//!
//! A message is two little-endian `u32` lengths, a JSON head, and a body of bytes that pass through unchanged.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use fascicle_wire::{Code, Fault};
use quinn::{RecvStream, SendStream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::link::Link;

/// Well above the largest request that a node can be set to take.
const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// A message may take any time, as long as it keeps moving.
const STALL: Duration = Duration::from_secs(30);
/// quinn scans its unacknowledged chunks one by one, so smaller parts are joined.
const OWN_CHUNK_BYTES: usize = 8 << 10;

pub(crate) struct Exchange {
    send: SendStream,
    receive: RecvStream,
    /// Absent until the other side is known to be a member.
    link: Option<Arc<Link>>,
}

impl Exchange {
    /// What may be sent by or to someone who is not yet known to be a member.
    const MAX_GREETING_BYTES: usize = 1 << 20;

    pub(super) fn new((send, receive): (SendStream, RecvStream), link: Option<Arc<Link>>) -> Self {
        Self { send, receive, link }
    }

    pub async fn send(&mut self, head: &impl Serialize, body: &[Bytes]) -> Result<(), Fault> {
        let body_bytes: usize = body.iter().map(Bytes::len).sum();
        if body_bytes > MAX_MESSAGE_BYTES {
            return Err(too_large(body_bytes, MAX_MESSAGE_BYTES));
        }
        let mut joined = vec![0; 8];
        serde_json::to_writer(&mut joined, head).map_err(Fault::internal)?;
        let head_bytes = joined.len() - 8;
        joined[..4].copy_from_slice(&(head_bytes as u32).to_le_bytes());
        joined[4..8].copy_from_slice(&(body_bytes as u32).to_le_bytes());
        for part in body {
            if part.len() < OWN_CHUNK_BYTES {
                joined.extend_from_slice(part);
            } else {
                self.write(std::mem::take(&mut joined).into()).await?;
                self.write(part.clone()).await?;
            }
        }
        self.write(joined.into()).await
    }

    /// Sends the last message, so that the stream's end shares its packet.
    pub async fn send_last(&mut self, head: &impl Serialize, body: &[Bytes]) -> Result<(), Fault> {
        self.send(head, body).await?;
        self.send.finish().map_err(|error| self.broken(error))
    }

    /// Waits for the next message for as long as the connection lives. Not cancel-safe.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Bytes), Fault> {
        let mut lengths = [[0; 4]; 2];
        self.receive.read_exact(lengths.as_flattened_mut()).await.map_err(|error| self.broken(error))?;
        let [head_bytes, body_bytes] = lengths.map(|length| u32::from_le_bytes(length) as usize);
        let limit = if self.link.is_some() { MAX_MESSAGE_BYTES } else { Self::MAX_GREETING_BYTES };
        let total = head_bytes + body_bytes;
        if total > limit {
            return Err(too_large(total, limit));
        }
        let mut message = BytesMut::with_capacity(total);
        while message.len() < total {
            let missing = (total - message.len()) as u64;
            match timeout(STALL, (&mut self.receive).take(missing).read_buf(&mut message)).await {
                Ok(Ok(0)) => return Err(self.broken("the message was cut short")),
                Ok(Ok(_)) => {}
                Ok(Err(error)) => return Err(self.broken(error)),
                Err(_) => return Err(self.broken("the transfer stalled")),
            }
        }
        if let Some(link) = &self.link {
            link.hear();
        }
        let body = message.split_off(head_bytes).freeze();
        let head = serde_json::from_slice(&message)
            .map_err(|error| Fault::internal(format_args!("a peer sent a malformed message: {error}")))?;
        Ok((head, body))
    }

    /// Receives a head that is a `Result`, and joins its error with the transport's.
    pub async fn reply<T: DeserializeOwned>(&mut self) -> Result<(T, Bytes), Fault> {
        let (head, body) = self.receive::<Result<T, Fault>>().await?;
        Ok((head?, body))
    }

    /// Resolves when the other side has read everything, has dropped its end, or is lost.
    pub fn abandoned(&self) -> impl Future<Output = ()> + Send + use<> {
        let stopped = self.send.stopped();
        async move { drop(stopped.await) }
    }

    async fn write(&mut self, chunk: Bytes) -> Result<(), Fault> {
        let mut chunks = [chunk];
        while !chunks[0].is_empty() {
            match timeout(STALL, self.send.write_chunks(&mut chunks)).await {
                Ok(Ok(_)) => {}
                Ok(Err(error)) => return Err(self.broken(error)),
                Err(_) => return Err(self.broken("the transfer stalled")),
            }
        }
        Ok(())
    }

    fn broken(&self, why: impl std::fmt::Display) -> Fault {
        match &self.link {
            Some(link) => Fault::unavailable(format_args!("lost the connection to node {}: {why}", link.node)),
            None => Fault::unavailable(why),
        }
    }
}

fn too_large(bytes: usize, limit: usize) -> Fault {
    Fault::new(Code::TooLarge, format_args!("{bytes} bytes is past the limit of {limit} for a message between nodes"))
}
