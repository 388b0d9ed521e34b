//! One thread, written and read through each of a node's interfaces.

use std::ops::Range;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fascicle_client::wire::api::{Appended, CreateThread, Page};
use fascicle_client::wire::{Projection, View};
use fascicle_client::{Access, Client, SubscribeOptions, Update};
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{StreamExt, TryStreamExt};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::stage::Stage;
use super::texts::{Check, Texts};

/// `thread:start` comes before the first text.
const SEQ_BEFORE_FIRST: u64 = 1;
const BATCH_ENTRIES: usize = 500;
const BATCH_BYTES: usize = 1 << 20;
const BATCHES_IN_FLIGHT: usize = 4;

pub type Chunks<'a> = LocalBoxStream<'a, Result<Bytes>>;

/// A thread, and the node through which it is reached.
#[derive(Clone)]
pub struct Thread {
    pub id: String,
    pub texts: Texts,
    pub client: Client,
    pub access: Access,
    http: reqwest::Client,
}

impl Thread {
    pub async fn create(access: Access, texts: Texts) -> Result<Self> {
        let (client, http) = (Client::connect(&access).await?, reqwest::Client::builder());
        let id = client.create_thread(&CreateThread::default()).await?;
        Ok(Self { id, texts, client, access, http: http.no_proxy().tls_certs_only([]).build()? })
    }

    /// The same thread, on a new connection to the first of these addresses.
    pub async fn through(&self, mut access: Access) -> Result<Self> {
        access.quic.truncate(1);
        Ok(Self { client: Client::connect(&access).await?, access, ..self.clone() })
    }

    fn batches(&self, indices: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let count = (BATCH_BYTES / self.texts.bytes).clamp(1, BATCH_ENTRIES);
        indices.clone().step_by(count).map(move |first| first..indices.end.min(first + count as u32))
    }

    pub async fn append(&self, indices: Range<u32>) -> Result<()> {
        let append = |batch: Range<u32>| {
            let entries: Vec<_> = batch.clone().map(|index| self.texts.entry(index)).collect();
            let answer = self.client.append(&self.id, &entries);
            async move { stored_at(answer.await?, batch) }
        };
        stream::iter(self.batches(indices)).map(append).buffered(BATCHES_IN_FLIGHT).try_collect().await
    }

    /// Waits for each answer before it sends the next.
    pub async fn append_singly(&self, indices: Range<u32>) -> Result<()> {
        stream::iter(indices).then(|index| self.append(index..index + 1)).try_collect().await
    }

    pub async fn post(&self, indices: Range<u32>) -> Result<()> {
        for batch in self.batches(indices) {
            let entries = batch.clone().map(|index| self.texts.entry(index));
            let body: Vec<_> = entries
                .map(|entry| json!({"type": entry.payload.kind().name(), "id": entry.id, "payload": entry.payload}))
                .collect();
            let answer = self.send(self.http.post(self.url("entries")).json(&body)).await?;
            stored_at(answer.json::<Appended>().await?.seq, batch)?;
        }
        Ok(())
    }

    fn url(&self, rest: &str) -> String {
        format!("{}/v1/threads/{}/{rest}", self.access.http, self.id)
    }

    async fn send(&self, request: reqwest::RequestBuilder) -> Result<reqwest::Response> {
        let answer = request.bearer_auth(&self.access.token).send().await?;
        ensure!(answer.status().is_success(), "the node answered {}: {}", answer.status(), answer.text().await?);
        Ok(answer)
    }

