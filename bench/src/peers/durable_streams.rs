//! Durable Streams, with its write-ahead log. A thread is a stream of bytes, and a subscriber is a connection.

use std::collections::VecDeque;
use std::io::Write;
use std::ops::Range;
use std::process::Command;
use std::task::{Context, Poll};
use std::time::Instant;

use anyhow::Result;
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use fascicle_loadtest::host::{Host, Server};
use fascicle_loadtest::token::{Mould, RECORD_BYTES};
use fascicle_loadtest::{Plan, Profile, Reading, Scenario, Subscriber, System, Usage, Writer};
use futures_util::future::try_join_all;

use super::endpoint::{Endpoint, Security};
use super::http;
use super::pipe::Pipe;
use crate::programs;

pub const PROGRAM: &str = "durable-streams-server";
/// Over SSE it sends all that is stored as one event, and ends the stream once 8 MiB wait to be sent.
pub const MOST_REPLAYED_OVER_SSE: u32 = 100_000;
const BYTES: &str = "content-type: application/octet-stream\r\n";

pub struct DurableStreams {
    server: Server,
    endpoint: Endpoint,
    plan: Plan,
    replays_over_sse: bool,
}

impl DurableStreams {
    pub async fn start(host: &Host, plan: &Plan, replays_over_sse: bool) -> Result<Self> {
        let site = host.site()?;
        let endpoint = Endpoint::new(&site, Security::Plain)?;
        let mut command = Command::new(programs::peer(PROGRAM)?);
        // Its manual advises the cache for fan-out.
        command.args(["--port", &endpoint.address.port().to_string(), "--tail-cache-bytes", "65536", "--data-dir"]);
        let mut server = site.spawn("durable-streams", command.arg(site.path("data")))?;
        endpoint.listening(&mut server).await?;
        Ok(Self { server, endpoint, plan: plan.clone(), replays_over_sse })
    }

    fn is_live(&self) -> bool {
        matches!(self.plan.scenario, Scenario::Burst | Scenario::Fleet | Scenario::Audience)
    }
}

#[async_trait(?Send)]
impl System for DurableStreams {
    fn profile(&self) -> Profile {
        let name = if self.replays_over_sse { "Durable Streams, SSE" } else { "Durable Streams" };
        Profile { name: name.into(), synced: true, encrypted: false }
    }

    fn usage(&self) -> Option<Usage> {
        Some(self.server.usage())
    }

    async fn create(&self, plan: &Plan) -> Result<()> {
        let create = async |first| {
            let mut pipe = self.endpoint.connect().await?;
            for thread in (first..plan.threads).step_by(plan.writers() as usize) {
                http::request(&mut pipe, "PUT", &format!("/{thread}"), BYTES).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..plan.writers()).map(create)).await.map(drop)
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        // The server answers a connection's requests one at a time, so each live thread gets a connection of its own.
        let writers = self.plan.writers();
        let mut lanes = Vec::new();
        for _ in 0..if self.is_live() { self.plan.threads.div_ceil(writers) } else { 1 } {
            lanes.push(Lane { pipe: self.endpoint.connect().await?, queued: VecDeque::new(), in_flight: 0 });
        }
        Ok(Box::new(Poster { lanes, writers, busy: Vec::new() }))
    }

    async fn reader(&self, subscribers: Vec<Subscriber>) -> Result<Vec<Reading>> {
        let mut readings = Vec::<Reading>::new();
        for subscriber in subscribers {
            let mut pipe = self.endpoint.connect().await?;
            if !self.is_live() && !self.replays_over_sse {
                readings.push(Box::pin(catch_up(pipe, subscriber)));
                continue;
            }
            http::request(&mut pipe, "GET", &format!("/{}?offset=-1&live=sse", subscriber.thread()), "").await?;
            let mut records = Vec::new();
            readings.push(Box::pin(http::read_events(pipe, subscriber, move |subscriber, data| {
                // Control events are JSON, and the rest is Base64.
                if !data.starts_with(b"{") {
                    BASE64_STANDARD.decode_vec(data, &mut records)?;
                    records.drain(..check_whole_records(subscriber, &records)?);
                }
                Ok(())
            })));
        }
        Ok(readings)
    }
}

/// Reads what is stored with plain requests, which the server answers with `sendfile`.
async fn catch_up(mut pipe: Pipe, mut subscriber: Subscriber) -> Result<()> {
    loop {
        let offset = subscriber.checked() as usize * RECORD_BYTES;
        let path = format!("/{}?offset={:016}_{offset:016}", subscriber.thread(), 0);
        let mut left = http::request(&mut pipe, "GET", &path, "").await?;
        if left == 0 {
            return Ok(());
        }
        pipe.parse(|input, _| {
            let used = check_whole_records(&mut subscriber, input)?;
            (*input, left) = (&input[used..], left - used);
            subscriber.arrived(Instant::now())?;
            Ok((left == 0).then_some(()))
        })
        .await?;
    }
}

/// Returns how many bytes that took.
fn check_whole_records(subscriber: &mut Subscriber, bytes: &[u8]) -> Result<usize> {
    let whole = bytes.len() - bytes.len() % RECORD_BYTES;
    subscriber.check_records(&bytes[..whole])?;
    Ok(whole)
}

/// A connection with one request in flight. A thread's tokens that queue behind it share the next.
struct Lane {
    pipe: Pipe,
    queued: VecDeque<(u32, Range<u32>)>,
    in_flight: u32,
}

impl Lane {
    fn is_idle(&self) -> bool {
        self.in_flight == 0 && self.queued.is_empty()
    }

    /// Returns how many tokens have been acknowledged.
    fn advance(&mut self, cx: &mut Context<'_>) -> Result<u32> {
        let mut acknowledged = 0;
        while !self.is_idle() {
            if let Some((thread, tokens)) = self.queued.pop_front_if(|_| self.in_flight == 0) {
                let (out, length) = (&mut self.pipe.output, tokens.len() * RECORD_BYTES);
                write!(out, "POST /{thread} HTTP/1.1\r\nhost: localhost\r\n{BYTES}content-length: {length}\r\n\r\n")?;
                self.in_flight = tokens.len() as u32;
                tokens.for_each(|index| Mould::get().write_record(out, thread, index));
            }
            if self.pipe.poll_parse(cx, |input, _| http::head(input))?.is_pending() {
                break;
            }
            acknowledged += std::mem::take(&mut self.in_flight);
        }
        Ok(acknowledged)
    }
}

struct Poster {
    lanes: Vec<Lane>,
    writers: u32,
    /// The lanes that are not idle.
    busy: Vec<usize>,
}

impl Writer for Poster {
    fn append(&mut self, thread: u32, tokens: Range<u32>) {
        let index = (thread / self.writers) as usize % self.lanes.len();
        let lane = &mut self.lanes[index];
        self.busy.extend(lane.is_idle().then_some(index));
        match lane.queued.back_mut() {
            Some((last, queued)) if *last == thread => queued.end = tokens.end,
            _ => lane.queued.push_back((thread, tokens)),
        }
    }

    fn poll_acknowledged(&mut self, cx: &mut Context<'_>) -> Poll<Result<u32>> {
        let acknowledged = self.busy.iter().map(|&index| self.lanes[index].advance(cx)).sum::<Result<u32>>()?;
        self.busy.retain(|&index| !self.lanes[index].is_idle());
        if acknowledged == 0 { Poll::Pending } else { Poll::Ready(Ok(acknowledged)) }
    }
}
