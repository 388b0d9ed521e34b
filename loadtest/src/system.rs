//! What a scenario needs of a system under test.

use std::ops::{Add, Range};
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::future::LocalBoxFuture;
use serde::Serialize;

use crate::{Plan, Subscriber};

/// A system's name, and the promises that its figures come with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Profile {
    pub name: String,
    /// An entry is on disk before it is acknowledged or shown.
    pub synced: bool,
    pub encrypted: bool,
}

/// What some processes have used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub cpu: Duration,
    pub resident_bytes: u64,
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { cpu: self.cpu + other.cpu, resident_bytes: self.resident_bytes + other.resident_bytes }
    }
}

/// Feeds subscribers until it is dropped or fails.
pub type Reading = LocalBoxFuture<'static, Result<()>>;

/// A running server and its client. Threads are numbered from 0.
#[async_trait(?Send)]
pub trait System {
    fn profile(&self) -> Profile;

    /// `None` where the server's processes are not ours to look at.
    fn usage(&self) -> Option<Usage>;

    /// Makes the plan's threads, all empty.
    async fn create(&self, plan: &Plan) -> Result<()>;

    /// Opens a connection for appends.
    async fn writer(&self) -> Result<Box<dyn Writer>>;

    /// Opens a connection on which these subscribers read their threads from the start. When it returns, they can miss
    /// nothing.
    async fn reader(&self, subscribers: Vec<Subscriber>) -> Result<Vec<Reading>>;
}

/// A connection with any number of appends in flight.
pub trait Writer {
    /// Queues one append.
    fn append(&mut self, thread: u32, tokens: Range<u32>);

    /// Sends what is queued, and counts the tokens acknowledged since the last call, oldest first. It is pending rather
    /// than 0.
    fn poll_acknowledged(&mut self, cx: &mut Context<'_>) -> Poll<Result<u32>>;
}
