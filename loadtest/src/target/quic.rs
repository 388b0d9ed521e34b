//! Writers and subscribers on the Rust client.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::time::{Instant, SystemTime};

use anyhow::{Context as _, Result, bail, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use fascicle_client::{Access, Client, Connector, PendingAppend, SubscribeOptions, Subscription, Update};
use fascicle_wire::api::CreateThread;
use fascicle_wire::{Batch, Code};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::runtime::{Builder, Runtime};

use super::Nodes;
use crate::token::{Mould, RECORD_BYTES};
use crate::{Plan, Profile, Reading, Subscriber, System, Usage, Writer, WrongEntry};

/// Each connector is one UDP socket, whose kernel buffer holds a burst for this many connections.
const CONNECTIONS_PER_SOCKET: usize = 64;
const CALLS_AT_ONCE: usize = 512;
/// `thread:start` has `seq` 1.
const FIRST_TOKEN_SEQ: u64 = 2;

/// A cluster, reached over QUIC.
pub struct Fascicle {
    access: Access,
    nodes: Option<Nodes>,
    connector: RefCell<Connector>,
    connections: Cell<usize>,
    /// The ids of the plan's threads.
    threads: RefCell<Rc<[String]>>,
    /// Every thread made on a cluster that is not ours to throw away.
    litter: RefCell<Vec<String>>,
}

impl Fascicle {
    /// A cluster that somebody else runs. Call [`Self::clean_up`] afterwards.
    pub fn at(access: Access) -> Self {
        let (connector, connections, threads, litter) = Default::default();
        Self { access, nodes: None, connector, connections, threads, litter }
    }

    pub fn on(nodes: Nodes) -> Result<Self> {
        let mut access = nodes.access(0)?;
        access.quic.truncate(1);
        for index in 1..nodes.count() {
            access.quic.extend(nodes.access(index)?.quic.into_iter().take(1));
        }
        Ok(Self { nodes: Some(nodes), ..Self::at(access) })
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    pub fn nodes(&self) -> Result<&Nodes> {
        self.nodes.as_ref().context("this needs nodes that the load test starts itself")
    }

    /// The id of one of the plan's threads.
    pub fn thread(&self, number: u32) -> String {
        self.threads.borrow()[number as usize].clone()
    }

    /// Connections go to each node in turn.
    pub async fn connect(&self) -> Result<Client> {
        let number = self.connections.replace(self.connections.get() + 1);
        if number.is_multiple_of(CONNECTIONS_PER_SOCKET) {
            self.connector.take();
        }
        let (connector, mut access) = (self.connector.borrow().clone(), self.access.clone());
        access.quic.rotate_left(number % self.access.quic.len().max(1));
        Ok(connector.connect(&access).await?)
    }

    /// A connection that does not queue behind the sockets of a large audience. Its thread shares the generator's core.
    async fn connect_apart(&self) -> Result<Client> {
        static APART: LazyLock<io::Result<Runtime>> =
            LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());
        let access = self.access.clone();
        Ok(APART.as_ref()?.spawn(async move { Client::connect(&access).await }).await??)
    }

    pub(super) async fn create_threads(&self, count: u32) -> Result<Vec<String>> {
        let client = self.connect().await?;
        let prefix = format!("loadtest-{:x}", SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
        let create = async |number| {
            // Chosen here, an id is known for the clean-up even if the test is interrupted before the answer comes.
            let id = self.nodes.is_none().then(|| format!("{prefix}-{number}"));
            self.litter.borrow_mut().extend(id.clone());
            anyhow::Ok(client.create_thread(&CreateThread { id, ..CreateThread::default() }).await?)
        };
        stream::iter(0..count).map(create).buffer_unordered(CALLS_AT_ONCE).try_collect().await
    }

    /// Deletes the threads that the test made on somebody else's cluster.
    pub async fn clean_up(&self) -> Result<()> {
        let litter = self.litter.take();
        if litter.is_empty() {
            return Ok(());
        }
        let client = self.connect().await?;
        let delete = async |id: String| match client.delete(&id).await {
            Err(fault) if !matches!(fault.code, Code::Gone | Code::NotFound) => Err(fault),
            _ => Ok(()),
        };
        let deleted = stream::iter(litter).map(Ok).try_for_each_concurrent(CALLS_AT_ONCE, delete);
        deleted.await.context("cannot delete the test's threads")
    }
}

#[async_trait(?Send)]
impl System for Fascicle {
    fn profile(&self) -> Profile {
        Profile { name: "Fascicle".into(), synced: true, encrypted: true }
    }

    fn usage(&self) -> Option<Usage> {
        self.nodes.as_ref().map(Nodes::usage)
    }

    async fn create(&self, plan: &Plan) -> Result<()> {
        self.threads.replace(self.create_threads(plan.threads).await?.into());
        Ok(())
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        let threads = self.threads.borrow().clone();
        let client = if threads.len() == 1 { self.connect_apart().await? } else { self.connect().await? };
        Ok(Box::new(Appender { client, threads, pending: VecDeque::new() }))
    }

    async fn reader(&self, subscribers: Vec<Subscriber>) -> Result<Vec<Reading>> {
        let client = self.connect().await?;
        let subscribe = async |subscriber: Subscriber| {
            let options = SubscribeOptions { after: FIRST_TOKEN_SEQ - 1, ..SubscribeOptions::default() };
            let subscription = client.subscribe(&self.thread(subscriber.thread()), options).await?;
            Ok(Box::pin(read(subscription, subscriber)) as Reading)
        };
        try_join_all(subscribers.into_iter().map(subscribe)).await
    }
}

async fn read(mut subscription: Subscription, mut subscriber: Subscriber) -> Result<()> {
    while let Some(Update::Entries(run)) = subscription.next_update().await.transpose()? {
        let expected = u64::from(subscriber.checked()) + FIRST_TOKEN_SEQ;
        subscriber.check_records(run.batch.bytes())?;
        let numbered = run.first..run.first + u64::from(run.batch.count());
        let expected = expected..u64::from(subscriber.checked()) + FIRST_TOKEN_SEQ;
        ensure!(
            numbered == expected || (numbered.is_empty() && expected.is_empty()),
            WrongEntry(format!("thread {} gave entries {expected:?} the numbers {numbered:?}", subscriber.thread()))
        );
        subscriber.arrived(Instant::now())?;
    }
    bail!("the subscription to {} ended", subscription.thread())
}

struct Appender {
    client: Client,
    threads: Rc<[String]>,
    pending: VecDeque<(PendingAppend, Range<u32>)>,
}

impl Writer for Appender {
    fn append(&mut self, thread: u32, tokens: Range<u32>) {
        let mould = Mould::get();
        let mut records = Vec::with_capacity(RECORD_BYTES * tokens.len());
        tokens.clone().for_each(|index| mould.write_record(&mut records, thread, index));
        let batch = Batch::from_parts(Bytes::from(records), tokens.len() as u32);
        self.pending.push_back((self.client.append_batch(&self.threads[thread as usize], batch), tokens));
    }

    fn poll_acknowledged(&mut self, cx: &mut Context<'_>) -> Poll<Result<u32>> {
        let mut acknowledged = 0;
        while let Some((answer, tokens)) = self.pending.front_mut()
            && let Poll::Ready(seq) = Pin::new(answer).poll(cx)
        {
            let (seq, expected) = (seq.context("an append failed")?, u64::from(tokens.end - 1) + FIRST_TOKEN_SEQ);
            if seq != expected {
                return Poll::Ready(Err(
                    WrongEntry(format!("an append that belongs at seq {expected} got {seq}")).into()
                ));
            }
            acknowledged += tokens.len() as u32;
            self.pending.pop_front();
        }
        if acknowledged == 0 { Poll::Pending } else { Poll::Ready(Ok(acknowledged)) }
    }
}