    fn reader<'a>(&self, first: u32, chunks: Chunks<'a>) -> Reader<'a> {
        Reader { chunks, check: self.texts.check_from(first) }
    }

    /// With `live`, it starts at that index and follows the thread. Without, it reads what is stored.
    pub async fn quic(&self, view: View, live: Option<u32>) -> Result<Reader<'static>> {
        let (first, projection) = (live.unwrap_or(0), Projection { view, ..Projection::default() });
        let options =
            SubscribeOptions { after: after(first), follow: live.is_some(), projection, ..Default::default() };
        let chunks = stream::try_unfold(self.client.subscribe(&self.id, options).await?, async |mut subscription| {
            Ok(subscription.next_update().await.transpose()?.map(|update| match update {
                Update::Entries(run) => (run.batch.bytes().clone(), subscription),
                Update::Lines(lines) => (lines, subscription),
            }))
        });
        Ok(self.reader(first, chunks.boxed_local()))
    }

    /// As [`Self::quic`].
    pub async fn sse(&self, view: View, live: Option<u32>) -> Result<Reader<'static>> {
        let (first, url) =
            (live.unwrap_or(0), self.url(&format!("stream?view={}&follow={}", name(view), live.is_some())));
        let answer = self.send(self.http.get(url).header("last-event-id", after(first))).await?;
        Ok(self.reader(first, answer.bytes_stream().err_into().boxed_local()))
    }

    pub fn pages(&self, view: View) -> Reader<'_> {
        let page = move |cursor: Option<u64>| async move {
            let Some(after) = cursor else { return Ok(None) };
            let url = self.url(&format!("entries?view={}&after={after}&limit=1000", name(view)));
            let body = self.send(self.http.get(url)).await?.bytes().await?;
            let page: Page<IgnoredAny> = serde_json::from_slice(&body)?;
            Ok(Some((body, page.has_more.then_some(page.next_cursor))))
        };
        self.reader(0, stream::try_unfold(Some(after(0)), page).boxed_local())
    }

    pub fn tail<'a>(&self, stage: &'a Stage, flags: &[&str]) -> Result<Reader<'a>> {
        Ok(self.reader(0, command(stage, &[&["tail", "--no-follow", &self.id], flags].concat())?))
    }
}

pub fn name(view: View) -> String {
    format!("{view:?}").to_lowercase()
}

fn after(index: u32) -> u64 {
    SEQ_BEFORE_FIRST + u64::from(index)
}

fn stored_at(seq: u64, batch: Range<u32>) -> Result<()> {
    ensure!(seq == after(batch.end), "an append that belongs at seq {} got {seq}", after(batch.end));
    Ok(())
}

/// What a `fascicle` command prints.
pub fn command<'a>(stage: &'a Stage, words: &[&str]) -> Result<Chunks<'a>> {
    let mut command = tokio::process::Command::from(stage.nodes()?.fascicle(words, 0));
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    let read = move |mut child: tokio::process::Child| async move {
        let mut chunk = Vec::with_capacity(64 << 10);
        child.stdout.as_mut().context("it has no output")?.read_buf(&mut chunk).await?;
        child.id().into_iter().for_each(|pid| stage.watch(pid));
        if !chunk.is_empty() {
            return Ok(Some((chunk.into(), child)));
        }
        let ended = child.wait_with_output().await?;
        ensure!(ended.status.success(), "{}: {}", ended.status, String::from_utf8_lossy(&ended.stderr).trim());
        Ok(None)
    };
    Ok(stream::try_unfold(child, read).boxed_local())
}

pub struct Reader<'a> {
    chunks: Chunks<'a>,
    check: Check,
}

impl Reader<'_> {
    /// Reads every entry before this index.
    pub async fn until(&mut self, end: u32) -> Result<()> {
        while self.check.next < end {
            let chunk = self.chunks.try_next().await?;
            self.check.take(&chunk.with_context(|| format!("it ended after {} of {end} entries", self.check.next))?)?;
        }
        Ok(())
    }

    /// Reads this many entries, and then the end.
    pub async fn all(mut self, count: u32) -> Result<()> {
        self.until(count).await?;
        while let Some(chunk) = self.chunks.try_next().await? {
            self.check.take(&chunk)?;
        }
        ensure!(self.check.next == count, "{} entries came, and {count} were stored", self.check.next);
        Ok(())
    }
}
