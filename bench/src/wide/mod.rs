//! The wide matrix: every way in and out of a node, at a size and at a tenth of it, to find what grows too fast.

mod crowds;
mod hardships;
mod interfaces;
mod library;
mod relay;
mod report;
mod stage;
mod stored;
mod texts;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use crate::output::Output;
use crate::{Arena, guarded};
use stage::Stage;
use texts::Texts;

const CASE_WITHIN: Duration = Duration::from_secs(400);

#[derive(clap::Args)]
pub struct Args {
    /// [default: all]
    cases: Vec<Case>,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Case {
    /// The Rust library, on its log in memory
    Library,
    /// A thread of a million tokens, through every interface and view
    LongThread,
    /// 2,000 entries of 64 KiB, likewise
    LargeEntries,
    /// Ten entries of 10 MB, likewise
    HugeEntries,
    /// A million threads: create, list and restart
    ManyThreads,
    /// 10,000 subscribers that reconnect at once
    Reconnect,
    /// Subscribers on a node that is not the thread's owner
    NotOwner,
    /// A command that prints 100 MB
    Output,
    /// 20 ms of round trip, with 1% of packets lost each way
    Lossy,
    /// Appends on the disk as it is
    Disk,
    /// The same, with 2 ms added to each sync
    SlowDisk,
}

impl Case {
    /// The larger of its two sizes, and what that counts.
    fn size(self) -> (u32, &'static str) {
        match self {
            Self::Library | Self::LongThread | Self::Disk | Self::SlowDisk => (1_000_000, "tokens"),
            Self::LargeEntries => (2000, "entries of 64 KiB"),
            Self::HugeEntries => (10_000_000, "bytes in each of 10 entries"),
            Self::ManyThreads => (1_000_000, "threads"),
            Self::Reconnect => (10_000, "subscribers"),
            Self::NotOwner => (200_000, "tokens"),
            Self::Output => (100_000_000, "bytes"),
            Self::Lossy => (50_000, "tokens"),
        }
    }

    async fn run(self, stage: &Stage<'_>, size: u32) -> Result<()> {
        match self {
            Self::Library => library::run(stage, size).await,
            Self::LongThread => stored::thread(stage, Texts::tokens(), size).await,
            Self::LargeEntries => stored::thread(stage, Texts::of(64 << 10), size).await,
            Self::HugeEntries => stored::thread(stage, Texts::of(size as usize), 10).await,
            Self::ManyThreads => stored::threads(stage, size).await,
            Self::Reconnect => crowds::reconnect(stage, size).await,
            Self::NotOwner => crowds::not_owner(stage, size).await,
            Self::Output => hardships::output(stage, size).await,
            Self::Lossy => hardships::lossy(stage, size).await,
            Self::Disk => hardships::disk(stage, size, Duration::ZERO).await,
            Self::SlowDisk => hardships::disk(stage, size, Duration::from_millis(2)).await,
        }
    }
}

pub fn run(args: &Args, scale: f64, arena: &Arena, output: &Output) -> Result<()> {
    // The HTTP client wants one, even where it has no use for TLS.
    let _ = Arc::unwrap_or_clone(fascicle_quic::pinned::provider()).install_default();
    let mut tables = Vec::new();
    for &case in if args.cases.is_empty() { Case::value_variants() } else { &args.cases } {
        let (size, unit) = case.size();
        let small = ((f64::from(size) * scale / 10.0) as u32).max(1);
        let at = |size| {
            arena.progress.set_prefix(format!("{}: {size} {unit}", crate::name(case)));
            arena.host.generate(async || {
                let stage = Stage::new(arena);
                let ended = guarded(CASE_WITHIN, case.run(&stage, size)).await;
                Ok(stage.finish(ended))
            })
        };
        let table = report::Table::new(case, [small, small * 10], at(small)?, at(small * 10)?);
        output.show(&arena.progress, &table.text())?;
        tables.push(table);
        output.write("wide.json", &serde_json::to_string_pretty(&tables)?)?;
        output.write("wide.md", &report::markdown(&tables))?;
    }
    output.show(&arena.progress, &report::steepest(&tables))?;
    output.finish(&arena.progress, "wide.md", &tables)?;
    ensure!(tables.iter().all(report::Table::is_whole), "a step failed");
    Ok(())
}
