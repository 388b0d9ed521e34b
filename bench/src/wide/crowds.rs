//! Many subscribers of one thread.

use anyhow::Result;
use fascicle_client::wire::View;
use fascicle_loadtest::target::Fascicle;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::interfaces::{Reader, Thread};
use super::stage::Stage;
use super::texts::Texts;

const CONNECTING_AT_ONCE: usize = 200;
/// What a subscriber has to catch up on when it is back.
const MISSED: u32 = 50;
const REMOTE_SUBSCRIBERS: u32 = 100;

/// Each has a connection of its own.
async fn subscribe(thread: &Thread, node: &Fascicle, count: u32, first: u32) -> Result<Vec<Reader<'static>>> {
    let subscribe = async |_| {
        let mut thread = thread.clone();
        thread.client = node.connect().await?;
        thread.quic(View::Entries, Some(first)).await
    };
    stream::iter(0..count).map(subscribe).buffer_unordered(CONNECTING_AT_ONCE).try_collect().await
}

/// Appends from the first index to the second, until every reader has that.
pub async fn deliver(thread: &Thread, readers: &mut [Reader<'_>], first: u32, end: u32) -> Result<()> {
    let reading = try_join_all(readers.iter_mut().map(|reader| reader.until(end)));
    tokio::try_join!(thread.append(first..end), reading).map(drop)
}

pub async fn reconnect(stage: &Stage<'_>, count: u32) -> Result<()> {
    let node = stage.start(1).await?;
    let thread = Thread::create(node.access().clone(), Texts::tokens()).await?;
    thread.append(0..MISSED).await?;
    let resume = async {
        let mut readers = try_join_all((0..count).map(|_| thread.sse(View::Entries, Some(0)))).await?;
        deliver(&thread, &mut readers, MISSED, 2 * MISSED).await
    };
    stage.aside("SSE: all resume at once", resume).await;

    let thread = Thread::create(node.access().clone(), Texts::tokens()).await?;
    let mut readers = stage.step("QUIC: connect, 200 at a time", subscribe(&thread, node, count, 0)).await?;
    stage.step("QUIC: 50 tokens to all", deliver(&thread, &mut readers, 0, MISSED)).await?;
    let reconnect = async {
        stage.restart().await?;
        deliver(&thread, &mut readers, MISSED, 2 * MISSED).await
    };
    stage.step("QUIC: kill, until all are back", reconnect).await
}

pub async fn not_owner(stage: &Stage<'_>, count: u32) -> Result<()> {
    let cluster = stage.start(3).await?;
    let (nodes, thread) = (cluster.nodes()?, Thread::create(cluster.access().clone(), Texts::tokens()).await?);
    let owner = nodes.owner(&thread.client.get("/v1/cluster").await?, &thread.id)?;
    let at_owner = thread.through(nodes.access(owner)?).await?;
    let elsewhere = thread.through(nodes.access((owner + 1) % nodes.count())?).await?;
    let (places, mut end) = ([("the owner", &at_owner), ("another node", &elsewhere)], 0);
    for (place, thread) in places {
        let mut readers = subscribe(thread, &Fascicle::at(thread.access.clone()), REMOTE_SUBSCRIBERS, end).await?;
        let live = deliver(&at_owner, &mut readers, end, end + count / 2);
        stage.step(&format!("half, to 100 subscribers on {place}"), live).await?;
        end += count / 2;
    }
    for (place, thread) in places {
        stage
            .aside(&format!("QUIC, from {place}"), async { thread.quic(View::Entries, None).await?.all(end).await })
            .await;
        stage
            .aside(&format!("SSE, from {place}"), async { thread.sse(View::Entries, None).await?.all(end).await })
            .await;
        stage.aside(&format!("pages, from {place}"), thread.pages(View::Entries).all(end)).await;
    }
    for (place, thread) in places {
        let singles = end..end + count.div_ceil(200);
        end = singles.end;
        stage.step(&format!("1 in 200 singly, through {place}"), thread.append_singly(singles)).await?;
    }
    Ok(())
}
