//! Council has no peer to compare with. These measure how soon a ping wakes a member on another node, and whether the
//! size of a group slows its pages.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fascicle_client::wire::Kind;
use fascicle_client::wire::api::CreateThread;
use fascicle_client::{Client, SubscribeOptions};
use fascicle_loadtest::host::Host;
use fascicle_loadtest::target::{Launch, Nodes};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

const WOKEN_MEMBERS: usize = 60;
/// Longer than a thread keeps its actor.
const ASLEEP_AFTER: Duration = Duration::from_secs(32);
const PUBLICATIONS_IN_FLIGHT: usize = 200;
const PAGES: usize = 300;
const PAGE_ENTRIES: u64 = 50;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    name: String,
    samples: usize,
    p50_ms: f64,
    p99_ms: f64,
}

impl Row {
    fn of(name: impl Into<String>, mut times: Vec<Duration>) -> Self {
        times.sort_unstable();
        let ms = |percent: usize| times[(times.len() - 1) * percent / 100].as_secs_f64() * 1e3;
        Self { name: name.into(), samples: times.len(), p50_ms: ms(50), p99_ms: ms(99) }
    }
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, samples, p50_ms, p99_ms } = self;
        write!(f, "{name:<52} p50 {p50_ms:>7.2} ms   p99 {p99_ms:>7.2} ms   of {samples}")
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Measure {
    /// From a publication to the start of its recipient's invocation on another node
    Wake,
    /// Pages of a small group, and of one with 256 members and a million entries
    Pages,
}

pub async fn run(measure: Measure, host: &Host, binary: &Path, quick: bool) -> Result<Vec<Row>> {
    let launch = Launch { binary: binary.into(), arguments: Vec::new() };
    match measure {
        Measure::Wake => wake(&Nodes::form(host, launch, 3).await?, quick).await,
        Measure::Pages => pages(&Nodes::form(host, launch, 1).await?, if quick { 50_000 } else { 1_000_000 }).await,
    }
}

async fn join(client: &Client, group: &str) -> Result<String> {
    let member = CreateThread { agent: Some("demo".into()), group: Some(group.into()), ..CreateThread::default() };
    Ok(client.create_thread(&member).await?)
}

async fn wake(nodes: &Nodes, quick: bool) -> Result<Vec<Row>> {
    let mut clients = Vec::new();
    for index in 0..nodes.count() {
        clients.push(Client::connect(&nodes.access(index)?).await?);
    }
    let status = clients[0].get("/v1/cluster").await?;
    let owner = |minted: &str| nodes.owner(&status, minted);
    let minted = clients[0].create_thread(&CreateThread::default()).await?;
    // A group's log whose id ends as a minted one does is in the same shard.
    let (group, keeper) = (&minted["council:".len()..], owner(&minted)?);
    let mut members = Vec::new();
    while members.len() < WOKEN_MEMBERS {
        let id = join(&clients[keeper], group).await?;
        if owner(&id)? != keeper {
            members.push((clients[owner(&id)?].subscribe(&id, SubscribeOptions::default()).await?, id));
        }
    }
    let path = format!("/v1/councils/{group}/entries");
    let mut round = async || {
        let mut times = Vec::new();
        for (entries, id) in &mut members {
            let (ping, started) = (json!({"content": "status?", "kind": "coordination", "ping": [id]}), Instant::now());
            let woken = async {
                while entries.next().await.context("the member's log ended")??.kind() != Kind::PathwayStart {}
                anyhow::Ok(started.elapsed())
            };
            let (published, woken) = tokio::join!(clients[keeper].post::<Value>(&path, &ping), woken);
            times.push(published.map_err(Into::into).and(woken)?);
            clients[keeper].cancel(id).await?;
        }
        anyhow::Ok(times)
    };
    let mut times = Vec::new();
    for _ in 0..if quick { 1 } else { 5 } {
        times.extend(round().await?);
    }
    let mut rows = vec![Row::of("wake a member that was idle for under 30 s", times)];
    if !quick {
        tokio::time::sleep(ASLEEP_AFTER).await;
        rows.push(Row::of("wake a member that has to be loaded from its log", round().await?));
    }
    Ok(rows)
}

struct Group {
    name: &'static str,
    entries: u64,
    /// Has every fourth entry.
    thread_id: u64,
}

impl Group {
    async fn fill(client: &Client, name: &'static str, members: usize, entries: u64) -> Result<Self> {
        for _ in 0..members {
            client.hold(&join(client, name).await?).await?;
        }
        let path = format!("/v1/councils/{name}/entries");
        let publish = async |n: u64, thread_id: Option<u64>| {
            let content = format!("Entry {n:07}: the build is green, and the review can start.");
            let draft = json!({"content": content, "kind": "informational", "thread_id": thread_id});
            client.post::<Value>(&path, &draft).await
        };
        let (thread_id, started) =
            (publish(0, None).await?["entry_id"].as_u64().context("no entry_id")?, Instant::now());
        let published = stream::iter(1..entries).map(|n| publish(n, (n % 4 == 0).then_some(thread_id)));
        published.buffer_unordered(PUBLICATIONS_IN_FLIGHT).try_for_each(async |_| Ok(())).await?;
        eprintln!(
            "{name}: {members} members, {entries} entries at {:.0} a second",
            entries as f64 / started.elapsed().as_secs_f64()
        );
        Ok(Self { name, entries, thread_id })
    }
}

async fn pages(nodes: &Nodes, entries: u64) -> Result<Vec<Row>> {
    let client = Client::connect(&nodes.access(0)?).await?;
    let [small, large] =
        &[Group::fill(&client, "small", 4, 1000).await?, Group::fill(&client, "large", 256, entries).await?];
    // The second has as much to cache as the small group, so it shows the cost of size alone.
    let sides = [(small, small.entries), (large, small.entries), (large, large.entries)];
    let mut rows = Vec::new();
    for (what, route) in [("read", "entries?"), ("read one thread", "entries?thread_id=ID&"), ("threads", "threads?")] {
        let mut times = [const { Vec::new() }; 3];
        // In turns, so that both groups meet the same machine.
        for ((group, span), side) in (0..PAGES).flat_map(|_| sides.iter().zip(0..)) {
            let after = (group.entries - span) / 2 + fastrand::u64(..span - 8 * PAGE_ENTRIES);
            let route = route.replace("ID", &group.thread_id.to_string());
            let (path, started) = (format!("/v1/councils/{}/{route}after={after}", group.name), Instant::now());
            let page = client.call_raw("GET", &path, Vec::new(), None).await?;
            times[side].push(started.elapsed());
            let count = serde_json::from_slice::<Value>(&page)?["entries"].as_array().map_or(0, Vec::len);
            ensure!(count as u64 == PAGE_ENTRIES, "{path} gave {count} entries");
        }
        for ((group, span), times) in sides.iter().zip(times) {
            rows.push(Row::of(format!("{what}, among {span} of {} entries", group.entries), times));
        }
    }
    Ok(rows)
}
