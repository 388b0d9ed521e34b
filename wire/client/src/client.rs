//! The operations that a client offers.

use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use fascicle_quic::{pinned, settings};
use fascicle_wire::api::{Accepted, Access, CreateThread, Created, Page, SendMessage, ThreadInfo, ThreadList};
use fascicle_wire::frame::{Call, Hello};
use fascicle_wire::{Batch, Code, Entry, Fault, NewEntry};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::{Notify, oneshot};

use crate::exchange::Exchange;
use crate::link::{Keeper, Shared};
use crate::{Connector, SubscribeOptions, Subscription};

/// The longest thread id, path or key that fits a frame's head. The node's own limits are lower.
const MAX_NAME_BYTES: usize = 8 << 10;

/// A connection to a cluster. Clones share it, and it closes with the last of them and of their subscriptions.
#[derive(Clone)]
pub struct Client(Arc<Owner>);

struct Owner(Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.exchange.lock().end(closed());
    }
}

impl Client {
    pub async fn connect(access: &Access) -> Result<Self, Fault> {
        Connector::new().connect(access).await
    }

    /// Connects to the node that runs on this data folder.
    pub async fn from_data_dir(dir: impl AsRef<Path>) -> Result<Self, Fault> {
        Self::connect(&Self::access(dir)?).await
    }

    /// Reads a data folder's `client.json`.
    pub fn access(dir: impl AsRef<Path>) -> Result<Access, Fault> {
        let path = dir.as_ref().join("client.json");
        let access = std::fs::read(&path).and_then(|json| Ok(serde_json::from_slice(&json)?));
        access.map_err(|error| Fault::new(Code::NotFound, format_args!("cannot read {}: {error}", path.display())))
    }

    pub(crate) async fn start(connector: Connector, access: &Access) -> Result<Self, Fault> {
        let token = checked("the token", access.token.trim())?.to_owned();
        let fingerprint = pinned::fingerprint_in_token(&token)
            .ok_or_else(|| Fault::new(Code::Unauthorized, "the token is malformed: a whole one starts with fsc_"))?;
        let hello = Hello { token, producer: random() };
        let shared =
            Arc::new(Shared { exchange: Mutex::default(), members: Mutex::default(), hello, setback: Notify::new() });
        let client = Self(Arc::new(Owner(shared.clone())));
        let (first, connected) = oneshot::channel();
        let config = settings::client(fingerprint);
        tokio::spawn(Keeper { shared, connector, config, seeds: access.quic.clone(), first: Some(first) }.run());
        connected.await.map_err(|_| closed())??;
        Ok(client)
    }

