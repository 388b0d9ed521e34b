//! The history checker: writers and subscribers that go on through any fault, and a verdict on all that they saw.
//!
//! It checks that each acknowledged entry is in the final log once, at its `seq`; that a page read after an
//! acknowledgement holds the entry; that each subscriber saw the final log, in order; and that replicas are equal.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fascicle_client::Client;
use fascicle_wire::NewEntry;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::doors::PAUSE;
use super::{Doors, Followers, Http, Node, custom, seq, until};

const PAGE: usize = 50;

/// Each entry's `seq` and mark.
type Acknowledged = Arc<Mutex<Vec<(u64, String)>>>;

pub struct History {
    pub threads: Vec<String>,
    doors: Doors,
    acknowledged: Vec<Acknowledged>,
    followers: Vec<Followers>,
    stop: CancellationToken,
    writers: JoinSet<()>,
}

impl History {
    /// Creates threads, each with a writer and a subscriber over HTTP that pick any node for each request, and with one
    /// of each over QUIC.
    pub async fn start(nodes: &[Node], threads: usize) -> Self {
        Self::start_paced(nodes, threads, PAUSE).await
    }

    /// Each writer rests at least for `pause` between two writes.
    pub async fn start_paced(nodes: &[Node], threads: usize, pause: Duration) -> Self {
        let (doors, stop, writers) = (Doors::of(nodes), CancellationToken::new(), JoinSet::new());
        let mut history = Self { threads: vec![], doors, acknowledged: vec![], followers: vec![], stop, writers };
        for index in 0..threads {
            let node = &nodes[index % nodes.len()];
            let (thread, client) = (node.plain_thread().await, node.client().await);
            let writer = Writer { thread, acknowledged: Arc::default(), doors: history.doors.clone(), pause };
            history.followers.push(Followers::start(&history.doors, &client, &writer.thread));
            history.writers.spawn(writer.clone().over_http(history.stop.clone()));
            history.writers.spawn(writer.clone().over_quic(client, history.stop.clone()));
            history.threads.push(writer.thread);
            history.acknowledged.push(writer.acknowledged);
        }
        history
    }

    /// For when nodes have joined or moved.
    pub fn use_nodes(&self, nodes: &[Node]) {
        self.doors.use_nodes(nodes);
    }

    /// Waits until every thread has taken writes that began after this call.
    pub async fn advances(&mut self) {
        let before = self.counts();
        until("every thread to take writes", async || {
            self.writers.try_join_next().transpose().unwrap();
            self.followers.iter_mut().for_each(Followers::pass_on_panics);
            // More than its two writers can have had in flight.
            self.counts().iter().zip(&before).all(|(now, before)| *now > before + 5).then_some(())
        })
        .await;
    }

    /// Ends the run, and checks it against what each of these nodes serves. Gives how many writes were acknowledged.
    pub async fn check(mut self, nodes: &[Node]) -> usize {
        self.stop.cancel();
        while let Some(writer) = super::within("the writers to end", self.writers.join_next()).await {
            writer.unwrap();
        }
        for ((thread, acknowledged), followers) in self.threads.iter().zip(&self.acknowledged).zip(&mut self.followers)
        {
            // A replica serves a page by itself only if it has entries past it.
            nodes[0].patiently(&format!("/v1/threads/{thread}/entries"), json!(vec![custom(0); PAGE + 1])).await;
            let log = whole_log(&nodes[0], thread).await;
            for node in &nodes[1..] {
                assert!(whole_log(node, thread).await == log, "{} serves another log of {thread}", node.url);
            }
            if let Err(violation) = verdict(&acknowledged.lock().unwrap(), &log) {
                panic!("thread {thread}: {violation}");
            }
            followers.check(thread, &log).await;
        }
        self.counts().iter().sum()
    }

    fn counts(&self) -> Vec<usize> {
        self.acknowledged.iter().map(|acknowledged| acknowledged.lock().unwrap().len()).collect()
    }
}

