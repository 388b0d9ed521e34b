//! Valkey's pub/sub and streams, in RESP2. A thread is a channel or a key that is named by its number.

use std::ops::Range;
use std::process::Command;
use std::task::{Context, Poll};
use std::time::Instant;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use fascicle_loadtest::host::{Host, Server};
use fascicle_loadtest::{Plan, Profile, Reading, Subscriber, System, Usage, Writer};

use super::endpoint::{Endpoint, Security};
use super::inbox::{Form, Inbox};
use super::pipe::{Pipe, counted, decimal, line, put_decimal, whole};
use crate::programs;

pub const PROGRAM: &str = "valkey-server";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    PubSub,
    Streams,
}

pub struct Valkey {
    server: Server,
    endpoint: Endpoint,
    mode: Mode,
    form: Form,
}

impl Valkey {
    pub async fn pub_sub(host: &Host, security: Security, form: Form) -> Result<Self> {
        Self::start(host, Mode::PubSub, security, form).await
    }

    pub async fn streams(host: &Host) -> Result<Self> {
        Self::start(host, Mode::Streams, Security::Plain, Form::Record).await
    }

    async fn start(host: &Host, mode: Mode, security: Security, form: Form) -> Result<Self> {
        let site = host.site()?;
        let endpoint = Endpoint::new(&site, security)?;
        let port = endpoint.address.port().to_string();
        let mut command = Command::new(programs::peer(PROGRAM)?);
        command.args(["--bind", "127.0.0.1", "--save", "", "--maxclients", "100000", "--tcp-backlog", "4096"]);
        command.args(["--client-output-buffer-limit", "pubsub 0 0 0", "--dir"]).arg(site.path(""));
        if mode == Mode::Streams {
            command.args(["--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", "0"]);
        }
        match &endpoint.tls {
            None => command.args(["--port", &port]),
            Some(tls) => command
                .args(["--port", "0", "--tls-port", &port, "--tls-auth-clients", "no", "--tls-cert-file"])
                .arg(&tls.certificate)
                .arg("--tls-key-file")
                .arg(&tls.key),
        };
        let mut server = site.spawn("valkey", &mut command)?;
        endpoint.listening(&mut server).await?;
        Ok(Self { server, endpoint, mode, form })
    }
}

#[async_trait(?Send)]
impl System for Valkey {
    fn profile(&self) -> Profile {
        let encrypted = self.endpoint.tls.is_some();
        let name = match (self.mode, encrypted, self.form) {
            (Mode::Streams, ..) => "Valkey streams",
            (_, false, _) => "Valkey pub/sub",
            (_, true, Form::Json) => "Valkey pub/sub, TLS, JSON",
            (_, true, _) => "Valkey pub/sub, TLS",
        };
        Profile { name: name.into(), synced: self.mode == Mode::Streams, encrypted }
    }

    fn usage(&self) -> Option<Usage> {
        Some(self.server.usage())
    }

    async fn create(&self, _: &Plan) -> Result<()> {
        // Channels and streams come into being when they are first used.
        Ok(())
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(Publisher {
            pipe: self.endpoint.connect().await?,
            mode: self.mode,
            form: self.form,
            token: Vec::new(),
        }))
    }

    async fn reader(&self, subscribers: Vec<Subscriber>) -> Result<Vec<Reading>> {
        let (mut pipe, inbox) = (self.endpoint.connect().await?, Inbox::new(subscribers, self.form));
        if self.mode == Mode::Streams {
            return Ok(vec![Box::pin(read_streams(pipe, inbox))]);
        }
        for subscriber in &inbox.subscribers {
            pipe.output.extend_from_slice(format!("SUBSCRIBE {}\r\n", subscriber.thread()).as_bytes());
            let confirmation = |input: &mut &[u8]| header(input).and(bulk(input)).and(bulk(input)).and(header(input));
            pipe.parse(|input, _| no_error(input).map(|()| whole(input, confirmation))).await?;
        }
        Ok(vec![Box::pin(read_messages(pipe, inbox))])
    }
}

