//! Much that is stored: one thread through every interface and view, and many threads.

use anyhow::{Context, Result, ensure};
use fascicle_client::wire::View;
use fascicle_client::wire::api::{CreateThread, ThreadInfo};
use fascicle_client::{Client, SubscribeOptions};
use fascicle_loadtest::token;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::interfaces::{Thread, command, name};
use super::stage::Stage;
use super::texts::Texts;

const CALLS_AT_ONCE: usize = 512;

pub async fn thread(stage: &Stage<'_>, texts: Texts, count: u32) -> Result<()> {
    let access = stage.start(1).await?.access();
    let thread = Thread::create(access.clone(), texts.clone()).await?;
    let mut live = thread.through(access.clone()).await?.quic(View::Entries, Some(0)).await?;
    let append = async { tokio::try_join!(thread.append(0..count), live.until(count)) };
    stage.step("append over QUIC, to a subscriber", append).await?;
    drop(live);
    let posted = Thread::create(access.clone(), texts).await?;
    let mut live = posted.sse(View::Entries, Some(0)).await?;
    let post = async move { tokio::try_join!(posted.post(0..count), live.until(count)).map(drop) };
    stage.aside("append over HTTP, to an SSE subscriber", post).await;

    // From here on, what is read comes from the disk.
    stage.step("kill and restart", stage.restart()).await?;
    let thread = &thread.through(stage.nodes()?.access(0)?).await?;
    for view in [View::Entries, View::Events, View::Agent] {
        let name = name(view);
        stage.aside(&format!("QUIC, {name}"), async { thread.quic(view, None).await?.all(count).await }).await;
        stage.aside(&format!("SSE, {name}"), async { thread.sse(view, None).await?.all(count).await }).await;
        stage.aside(&format!("pages, {name}"), thread.pages(view).all(count)).await;
        let tail = async { thread.tail(stage, &["--json", "--view", &name])?.all(count).await };
        stage.aside(&format!("tail, {name}"), tail).await;
    }
    stage.aside("tail, as text", async { thread.tail(stage, &[])?.all(count).await }).await;
    stage.aside("Rust client, typed", decode(thread, count)).await;
    Ok(())
}

async fn decode(thread: &Thread, count: u32) -> Result<()> {
    let options = SubscribeOptions { after: 1, follow: false, ..SubscribeOptions::default() };
    let mut subscription = thread.client.subscribe(&thread.id, options).await?;
    for index in 0..count {
        let entry = subscription.next().await.with_context(|| format!("it ended after {index} entries"))??;
        ensure!(entry.payload == thread.texts.entry(index).payload, "entry {index} is wrong");
    }
    Ok(())
}

pub async fn create(client: &Client, count: u32) -> Result<Vec<String>> {
    let create = async |_| client.create_thread(&CreateThread::default()).await;
    Ok(stream::iter(0..count).map(create).buffer_unordered(CALLS_AT_ONCE).try_collect().await?)
}

pub async fn threads(stage: &Stage<'_>, count: u32) -> Result<()> {
    let node = stage.start(1).await?;
    let mut ids = stage.step("create", create(&node.connect().await?, count)).await?;
    ids.sort_unstable();
    let restart = async {
        stage.restart().await?;
        let client = node.connect().await?;
        client.thread(&ids[0]).await?;
        Ok(client)
    };
    let client = &stage.step("kill, restart and read one", restart).await?;

    let list = async {
        let (mut expected, mut after) = (ids.iter(), None);
        loop {
            let page = client.threads(after.as_deref(), 1000).await?;
            ensure!(page.threads.iter().all(|thread| Some(&thread.id) == expected.next()), "the list is wrong");
            if !page.has_more {
                ensure!(expected.len() == 0, "{} threads are missing", expected.len());
                return Ok(());
            }
            after = page.next_cursor;
        }
    };
    stage.aside("list", list).await;
    let printed = async |words: &[&str]| command(stage, words)?.map_ok(Vec::from).try_concat().await;
    let json = async {
        let lines = printed(&["threads", "--json"]).await?;
        let listed = serde_json::Deserializer::from_slice(&lines).into_iter::<ThreadInfo>();
        ensure!(listed.flatten().map(|thread| thread.id).eq(ids.iter().cloned()), "the list is wrong");
        Ok(())
    };
    stage.aside("fascicle threads --json", json).await;
    let table = async {
        let table = String::from_utf8(printed(&["threads"]).await?)?;
        let mut listed: Vec<_> = table.lines().skip(1).filter_map(|row| row.split_whitespace().next()).collect();
        listed.sort_unstable();
        ensure!(listed == ids, "the table is wrong");
        Ok(())
    };
    stage.aside("fascicle threads", table).await;

    let touch = async |id: &String| {
        let seq = client.append(id, &[token::entry(0, 0)]).await?;
        let page = client.page(id, seq - 1, 10).await?;
        ensure!(page.entries.iter().map(|entry| &entry.payload).eq([&token::entry(0, 0).payload]), "{id} is wrong");
        Ok(())
    };
    let touch = stream::iter(ids.iter().step_by(10)).map(Ok).try_for_each_concurrent(CALLS_AT_ONCE, touch);
    stage.aside("append to every tenth, and read it", touch).await;
    Ok(())
}
