//! The systems that take part, and one run of one of them.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ValueEnum;
use fascicle_loadtest::host::Host;
use fascicle_loadtest::report::show_plan;
use fascicle_loadtest::target::{Fascicle, Launch, Nodes};
use fascicle_loadtest::{Outcome, Plan, Scenario, System, scenario};
use indicatif::ProgressBar;

use crate::peers::{DurableStreams, FascicleSse, Form, Nats, Pi, Security, Valkey, durable_streams, nats, pi, valkey};
use crate::programs;

/// What every run needs.
#[derive(Clone)]
pub struct Arena {
    pub host: Host,
    pub fascicle: PathBuf,
    pub progress: ProgressBar,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Entrant {
    #[value(hide = true)]
    Fascicle,
    /// Valkey pub/sub over TLS, carrying entries as JSON
    ValkeyTlsJson,
    /// Valkey pub/sub over TLS
    ValkeyTls,
    /// Valkey pub/sub
    Valkey,
    /// Valkey streams with `appendfsync always`
    ValkeyStreams,
    /// NATS core over TLS
    NatsTls,
    /// NATS core
    Nats,
    /// NATS JetStream on files, with its default, lazy sync
    Jetstream,
    /// Durable Streams, with all of a connection's tokens in flight in one request
    DurableStreams,
    /// Durable Streams, with a stored thread read over SSE
    DurableStreamsSse,
    /// pi-agent-core, which stores nothing
    Pi,
    /// Bun, started for one TypeScript command
    Bun,
    /// Node.js, started for the same command without its types
    Node,
    /// bubblewrap, started for one shell command
    Bubblewrap,
    /// Fascicle, read as JSON over SSE
    FascicleSse,
    /// Fascicle, with its appends batched as those of Durable Streams are
    FascicleBatched,
}

impl fmt::Display for Entrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&crate::name(*self))
    }
}

impl Entrant {
    pub fn check_installed(self) -> Result<()> {
        let program = match self {
            Self::Fascicle | Self::FascicleSse | Self::FascicleBatched => return Ok(()),
            Self::Pi => return pi::check_installed(),
            Self::Bun => "bun",
            Self::Node => "node",
            Self::Bubblewrap => "bwrap",
            Self::DurableStreams | Self::DurableStreamsSse => durable_streams::PROGRAM,
            Self::ValkeyTlsJson | Self::ValkeyTls | Self::Valkey | Self::ValkeyStreams => valkey::PROGRAM,
            Self::NatsTls | Self::Nats | Self::Jetstream => nats::PROGRAM,
        };
        programs::peer(program).map(drop)
    }

    pub fn is_ours(self) -> bool {
        matches!(self, Self::Fascicle | Self::FascicleSse | Self::FascicleBatched)
    }

    /// Starts the system afresh, runs the plan on it, and removes it.
    pub async fn run(self, plan: &Plan, arena: &Arena) -> Result<Outcome> {
        let Arena { host, progress, .. } = arena;
        // HTTP/1.1 has one request in flight on a connection, so only a batch puts as many tokens there.
        let batched = plan.scenario == Scenario::Ingest && matches!(self, Self::DurableStreams | Self::FascicleBatched);
        let batch = if batched { plan.in_flight } else { plan.batch };
        let most = if self == Self::DurableStreamsSse { durable_streams::MOST_REPLAYED_OVER_SSE } else { u32::MAX };
        let plan = &Plan { batch, entries: plan.entries.min(most), ..plan.clone() };
        show_plan(progress, &self.to_string(), plan);
        let nodes = if plan.scenario == Scenario::Replicated { 3 } else { 1 };
        let launch = Launch { binary: arena.fascicle.clone(), arguments: Vec::new() };
        let fascicle = async || Fascicle::on(Nodes::form(host, launch, nodes).await?);
        let system: Box<dyn System> = match self {
            Self::Fascicle | Self::FascicleBatched => return fascicle().await?.test(plan, 0, progress).await,
            Self::Pi => return scenario::agents::run(plan, &Pi::new(host)?, progress).await,
            Self::FascicleSse => Box::new(FascicleSse::new(fascicle().await?)?),
            Self::DurableStreams => Box::new(DurableStreams::start(host, plan, false).await?),
            Self::DurableStreamsSse => Box::new(DurableStreams::start(host, plan, true).await?),
            Self::ValkeyTlsJson => Box::new(Valkey::pub_sub(host, Security::Tls, Form::Json).await?),
            Self::ValkeyTls => Box::new(Valkey::pub_sub(host, Security::Tls, Form::Record).await?),
            Self::Valkey => Box::new(Valkey::pub_sub(host, Security::Plain, Form::Record).await?),
            Self::ValkeyStreams => Box::new(Valkey::streams(host).await?),
            Self::NatsTls => Box::new(Nats::core(host, Security::Tls).await?),
            Self::Nats => Box::new(Nats::core(host, Security::Plain).await?),
            Self::Jetstream => Box::new(Nats::jetstream(host, nodes).await?),
            Self::Bun | Self::Node | Self::Bubblewrap => bail!("{self} is no server"),
        };
        scenario::run(plan, &*system, progress, None).await
    }
}