fn verdict(acknowledged: &[(u64, String)], log: &[Value]) -> Result<(), String> {
    if !log.iter().map(seq).eq(1..=log.len() as u64) {
        return Err("seq has a gap".into());
    }
    let mut stored = HashSet::new();
    if let Some(twice) = log.iter().filter_map(mark).find(|mark| !stored.insert(*mark)) {
        return Err(format!("{twice} is stored twice"));
    }
    let is_lost = |(seq, written): &&(u64, String)| log.get(*seq as usize - 1).and_then(mark) != Some(written);
    match acknowledged.iter().find(is_lost) {
        Some((seq, written)) => Err(format!("{written} was acknowledged as {seq}, and is not there")),
        None => Ok(()),
    }
}

/// What tells a writer's entry from all others.
fn mark(entry: &Value) -> Option<&str> {
    entry["payload"]["data"].as_str()
}

async fn whole_log(node: &Http, thread: &str) -> Vec<Value> {
    let mut log = Vec::new();
    loop {
        let path = format!("/v1/threads/{thread}/entries?limit={PAGE}&after={}", log.len());
        let mut page = node.insist("GET", &path, None).await.ok();
        log.append(page["entries"].as_array_mut().unwrap());
        if page["hasMore"] == false {
            return log;
        }
    }
}

#[derive(Clone)]
struct Writer {
    thread: String,
    acknowledged: Acknowledged,
    doors: Doors,
    pause: Duration,
}

impl Writer {
    async fn over_http(self, stop: CancellationToken) {
        let path = format!("/v1/threads/{}/entries", self.thread);
        for written in (0..).map(|number| format!("http-{number}")).take_while(|_| !stop.is_cancelled()) {
            let started = Instant::now();
            let answer = self.doors.insist("POST", &path, Some(&json!([custom(&*written)]))).await;
            let seq = answer.ok()["seq"].as_u64().unwrap();
            if let Some(page) =
                self.doors.attempt(|node| node.request("GET", &format!("{path}?after={}", seq - 1))).await
            {
                assert_eq!(mark(&page.ok()["entries"][0]), Some(&*written), "a page lacks an acknowledged entry");
            }
            self.acknowledged.lock().unwrap().push((seq, written));
            self.rest(started).await;
        }
    }

    async fn over_quic(self, client: Client, stop: CancellationToken) {
        let mut last = 0;
        for round in (0..).take_while(|_| !stop.is_cancelled()) {
            let started = Instant::now();
            let in_flight = [0, 1, 2, 3].map(|number| {
                let written = format!("quic-{round}-{number}");
                let entry: NewEntry = serde_json::from_str(&custom(&*written).to_string()).unwrap();
                (client.append(&self.thread, &[entry]), written)
            });
            for (append, written) in in_flight {
                match append.await {
                    Ok(seq) => {
                        assert!(std::mem::replace(&mut last, seq) < seq, "{written} overtook an earlier append");
                        self.acknowledged.lock().unwrap().push((seq, written));
                    }
                    Err(fault) => assert!(fault.code.is_transient(), "{fault}"),
                }
            }
            self.rest(started).await;
        }
    }

    /// For longer when the nodes are slow, so that it leaves room on a machine that runs other tests.
    async fn rest(&self, started: Instant) {
        sleep((started.elapsed() * 2).min(PAUSE * 15).max(self.pause)).await;
    }
}

#[test]
fn the_checker_finds_each_kind_of_violation() {
    let log = |marks: &[&str]| -> Vec<_> {
        (1..).zip(marks).map(|(seq, mark)| json!({"time": {"seq": seq}, "payload": {"data": mark}})).collect()
    };
    let acknowledged = [(2, "b".into())];
    assert_eq!(verdict(&acknowledged, &log(&["a", "b"])), Ok(()));
    let violation = |log: &[Value]| verdict(&acknowledged, log).unwrap_err();
    assert!(violation(&log(&["a"])).contains("is not there"));
    assert!(violation(&log(&["a", "b", "b"])).contains("twice"));
    assert!(violation(&log(&["a", "b"])[1..]).contains("gap"));
}
