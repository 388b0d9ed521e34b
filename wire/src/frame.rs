//! The frames of the QUIC protocol, which `docs/protocol.md` describes.
//!
//! ```text
//! length (4) | tag | head length (2) | head (rkyv) | body
//! ```
//!
//! Each direction of the stream starts with [`PREAMBLE`], so the version stands outside every archive.

use bytes::{Buf, Bytes, BytesMut};

use crate::{Code, Fault, Projection, archive};

pub const ALPN: &[u8] = b"fascicle";
pub const VERSION: u8 = 1;
pub const PREAMBLE: [u8; 4] = [b'F', b'S', b'C', VERSION];

const HEADER_BYTES: usize = 7;

/// The head of a frame.
pub trait Head: archive::Encode + Sized {
    const TAG: u8;

    /// Appends a frame with this head and `body`. The head's strings must fit in 64 KiB together.
    fn write(&self, out: &mut Vec<u8>, body: &[u8]) {
        self.write_with(out, |out| out.extend_from_slice(body));
    }

    /// Appends a frame with this head and whatever `body` appends.
    fn write_with<T>(&self, out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = out.len();
        out.extend_from_slice(&[0, 0, 0, 0, Self::TAG, 0, 0]);
        archive::append(out, self);
        let head = u16::try_from(out.len() - start - HEADER_BYTES).expect("a head's strings are bounded");
        let result = body(out);
        let length = u32::try_from(out.len() - start - 4).expect("a frame's body is bounded");
        out[start..start + 4].copy_from_slice(&length.to_le_bytes());
        out[start + 5..start + HEADER_BYTES].copy_from_slice(&head.to_le_bytes());
        result
    }
}

macro_rules! frames {
    ($(#[$set_meta:meta])* $set:ident: $(
        $(#[$meta:meta])* $tag:literal $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? }
    )*) => {
        $(
            $(#[$meta])*
            #[derive(Clone, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
            pub struct $name { $($(#[$field_meta])* pub $field: $type,)* }

            impl Head for $name {
                const TAG: u8 = $tag;
            }
        )*

        $(#[$set_meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub enum $set { $($name($name),)* }

        impl $set {
            #[inline]
            pub fn decode(frame: &Frame) -> Result<Self, Fault> {
                let tag = frame.tag;
                match tag {
                    $($tag => archive::decode(frame.head()).map(Self::$name),)*
                    _ => Err(Fault::bad_request("unknown tag")),
                }
                .map_err(|fault| fault.within(format_args!("a frame with tag {tag}")))
            }
        }
    };
}

frames! {
    /// What a client sends. It numbers its requests and subscriptions from one rising counter.
    ToNode:

    /// The first frame.
    1 Hello {
        token: String,
        /// Random, and kept across reconnects, so that a repeated append is stored once.
        producer: u128,
    }

    2 Subscribe {
        id: u64,
        thread: String,
        after: u64,
        /// Stay for new entries, rather than end at the present head.
        follow: bool,
        projection: Projection,
        /// How many bytes of bodies the node may send before it waits for `Credit`.
        credit: u32,
    }

    3 Credit { id: u64, bytes: u32 }

    4 Unsubscribe { id: u64 }

    /// The body holds records.
    5 Append {
        id: u64,
        /// The latest unanswered append to the same thread, which must be stored first; or 0.
        follows: u64,
        /// Every append with a lower id has been answered, and will not be repeated.
        floor: u64,
        thread: String,
    }

    /// Any operation of the HTTP API. The body is its JSON.
    6 Call { id: u64, method: String, path: String, idempotency_key: Option<String> }

    /// Makes the subscription `id` the one whose end closes its thread, if that is ephemeral.
    7 Attach { id: u64 }
}

frames! {
    /// What a node sends.
    ToClient:

    /// The answer to `Hello`, and sent again when the members change.
    64 Welcome { members: Vec<String> }

    /// The subscription is in place. `head` is the thread's last `seq`.
    65 Subscribed { id: u64, head: u64 }

    /// The body holds `count` records from `first` on. The cursor moves to `through`, past any hidden entries.
    66 Entries { id: u64, first: u64, count: u32, through: u64 }

    /// The body holds JSON Lines of a view. The cursor moves to `through`.
    67 Lines { id: u64, through: u64 }

    /// The subscription is over: the thread is closed, or the head was reached without `follow`.
    68 Ended { id: u64 }

    /// The append is synced. `seq` is that of its last entry.
    69 Appended { id: u64, seq: u64 }

    /// The answer to a `Call`. The body is its JSON.
    70 Answer { id: u64, status: u16 }

    /// A request or subscription failed.
    71 Failed { id: u64, fault: Fault }
}

/// A whole frame, not yet decoded.
#[derive(Clone, Debug)]
pub struct Frame {
    tag: u8,
    body_at: usize,
    bytes: Bytes,
}

impl Frame {
    fn head(&self) -> &[u8] {
        &self.bytes[HEADER_BYTES..self.body_at]
    }

    pub fn into_body(mut self) -> Bytes {
        self.bytes.advance(self.body_at);
        self.bytes
    }
}

/// Cuts one direction of a stream into frames.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: BytesMut,
    greeted: bool,
}

impl Decoder {
    pub fn feed(&mut self, chunks: &[Bytes]) {
        self.buffer.reserve(chunks.iter().map(Bytes::len).sum());
        chunks.iter().for_each(|chunk| self.buffer.extend_from_slice(chunk));
    }

    /// The next whole frame. One longer than `max_bytes` is refused as soon as its length is known.
    pub fn next(&mut self, max_bytes: usize) -> Result<Option<Frame>, Fault> {
        if !self.greeted {
            match self.buffer.first_chunk() {
                None => return Ok(None),
                Some(&PREAMBLE) => self.buffer.advance(PREAMBLE.len()),
                Some([b'F', b'S', b'C', version]) => {
                    let message =
                        format_args!("protocol version {version} is not supported; this side speaks {VERSION}");
                    return Err(Fault::bad_request(message));
                }
                Some(_) => return Err(Fault::bad_request("the stream does not start with Fascicle's preamble")),
            }
            self.greeted = true;
        }
        let Some(&[a, b, c, d, tag, low, high]) = self.buffer.first_chunk() else {
            if self.buffer.is_empty() {
                // An idle connection holds no buffer.
                self.buffer = BytesMut::new();
            }
            return Ok(None);
        };
        let length = u32::from_le_bytes([a, b, c, d]) as usize + 4;
        let body_at = HEADER_BYTES + usize::from(u16::from_le_bytes([low, high]));
        if length > max_bytes {
            return Err(Fault::new(
                Code::TooLarge,
                format_args!("a frame of {length} bytes is past the limit of {max_bytes}"),
            ));
        }
        if body_at > length {
            return Err(Fault::bad_request("malformed frame: its head is longer than the frame"));
        }
        Ok((self.buffer.len() >= length).then(|| Frame { tag, body_at, bytes: self.buffer.split_to(length).freeze() }))
    }
}
