//! pi-agent-core on Node.js, behind the small server in `bench/pi/host.mjs`.

use std::cell::OnceCell;
use std::process::Command;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use fascicle_loadtest::host::{Host, Server, Site};
use fascicle_loadtest::scenario::agents::{Agents, Conversation, endless_prompt};
use fascicle_loadtest::{Profile, Reading, Subscriber, Usage};

use super::endpoint::{Endpoint, Security};
use super::inbox::{Form, Inbox};
use super::pipe::{Pipe, decimal, line};
use crate::programs;

pub fn check_installed() -> Result<()> {
    ensure!(
        programs::peers().join("pi/node_modules").is_dir(),
        "pi-agent-core is not installed; run bench/install-peers"
    );
    programs::peer("node").map(drop)
}

pub struct Pi {
    /// It starts once its provider is known.
    server: OnceCell<Server>,
    site: Rc<Site>,
    endpoint: Endpoint,
}

impl Pi {
    pub fn new(host: &Host) -> Result<Self> {
        let site = host.site()?;
        Ok(Self { server: OnceCell::new(), endpoint: Endpoint::new(&site, Security::Plain)?, site })
    }
}

#[async_trait(?Send)]
impl Agents for Pi {
    fn profile(&self) -> Profile {
        Profile { name: "pi-agent-core".into(), synced: false, encrypted: false }
    }

    fn usage(&self) -> Option<Usage> {
        self.server.get().map(Server::usage)
    }

    async fn configure(&self, base_url: &str) -> Result<()> {
        let script = self.site.path("host.mjs");
        std::fs::write(&script, include_str!("../../pi/host.mjs"))?;
        std::os::unix::fs::symlink(
            programs::peers().join("pi/node_modules").canonicalize()?,
            self.site.path("node_modules"),
        )?;
        let mut command = Command::new(programs::peer("node")?);
        command.arg(script).args([&self.endpoint.address.port().to_string(), base_url]);
        let mut server = self.site.spawn("pi", &mut command)?;
        self.endpoint.listening(&mut server).await?;
        self.server.set(server).ok().context("pi is already running")
    }

    async fn conversation(&self) -> Result<Box<dyn Conversation>> {
        Ok(Box::new(Talk(self.endpoint.connect().await?)))
    }

    async fn runs(&self, subscribers: Vec<Subscriber>) -> Result<Vec<Reading>> {
        let mut pipe = self.endpoint.connect().await?;
        for thread in subscribers.iter().map(Subscriber::thread) {
            pipe.output.extend_from_slice(format!("{thread} {}\r\n", endless_prompt(thread)).as_bytes());
        }
        Ok(vec![Box::pin(read(pipe, Inbox::new(subscribers, Form::Text)))])
    }
}

/// A conversation's number, and a piece of its answer or, at the end, `None`.
fn piece<'a>(input: &mut &'a [u8]) -> Option<(usize, Option<&'a [u8]>)> {
    let mut parts = line(input)?.splitn(2, |&byte| byte == b' ');
    Some((decimal(parts.next()?), parts.next()))
}

async fn read(mut pipe: Pipe, mut inbox: Inbox) -> Result<()> {
    pipe.parse(|input, _| {
        let now = Instant::now();
        while let Some((thread, text)) = piece(input) {
            let Some(text) = text else { bail!("run {thread} broke off") };
            inbox.check(thread, text, now)?;
        }
        inbox.arrived(now)?;
        Ok(None)
    })
    .await
}

struct Talk(Pipe);

#[async_trait(?Send)]
impl Conversation for Talk {
    async fn turn(&mut self, prompt: &str) -> Result<String> {
        self.0.output.extend_from_slice(format!("0 {prompt}\r\n").as_bytes());
        let mut answer = Vec::new();
        while let Some(text) = self.0.parse(|input, _| Ok(piece(input).map(|(_, text)| text.map(Vec::from)))).await? {
            answer.extend(text);
        }
        Ok(String::from_utf8(answer)?)
    }
}