    pub(crate) fn exchange(&self) -> MutexGuard<'_, Exchange> {
        self.0.0.exchange.lock()
    }

    /// The QUIC addresses of the cluster's nodes, as last heard, with the connected one first.
    pub fn members(&self) -> Vec<String> {
        self.0.0.members.lock().clone()
    }

    pub async fn subscribe(&self, thread: &str, options: SubscribeOptions) -> Result<Subscription, Fault> {
        checked("the invocation's id", options.projection.filter.invocation.as_deref().unwrap_or_default())?;
        Subscription::open(self.clone(), checked("the thread's id", thread)?, options).await
    }

    /// Appends to a thread that has no agent, and resolves to the `seq` of the last entry once all are synced.
    ///
    /// The append is queued at this call, not when it is awaited, and a thread's appends are stored in the order of
    /// their calls. After [`Code::Unavailable`] it may or may not have been stored.
    pub fn append(&self, thread: &str, entries: &[NewEntry]) -> PendingAppend {
        self.queue(thread, Batch::encode(entries, 0))
    }

    /// [`Self::append`], for entries that are already encoded. The node sets their time.
    pub fn append_batch(&self, thread: &str, batch: Batch) -> PendingAppend {
        self.queue(thread, Ok(batch))
    }

    fn queue(&self, thread: &str, batch: Result<Batch, Fault>) -> PendingAppend {
        let (reply, answer) = oneshot::channel();
        match checked("the thread's id", thread).and(batch) {
            Ok(batch) => self.exchange().append(thread, batch, reply),
            Err(fault) => drop(reply.send(Err(fault))),
        }
        PendingAppend(answer)
    }

    /// Any operation of the HTTP API. A write without a `key` gets a random one, so that a retry repeats nothing.
    pub async fn call<B: Serialize + ?Sized, T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        body: Option<&B>,
        key: Option<&str>,
    ) -> Result<T, Fault> {
        let body = body.map(serde_json::to_vec).transpose().map_err(Fault::bad_request)?;
        let answer = self.call_raw(method, path, body.unwrap_or_default(), key).await?;
        serde_json::from_slice(if answer.is_empty() { b"null" } else { &answer })
            .map_err(|error| Fault::internal(format_args!("cannot read the answer to {method} {path}: {error}")))
    }

    /// [`Self::call`], with both bodies as bytes.
    pub async fn call_raw(&self, method: &str, path: &str, body: Vec<u8>, key: Option<&str>) -> Result<Bytes, Fault> {
        let key = key.map(|key| checked("the key", key).map(str::to_owned)).transpose()?;
        let head = Call {
            id: 0,
            method: checked("the method", method)?.to_owned(),
            path: checked("the path", path)?.to_owned(),
            idempotency_key: key.or_else(|| (method != "GET").then(|| format!("{:032x}", random()))),
        };
        let answer = self.exchange().call(head, body)?;
        answer.await.map_err(|_| closed())?
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Fault> {
        self.call("GET", path, None::<&()>, None).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &(impl Serialize + ?Sized)) -> Result<T, Fault> {
        self.call("POST", path, Some(body), None).await
    }

    /// Returns the thread's id.
    pub async fn create_thread(&self, request: &CreateThread) -> Result<String, Fault> {
        Ok(self.post::<Created>("/v1/threads", request).await?.id)
    }

    pub async fn thread(&self, thread: &str) -> Result<ThreadInfo, Fault> {
        self.get(&thread_path(thread, "")).await
    }

    pub async fn threads(&self, after: Option<&str>, limit: u32) -> Result<ThreadList, Fault> {
        let after = after.map(|after| format!("&after={}", path_segment(after))).unwrap_or_default();
        self.get(&format!("/v1/threads?limit={limit}{after}")).await
    }

    pub async fn page(&self, thread: &str, after: u64, limit: u32) -> Result<Page<Entry>, Fault> {
        self.get(&thread_path(thread, &format!("/entries?after={after}&limit={limit}"))).await
    }

    /// Gives a message to a thread's agent. Subscribe to the thread for the answer.
    pub async fn send(&self, thread: &str, message: &SendMessage) -> Result<Accepted, Fault> {
        self.post(&thread_path(thread, "/messages"), message).await
    }

    /// Cancels the running invocation.
    pub async fn cancel(&self, thread: &str) -> Result<(), Fault> {
        self.control("POST", thread, "/cancel").await
    }

    /// Makes the thread queue its input and start nothing.
    pub async fn hold(&self, thread: &str) -> Result<(), Fault> {
        self.control("POST", thread, "/hold").await
    }

    pub async fn release(&self, thread: &str) -> Result<(), Fault> {
        self.control("POST", thread, "/release").await
    }

    /// Ends the thread. Its entries stay readable.
    pub async fn close(&self, thread: &str) -> Result<(), Fault> {
        self.control("POST", thread, "/close").await
    }

    pub async fn delete(&self, thread: &str) -> Result<(), Fault> {
        self.control("DELETE", thread, "").await
    }

    async fn control(&self, method: &str, thread: &str, action: &str) -> Result<(), Fault> {
        self.call::<(), IgnoredAny>(method, &thread_path(thread, action), None, None).await.map(drop)
    }
}

/// The answer to an append. Dropping it does not withdraw the append.
#[must_use = "only the answer says whether the entries were stored"]
pub struct PendingAppend(oneshot::Receiver<Result<u64, Fault>>);

impl Future for PendingAppend {
    type Output = Result<u64, Fault>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map(|answer| answer.unwrap_or_else(|_| Err(closed())))
    }
}

/// Escapes an id for a path or a query.
pub fn path_segment(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

fn thread_path(thread: &str, rest: &str) -> String {
    format!("/v1/threads/{}{rest}", path_segment(thread))
}

fn checked<'a>(what: &str, text: &'a str) -> Result<&'a str, Fault> {
    if text.len() > MAX_NAME_BYTES {
        return Err(Fault::new(Code::TooLarge, format_args!("{what} is longer than {MAX_NAME_BYTES} bytes")));
    }
    Ok(text)
}

fn closed() -> Fault {
    Fault::unavailable("the client is closed")
}

fn random() -> u128 {
    u128::from_le_bytes(
        ring::rand::generate(&ring::rand::SystemRandom::new()).expect("the system has randomness").expose(),
    )
}
