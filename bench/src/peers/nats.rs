//! NATS core and JetStream.
//!
//! In core, a thread is the subject that is its number. In JetStream it is `STREAM.NUMBER`: the threads of one connection
//! share a stream and a consumer, which costs the server far less than one of each for every thread.

use std::cell::Cell;
use std::fmt::Write as _;
use std::ops::Range;
use std::process::Command;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use fascicle_loadtest::host::{Host, Server};
use fascicle_loadtest::{Plan, Profile, Reading, Subscriber, System, Usage, Writer};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{sleep, timeout};

use super::endpoint::{Endpoint, Security, free_address};
use super::inbox::{Form, Inbox};
use super::pipe::{Pipe, counted, decimal, line, put_decimal, whole};
use crate::programs;

pub const PROGRAM: &str = "nats-server";
/// A new cluster needs this long, at worst, to elect the leader that answers requests.
const ANSWER_WITHIN: Duration = Duration::from_secs(30);

pub struct Nats {
    nodes: Vec<(Server, Endpoint)>,
    jetstream: bool,
    streams: Cell<u32>,
    connections: Cell<usize>,
}

impl Nats {
    pub async fn core(host: &Host, security: Security) -> Result<Self> {
        Self::start(host, security, false, 1).await
    }

    pub async fn jetstream(host: &Host, replicas: usize) -> Result<Self> {
        Self::start(host, Security::Plain, true, replicas).await
    }

    async fn start(host: &Host, security: Security, jetstream: bool, count: usize) -> Result<Self> {
        let site = host.site()?;
        let routes = (0..count).map(|_| free_address()).collect::<Result<Vec<_>>>()?;
        let mut nodes = Vec::new();
        for (index, route) in routes.iter().enumerate() {
            let (name, endpoint) = (format!("nats{index}"), Endpoint::new(&site, security)?);
            let mut config = format!("server_name: {name}\nlisten: \"{}\"\n", endpoint.address);
            config += "max_connections: 100000\nmax_pending: 1GB\nwrite_deadline: \"60s\"\n";
            if let Some(tls) = &endpoint.tls {
                writeln!(
                    config,
                    "tls {{ cert_file: {}, key_file: {}, timeout: 60 }}",
                    json!(tls.certificate),
                    json!(tls.key)
                )?;
            }
            if jetstream {
                writeln!(config, "jetstream {{ store_dir: {} }}", json!(site.path(&name)))?;
            }
            if count > 1 {
                let routes: Vec<_> = routes.iter().map(|route| format!("nats://{route}")).collect();
                writeln!(config, "cluster {{ name: bench, listen: \"{route}\", routes: {} }}", json!(routes))?;
            }
            let file = site.path(&format!("{name}.conf"));
            std::fs::write(&file, config)?;
            let mut server = site.spawn(&name, Command::new(programs::peer(PROGRAM)?).arg("--config").arg(file))?;
            endpoint.listening(&mut server).await?;
            nodes.push((server, endpoint));
        }
        Ok(Self { nodes, jetstream, streams: Cell::new(0), connections: Cell::new(0) })
    }

    /// Connects to each node in turn. Also returns a subject that only this connection subscribes to, in JetStream.
    async fn connect(&self) -> Result<(Pipe, String)> {
        let number = self.connections.replace(self.connections.get() + 1);
        let endpoint = &self.nodes[number % self.nodes.len()].1;
        let mut stream = endpoint.dial().await?;
        // The server introduces itself before TLS starts, and then waits.
        BufReader::new(&mut stream).read_line(&mut String::new()).await?;
        let (mut pipe, own) = (endpoint.secure(stream).await?, format!("r{number}"));
        pipe.output.extend_from_slice(b"CONNECT {\"verbose\":false,\"headers\":true}\r\n");
        if self.jetstream {
            pipe.output.extend_from_slice(format!("SUB {own} 0\r\n").as_bytes());
        }
        Ok((pipe, own))
    }

    async fn create_stream(&self, stream: u32) -> Result<()> {
        let (name, subjects, probe) = (format!("s{stream}"), [format!("{stream}.*")], format!("{stream}.probe"));
        let config = json!({"name": name, "subjects": subjects, "storage": "file", "num_replicas": self.nodes.len()});
        self.request(&format!("$JS.API.STREAM.CREATE.{name}"), config).await?;
        // A node silently drops appends until it has heard of the stream's leader.
        try_join_all(self.nodes.iter().map(|_| self.request(&probe, json!({})))).await?;
        self.request(&format!("$JS.API.STREAM.PURGE.{name}"), json!({})).await
    }

    /// Asks JetStream on a connection of its own, until it agrees.
    async fn request(&self, subject: &str, body: Value) -> Result<()> {
        let (mut pipe, own) = self.connect().await?;
        let deadline = Instant::now() + ANSWER_WITHIN;
        loop {
            let body = body.to_string();
            pipe.output.extend_from_slice(format!("PUB {subject} {own} {}\r\n{body}\r\n", body.len()).as_bytes());
            let answer = pipe.parse(|input, out| {
                next(input, out)?.map(|message| Ok(serde_json::from_slice::<Value>(message.body)?)).transpose()
            });
            let trouble = match timeout(Duration::from_secs(2), answer).await {
                Ok(answer) => answer?["error"].take(),
                Err(_) => "no answer".into(),
            };
            if trouble.is_null() {
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "JetStream refused {subject}: {trouble}");
            sleep(Duration::from_millis(100)).await;
        }
    }
}

