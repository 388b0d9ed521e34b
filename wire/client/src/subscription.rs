//! A cursor into a thread, which outlives connections.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use fascicle_wire::frame::{Attach, Credit, Head, Subscribe, Unsubscribe};
use fascicle_wire::{Entry, Fault, Projection, Run};

use crate::Client;

#[derive(Clone, Debug)]
pub struct SubscribeOptions {
    /// The last `seq` that you already have.
    pub after: u64,
    /// Stay for new entries, rather than end at the present head.
    pub follow: bool,
    pub projection: Projection,
    /// How much may arrive ahead of your reading. Past it the node waits, and nothing is lost.
    pub buffer_bytes: u32,
    /// Close the thread, if it is ephemeral, when this subscription or its connection ends. It needs the scope `send`.
    pub attach: bool,
}

impl Default for SubscribeOptions {
    fn default() -> Self {
        Self { after: 0, follow: true, projection: Projection::default(), buffer_bytes: 1 << 20, attach: false }
    }
}

/// What arrived in one frame.
#[derive(Clone, Debug)]
pub enum Update {
    /// Records, to be read in place.
    Entries(Run),
    /// JSON Lines, for any view but `entries`.
    Lines(Bytes),
}

impl Update {
    fn size_bytes(&self) -> u32 {
        match self {
            Self::Entries(run) => run.batch.bytes().len() as u32,
            Self::Lines(lines) => lines.len() as u32,
        }
    }
}

/// The connection's side of a subscription.
pub(crate) struct Feed {
    thread: String,
    /// Its `after` follows what has arrived.
    options: SubscribeOptions,
    /// Each with the cursor after it.
    updates: VecDeque<(Update, u64)>,
    buffered_bytes: u32,
    /// Read by the user, and not yet credited to the node.
    owed_bytes: u32,
    head: Option<u64>,
    /// The node knows of it, or is about to.
    pub sent: bool,
    ending: Option<Result<(), Fault>>,
    reader: Option<Waker>,
}

impl Feed {
    pub fn new(thread: &str, options: SubscribeOptions) -> Self {
        Self {
            thread: thread.to_owned(),
            options: SubscribeOptions { buffer_bytes: options.buffer_bytes.max(1), ..options },
            updates: VecDeque::new(),
            buffered_bytes: 0,
            owed_bytes: 0,
            head: None,
            sent: false,
            ending: None,
            reader: None,
        }
    }

    /// Whether it must outlast a node that stays away: it has started, and its reader expects no end.
    pub fn is_standing(&self) -> bool {
        self.head.is_some() && self.options.follow
    }

    pub fn subscribe(&mut self, id: u64, out: &mut Vec<u8>) {
        if self.ending.is_none() && !std::mem::replace(&mut self.sent, true) {
            self.owed_bytes = 0;
            let SubscribeOptions { after, follow, projection, buffer_bytes, attach } = self.options.clone();
            let credit = buffer_bytes.saturating_sub(self.buffered_bytes);
            Subscribe { id, thread: self.thread.clone(), after, follow, projection, credit }.write(out, &[]);
            if attach {
                Attach { id }.write(out, &[]);
            }
        }
    }

    pub fn started(&mut self, head: u64) {
        self.head.get_or_insert(head);
        self.wake();
    }

    pub fn arrived(&mut self, update: Update, through: u64) {
        self.options.after = through;
        self.buffered_bytes = self.buffered_bytes.saturating_add(update.size_bytes());
        self.updates.push_back((update, through));
        self.wake();
    }

    pub fn end(&mut self, ending: Result<(), Fault>) {
        self.ending.get_or_insert(ending);
        self.wake();
    }

    fn wake(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }
}

/// A thread's entries, in order, each once. Dropping it unsubscribes.
pub struct Subscription {
    client: Client,
    id: u64,
    thread: String,
    head: u64,
    cursor: u64,
    /// What is left of the update that [`Self::next`] is handing out, and the cursor after it.
    current: (Run, u64),
}

impl Subscription {
    pub(crate) async fn open(client: Client, thread: &str, options: SubscribeOptions) -> Result<Self, Fault> {
        let cursor = options.after;
        let id = client.exchange().subscribe(Feed::new(thread, options))?;
        let mut subscription =
            Self { client, id, thread: thread.to_owned(), head: 0, cursor, current: Default::default() };
        subscription.head = poll_fn(|cx| {
            let mut exchange = subscription.client.exchange();
            let feed = exchange.feeds.get_mut(&id).expect("a feed lives as long as its subscription");
            match (feed.head, &feed.ending) {
                (Some(head), _) => return Poll::Ready(Ok(head)),
                (None, Some(Err(fault))) => return Poll::Ready(Err(fault.clone())),
                _ => feed.reader = Some(cx.waker().clone()),
            }
            Poll::Pending
        })
        .await?;
        Ok(subscription)
    }

    pub fn thread(&self) -> &str {
        &self.thread
    }

    /// The thread's last `seq` when the subscription began.
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The `after` from which another subscription would go on.
    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    /// The next entry, or `None` at the end. It is cancel-safe.
    pub async fn next(&mut self) -> Option<Result<Entry, Fault>> {
        while self.current.0.batch.is_empty() {
            let cursor = self.cursor;
            match self.next_update().await? {
                Ok(Update::Entries(run)) => self.current = (run, std::mem::replace(&mut self.cursor, cursor)),
                Ok(Update::Lines(_)) => return Some(Err(Fault::bad_request("a view has no entries; use next_update"))),
                Err(fault) => return Some(Err(fault)),
            }
        }
        let (run, through) = &mut self.current;
        let entry = run.entries(&self.thread).next();
        *run = run.after(run.first);
        self.cursor = if run.batch.is_empty() { *through } else { run.first - 1 };
        entry
    }

    /// All that arrived in the next frame, without copying or decoding it. It is cancel-safe.
    pub async fn next_update(&mut self) -> Option<Result<Update, Fault>> {
        poll_fn(|cx| self.poll_update(cx)).await
    }

    pub fn poll_update(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Update, Fault>>> {
        if !self.current.0.batch.is_empty() {
            let run;
            (run, self.cursor) = std::mem::take(&mut self.current);
            return Poll::Ready(Some(Ok(Update::Entries(run))));
        }
        let mut exchange = self.client.exchange();
        let feed = exchange.feeds.get_mut(&self.id).expect("a feed lives as long as its subscription");
        let Some((update, through)) = feed.updates.pop_front() else {
            return match &mut feed.ending {
                Some(ending) => Poll::Ready(std::mem::replace(ending, Ok(())).err().map(Err)),
                None => {
                    feed.reader = Some(cx.waker().clone());
                    Poll::Pending
                }
            };
        };
        self.cursor = through;
        feed.buffered_bytes = feed.buffered_bytes.saturating_sub(update.size_bytes());
        feed.owed_bytes = feed.owed_bytes.saturating_add(update.size_bytes());
        if feed.sent && feed.owed_bytes > feed.options.buffer_bytes / 4 {
            let bytes = std::mem::take(&mut feed.owed_bytes);
            exchange.send(&Credit { id: self.id, bytes });
        }
        Poll::Ready(Some(Ok(update)))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut exchange = self.client.exchange();
        if exchange.feeds.remove(&self.id).is_some_and(|feed| feed.sent && feed.ending.is_none()) {
            exchange.send(&Unsubscribe { id: self.id });
        }
    }
}
