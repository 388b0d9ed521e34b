//! A noisy command, a poor network and a slow disk.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fascicle_client::wire::api::CreateThread;
use fascicle_client::wire::{Payload, View};
use fascicle_client::{Access, Client, SubscribeOptions};
use fascicle_loadtest::host::Site;
use fascicle_loadtest::scenario::agents::{Provider, shell_prompt};
use fascicle_loadtest::token;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::crowds::deliver;
use super::interfaces::Thread;
use super::relay::Relay;
use super::stage::Stage;
use super::stored;
use super::texts::Texts;

/// From here on, `seq` prints lines of [`LINE_BYTES`].
const FIRST_NUMBER: u32 = 100_000_000;
const LINE_BYTES: u32 = 10;
/// The default of `capsule.output_bytes`.
const KEPT_BYTES: u32 = 1 << 20;

pub async fn output(stage: &Stage<'_>, bytes: u32) -> Result<()> {
    let (node, provider) = (stage.start(1).await?, Provider::start(0).await?);
    let (client, lines) = (node.connect().await?, bytes / LINE_BYTES);
    let keeping = format!("[capsule]\noutput_bytes = {}\n", 2 * bytes);
    for (step, agent, more, kept) in
        [("with the first 1 MiB kept", "cutting", "", KEPT_BYTES), ("with all of it kept", "keeping", &keeping, bytes)]
    {
        node.nodes()?.deploy(agent, provider.base_url(), &format!("[policy]\nproc = true\n{more}")).await?;
        stage.aside(step, print(&client, agent, lines, lines.min(kept / LINE_BYTES))).await;
    }
    Ok(())
}

/// The model runs a command, and a subscriber must see its first `kept` lines.
async fn print(client: &Client, agent: &str, lines: u32, kept: u32) -> Result<()> {
    let thread = client.create_thread(&CreateThread { agent: Some(agent.into()), ..CreateThread::default() }).await?;
    let mut entries = client.subscribe(&thread, SubscribeOptions::default()).await?;
    client.send(&thread, &shell_prompt(&format!("seq {FIRST_NUMBER} {}", FIRST_NUMBER + lines - 1)).into()).await?;
    let (mut unchecked, mut checked, mut digits) = (Vec::new(), 0, itoa::Buffer::new());
    loop {
        match entries.next().await.context("the thread ended")??.payload {
            Payload::CapsuleStdout(output) => unchecked.extend(output.data.bytes()),
            Payload::PathwayComplete(_) => break,
            ending if ending.kind().is_ending() => bail!("the run failed: {}", serde_json::to_string(&ending)?),
            _ => {}
        }
        let (whole, rest) = unchecked.as_chunks::<{ LINE_BYTES as usize }>();
        for line in whole.iter().take((kept - checked) as usize) {
            ensure!(
                line.trim_ascii_end() == digits.format(FIRST_NUMBER + checked).as_bytes(),
                "line {checked} is wrong"
            );
            checked += 1;
        }
        unchecked = rest.to_vec();
    }
    ensure!(checked == kept, "{checked} of {kept} lines came");
    Ok(())
}

pub async fn lossy(stage: &Stage<'_>, count: u32) -> Result<()> {
    let access = stage.start(1).await?.access();
    let relay = Relay::start(access.quic[0].parse()?, Duration::from_millis(10), 0.01)?;
    let near = Thread::create(access.clone(), Texts::tokens()).await?;
    let far = async || near.through(Access { quic: vec![relay.address.to_string()], ..access.clone() }).await;
    stage.step("connect and append", async { far().await?.append(0..count).await }).await?;
    stage.aside("connect and read", async { far().await?.quic(View::Entries, None).await?.all(count).await }).await;
    let subscribe = async |_| far().await?.quic(View::Entries, Some(count)).await;
    let mut readers = try_join_all((0..10).map(subscribe)).await?;
    stage.step("to 10 subscribers", deliver(&near, &mut readers, count, 2 * count)).await?;
    let writer = far().await?;
    stage.step("1 in 500 singly", writer.append_singly(2 * count..2 * count + count.div_ceil(500))).await
}

/// The load of `ingest`, for a fixed number of tokens.
pub async fn disk(stage: &Stage<'_>, count: u32, added: Duration) -> Result<()> {
    const CONNECTIONS: u32 = 50;
    const THREADS_EACH: u32 = 20;
    const IN_FLIGHT: usize = 64;
    let site = stage.arena.host.site()?;
    let node = match added {
        Duration::ZERO => stage.start(1).await?,
        _ => stage.start_from(with_slow_sync(stage, &site, added)?, 1).await?,
    };
    let (thread, singles) = (Thread::create(node.access().clone(), Texts::tokens()).await?, count.div_ceil(1000));
    let started = Instant::now();
    stage.step("1 in 1,000 singly", thread.append_singly(0..singles)).await?;
    ensure!(started.elapsed() >= added * singles, "the node's syncs were not slowed");
    stage.step("one thread, 500 to an append", thread.append(singles..singles + count)).await?;

    let connect = async |_| {
        let client = node.connect().await?;
        anyhow::Ok((stored::create(&client, THREADS_EACH).await?, client))
    };
    let append = async |(threads, client): &(Vec<String>, Client)| {
        let append = |number: u32| {
            let index = number / THREADS_EACH;
            let answer = client.append(&threads[(number % THREADS_EACH) as usize], &[token::entry(0, index)]);
            async move {
                ensure!(answer.await? == u64::from(index) + 2, "an append got the wrong seq");
                Ok(())
            }
        };
        stream::iter(0..count / CONNECTIONS).map(append).buffered(IN_FLIGHT).try_collect::<()>().await
    };
    let writers = try_join_all((0..CONNECTIONS).map(connect)).await?;
    stage.step("1,000 threads, 3,200 in flight", try_join_all(writers.iter().map(append))).await?;
    thread.quic(View::Entries, None).await?.all(singles + count).await
}

/// A program that is the node, but for its syncs.
fn with_slow_sync(stage: &Stage, site: &Site, added: Duration) -> Result<PathBuf> {
    let (source, program) = (site.path("slow_sync.c"), site.path("fascicle"));
    fs::write(&source, include_str!("slow_sync.c"))?;
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", &format!("-DSYNC_MICROS={}", added.as_micros()), "-o"]).arg(site.path("fascicle.so"));
    ensure!(cc.arg(source).status().context("cannot run cc")?.success(), "cannot compile slow_sync.c");
    std::os::unix::fs::symlink(stage.arena.fascicle.canonicalize()?, site.path("fascicle.real"))?;
    fs::write(&program, "#!/bin/sh\nLD_PRELOAD=\"$0.so\" exec \"$0.real\" \"$@\"\n")?;
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
    Ok(program)
}