#[async_trait(?Send)]
impl System for Nats {
    fn profile(&self) -> Profile {
        let encrypted = self.nodes[0].1.tls.is_some();
        let name = match (self.jetstream, encrypted) {
            (true, _) => "JetStream",
            (_, true) => "NATS core, TLS",
            (_, false) => "NATS core",
        };
        Profile { name: name.into(), synced: false, encrypted }
    }

    fn usage(&self) -> Option<Usage> {
        self.nodes.iter().map(|(server, _)| server.usage()).reduce(|sum, usage| sum + usage)
    }

    async fn create(&self, plan: &Plan) -> Result<()> {
        self.streams.set(if self.jetstream { plan.writers() } else { 0 });
        try_join_all((0..self.streams.get()).map(|stream| self.create_stream(stream))).await.map(drop)
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        let (mut pipe, reply_to) = self.connect().await?;
        confirm(&mut pipe).await?;
        Ok(Box::new(Publisher { pipe, reply_to, streams: self.streams.get(), token: Vec::new() }))
    }

    async fn reader(&self, subscribers: Vec<Subscriber>) -> Result<Vec<Reading>> {
        let (mut pipe, own) = self.connect().await?;
        for (id, subscriber) in subscribers.iter().enumerate().filter(|_| !self.jetstream) {
            pipe.output.extend_from_slice(format!("SUB {} {id}\r\n", subscriber.thread()).as_bytes());
        }
        confirm(&mut pipe).await?;
        if self.jetstream {
            let stream = format!("s{}", subscribers[0].thread() % self.streams.get());
            let config = json!({
                "durable_name": own, "deliver_subject": own, "deliver_policy": "all", "ack_policy": "none",
                "flow_control": true, "idle_heartbeat": 5_000_000_000u64, "mem_storage": true, "num_replicas": 1,
            });
            self.request(
                &format!("$JS.API.CONSUMER.DURABLE.CREATE.{stream}.{own}"),
                json!({"stream_name": stream, "config": config}),
            )
            .await?;
        }
        Ok(vec![Box::pin(read(pipe, Inbox::new(subscribers, Form::Record)))])
    }
}

/// Returns once the server has taken everything sent before.
async fn confirm(pipe: &mut Pipe) -> Result<()> {
    pipe.output.extend_from_slice(b"PING\r\n");
    pipe.parse(|input, _| Ok(std::iter::from_fn(|| line(input)).find(|line| *line == b"PONG").map(drop))).await
}

async fn read(mut pipe: Pipe, mut inbox: Inbox) -> Result<()> {
    pipe.parse(|input, out| {
        let now = Instant::now();
        while let Some(Message { subject, body }) = next(input, out)? {
            let thread = subject.rsplit(|&byte| byte == b'.').next().unwrap_or_default();
            inbox.check(decimal(thread), body, now)?;
        }
        inbox.arrived(now)?;
        Ok(None)
    })
    .await
}

struct Message<'a> {
    subject: &'a [u8],
    body: &'a [u8],
}

/// The next whole message. It answers the server's pings and flow control on the way.
#[inline]
fn next<'a>(input: &mut &'a [u8], out: &mut Vec<u8>) -> Result<Option<Message<'a>>> {
    loop {
        let Some((head, body)) = whole(input, operation) else { return Ok(None) };
        let mut words = head.split(|&byte| byte == b' ');
        match words.next().unwrap_or_default() {
            b"MSG" => return Ok(Some(Message { subject: words.next().unwrap_or_default(), body })),
            b"PING" => out.extend_from_slice(b"PONG\r\n"),
            b"HMSG" if body.starts_with(b"NATS/1.0 100 FlowControl") => {
                out.extend([b"PUB ", words.nth(2).unwrap_or_default(), b" 0\r\n\r\n"].concat());
            }
            b"-ERR" => bail!("NATS said {}", head.escape_ascii()),
            _ => {}
        }
    }
}

/// A control line, and the bytes that it announces.
#[inline]
fn operation<'a>(input: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let head = line(input)?;
    if !head.starts_with(b"MSG") && !head.starts_with(b"HMSG") {
        return Some((head, &[]));
    }
    Some((head, counted(input, decimal(head.rsplit(|&byte| byte == b' ').next()?))?))
}

struct Publisher {
    pipe: Pipe,
    reply_to: String,
    /// None in core, which acknowledges nothing.
    streams: u32,
    token: Vec<u8>,
}

impl Writer for Publisher {
    fn append(&mut self, thread: u32, tokens: Range<u32>) {
        let out = &mut self.pipe.output;
        for index in tokens {
            Form::Record.render(&mut self.token, thread, index);
            out.extend_from_slice(b"PUB ");
            if let Some(stream) = thread.checked_rem(self.streams) {
                put_decimal(out, stream);
                out.push(b'.');
                put_decimal(out, thread);
                out.push(b' ');
                out.extend_from_slice(self.reply_to.as_bytes());
            } else {
                put_decimal(out, thread);
            }
            out.push(b' ');
            put_decimal(out, self.token.len());
            [b"\r\n", &self.token[..], b"\r\n"].iter().for_each(|part| out.extend_from_slice(part));
        }
    }

    fn poll_acknowledged(&mut self, cx: &mut Context<'_>) -> Poll<Result<u32>> {
        self.pipe.poll_parse(cx, |input, out| {
            let mut acknowledged = 0;
            while let Some(Message { body, .. }) = next(input, out)? {
                ensure!(body.starts_with(br#"{"stream""#), "JetStream refused an append: {}", body.escape_ascii());
                acknowledged += 1;
            }
            Ok((acknowledged > 0).then_some(acknowledged))
        })
    }
}