async fn read_messages(mut pipe: Pipe, mut inbox: Inbox) -> Result<()> {
    const START: &[u8] = b"*3\r\n$7\r\nmessage\r\n";
    pipe.parse(|input, _| {
        let now = Instant::now();
        while let Some((channel, token)) = whole(input, |input| {
            *input = input.strip_prefix(START)?;
            Some((bulk(input)?, bulk(input)?))
        }) {
            inbox.check(decimal(channel), token, now)?;
        }
        inbox.arrived(now)?;
        no_error(input).map(|()| None)
    })
    .await
}

async fn read_streams(mut pipe: Pipe, mut inbox: Inbox) -> Result<()> {
    loop {
        let (out, subscribers) = (&mut pipe.output, &inbox.subscribers);
        put_header(out, b'*', 6 + 2 * subscribers.len());
        ["XREAD", "COUNT", "1000", "BLOCK", "0", "STREAMS"].iter().for_each(|word| put_bulk(out, word.as_bytes()));
        subscribers.iter().for_each(|subscriber| put_number(out, subscriber.thread()));
        subscribers.iter().for_each(|subscriber| put_number(out, subscriber.checked()));

        let mut streams = pipe.parse(|input, _| no_error(input).map(|()| whole(input, header))).await?;
        let (mut thread, mut entries) = (0, 0);
        pipe.parse(|input, _| {
            let now = Instant::now();
            while entries + streams > 0 {
                if entries == 0 {
                    let stream =
                        |input: &mut &[u8]| Some((decimal(header(input).and_then(|_| bulk(input))?), header(input)?));
                    let Some(stream) = whole(input, stream) else { break };
                    ((thread, entries), streams) = (stream, streams - 1);
                } else {
                    let Some(token) = whole(input, entry) else { break };
                    inbox.check(thread, token, now)?;
                    entries -= 1;
                }
            }
            inbox.arrived(now)?;
            Ok((entries + streams == 0).then_some(()))
        })
        .await?;
    }
}

/// The value in `[id, [field, value]]`.
#[inline]
fn entry<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    header(input)?;
    bulk(input)?;
    header(input)?;
    bulk(input)?;
    bulk(input)
}

struct Publisher {
    pipe: Pipe,
    mode: Mode,
    form: Form,
    token: Vec<u8>,
}

impl Writer for Publisher {
    fn append(&mut self, thread: u32, tokens: Range<u32>) {
        let out = &mut self.pipe.output;
        for index in tokens {
            self.form.render(&mut self.token, thread, index);
            if self.mode == Mode::PubSub {
                out.extend_from_slice(b"*3\r\n$7\r\nPUBLISH\r\n");
                put_number(out, thread);
            } else {
                out.extend_from_slice(b"*5\r\n$4\r\nXADD\r\n");
                put_number(out, thread);
                // Ids that count the tokens are shorter than Valkey's own, and a reader's count is then its cursor.
                put_number(out, index + 1);
                put_bulk(out, b"e");
            }
            put_bulk(out, &self.token);
        }
    }

    fn poll_acknowledged(&mut self, cx: &mut Context<'_>) -> Poll<Result<u32>> {
        self.pipe.poll_parse(cx, |input, _| {
            let reply = |input: &mut &[u8]| match input.first()? {
                b':' => line(input).map(drop),
                b'$' => bulk(input).map(drop),
                _ => None,
            };
            let replies = std::iter::from_fn(|| whole(input, reply)).count() as u32;
            no_error(input).map(|()| (replies > 0).then_some(replies))
        })
    }
}

fn no_error(input: &[u8]) -> Result<()> {
    ensure!(!input.starts_with(b"-"), "Valkey said {}", input[..input.len().min(200)].escape_ascii());
    Ok(())
}

/// The number on a line that starts an array or a string, or is an integer.
#[inline]
fn header(input: &mut &[u8]) -> Option<usize> {
    line(input)?.get(1..).map(decimal)
}

#[inline]
fn bulk<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = header(input)?;
    counted(input, length)
}

fn put_header(out: &mut Vec<u8>, kind: u8, length: usize) {
    out.push(kind);
    put_decimal(out, length);
    out.extend_from_slice(b"\r\n");
}

fn put_bulk(out: &mut Vec<u8>, bytes: &[u8]) {
    put_header(out, b'$', bytes.len());
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}

fn put_number(out: &mut Vec<u8>, number: u32) {
    put_bulk(out, itoa::Buffer::new().format(number).as_bytes());
}
