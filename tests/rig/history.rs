//! The history checker: writers and subscribers that go on through any fault, and a verdict on all that they saw.
//!
//! It checks that each acknowledged entry is in the final log once, at its `seq`; that a page read after an
//! acknowledgement holds the entry; that each subscriber saw the final log, in order; and that replicas are equal.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fascicle_client::{Client, SubscribeOptions};
use fascicle_wire::NewEntry;
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Answer, Http, Node, custom, seq, until};

/// A frozen node never answers, so a request moves on to the next one.
const TRY_FOR: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(40);
const PAGE: usize = 50;

pub struct History {
    pub threads: Vec<String>,
    doors: Doors,
    records: Vec<Arc<Mutex<Record>>>,
    stop: CancellationToken,
    writers: JoinSet<()>,
    subscribers: JoinSet<()>,
}

/// What was seen of one thread.
#[derive(Default)]
struct Record {
    acknowledged: Vec<(u64, String)>,
    /// Over SSE, and over QUIC.
    seen: [Vec<Value>; 2],
}

/// The nodes that requests go to.
#[derive(Clone)]
struct Doors(Arc<Mutex<Vec<Http>>>);

impl Doors {
    fn any(&self) -> Http {
        fastrand::choice(self.0.lock().unwrap().iter()).unwrap().clone()
    }
}

impl History {
    /// Creates threads, each with a writer and a subscriber over HTTP that pick any node for each request, and with one
    /// of each over QUIC.
    pub async fn start(nodes: &[Node], threads: usize) -> Self {
        let mut history = Self {
            threads: Vec::new(),
            doors: Doors(Arc::default()),
            records: Vec::new(),
            stop: CancellationToken::new(),
            writers: JoinSet::new(),
            subscribers: JoinSet::new(),
        };
        history.use_nodes(nodes);
        for index in 0..threads {
            let node = &nodes[index % nodes.len()];
            let thread = node.plain_thread().await;
            let (record, client) = (Arc::<Mutex<Record>>::default(), node.client().await);
            let actor = Actor { thread: thread.clone(), record: record.clone(), doors: history.doors.clone() };
            history.writers.spawn(actor.clone().write_over_http(history.stop.clone()));
            history.writers.spawn(actor.clone().write_over_quic(client.clone(), history.stop.clone()));
            history.subscribers.spawn(actor.clone().follow_over_http());
            history.subscribers.spawn(actor.follow_over_quic(client));
            history.threads.push(thread);
            history.records.push(record);
        }
        history
    }

    /// For when nodes have joined or moved.
    pub fn use_nodes(&self, nodes: &[Node]) {
        *self.doors.0.lock().unwrap() = nodes.iter().map(|node| Http::clone(node)).collect();
    }

    /// Waits until every thread has taken writes that began after this call.
    pub async fn advances(&mut self) {
        let counts = |records: &[Arc<Mutex<Record>>]| -> Vec<_> {
            records.iter().map(|record| record.lock().unwrap().acknowledged.len()).collect()
        };
        let before = counts(&self.records);
        until("every thread to take writes", async || {
            self.pass_on_panics();
            // More than its two writers can have had in flight.
            counts(&self.records).iter().zip(&before).all(|(now, before)| *now > before + 5).then_some(())
        })
        .await;
    }

    /// Ends the run, and checks it against what each of these nodes serves.
    pub async fn check(mut self, nodes: &[Node]) {
        self.stop.cancel();
        while let Some(writer) = super::within("the writers to end", self.writers.join_next()).await {
            writer.unwrap();
        }
        for (thread, record) in self.threads.clone().iter().zip(self.records.clone()) {
            // A replica serves a page by itself only if it has entries past it.
            nodes[0].patiently(&format!("/v1/threads/{thread}/entries"), json!(vec![custom(0); PAGE + 1])).await;
            let log = whole_log(&nodes[0], thread).await;
            until("the subscribers to catch up", async || {
                self.pass_on_panics();
                record.lock().unwrap().seen.iter().all(|seen| seen.len() >= log.len()).then_some(())
            })
            .await;
            for node in &nodes[1..] {
                assert!(whole_log(node, thread).await == log, "{} serves another log of {thread}", node.url);
            }
            if let Err(violation) = record.lock().unwrap().verdict(&log) {
                panic!("thread {thread}: {violation}");
            }
        }
    }

    fn pass_on_panics(&mut self) {
        for ended in [self.writers.try_join_next(), self.subscribers.try_join_next()].into_iter().flatten() {
            ended.unwrap();
        }
    }
}

impl Record {
    fn verdict(&self, log: &[Value]) -> Result<(), String> {
        if !log.iter().map(seq).eq(1..=log.len() as u64) {
            return Err("seq has a gap".into());
        }
        let mut stored = HashSet::new();
        if let Some(twice) = log.iter().filter_map(mark).find(|mark| !stored.insert(*mark)) {
            return Err(format!("{twice} is stored twice"));
        }
        let is_lost = |(seq, written): &&(u64, String)| log.get(*seq as usize - 1).and_then(mark) != Some(written);
        if let Some((seq, written)) = self.acknowledged.iter().find(is_lost) {
            return Err(format!("{written} was acknowledged as {seq}, and is not there"));
        }
        for seen in &self.seen {
            if let Some(index) = (0..seen.len()).find(|index| log.get(*index) != Some(&seen[*index])) {
                return Err(format!("a subscriber saw {} where the log has {:?}", seen[index], log.get(index)));
            }
        }
        Ok(())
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
struct Actor {
    thread: String,
    record: Arc<Mutex<Record>>,
    doors: Doors,
}

impl Actor {
    async fn write_over_http(self, stop: CancellationToken) {
        let path = format!("/v1/threads/{}/entries", self.thread);
        for written in (0..).map(|number| format!("http-{number}")).take_while(|_| !stop.is_cancelled()) {
            let started = Instant::now();
            let seq = loop {
                let request = self.doors.any().with_key(&written).request("POST", &path);
                if let Some(answer) = attempt(request.json(&json!([custom(&*written)]))).await {
                    break answer["seq"].as_u64().unwrap();
                }
                sleep(PAUSE).await;
            };
            if let Some(page) = attempt(self.doors.any().request("GET", &format!("{path}?after={}", seq - 1))).await {
                assert_eq!(mark(&page["entries"][0]), Some(&*written), "a page lacks an acknowledged entry");
            }
            self.record.lock().unwrap().acknowledged.push((seq, written));
            rest(started).await;
        }
    }

    async fn write_over_quic(self, client: Client, stop: CancellationToken) {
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
                        self.record.lock().unwrap().acknowledged.push((seq, written));
                    }
                    Err(fault) => assert!(fault.code.is_transient(), "{fault}"),
                }
            }
            rest(started).await;
        }
    }

    /// Also leaves a healthy stream now and then, to resume on another node.
    async fn follow_over_http(self) {
        loop {
            sleep(PAUSE).await;
            let after = self.record.lock().unwrap().seen[0].last().map_or(0, seq);
            let request = self.doors.any().request("GET", &format!("/v1/threads/{}/stream?after={after}", self.thread));
            let Ok(Ok(response)) = timeout(TRY_FOR, request.send()).await else { continue };
            assert!([200, 503].contains(&response.status().as_u16()), "{:?}", response.text().await);
            let mut events = sse_stream::SseStream::from_bytes_stream(response.bytes_stream()).take(200).boxed();
            while let Ok(Some(Ok(event))) = timeout(TRY_FOR, events.next()).await {
                if let (Some(_), Some(data)) = (event.id, event.data) {
                    self.record.lock().unwrap().seen[0].push(serde_json::from_str(&data).unwrap());
                }
            }
        }
    }

    async fn follow_over_quic(self, client: Client) {
        let mut subscription = loop {
            match client.subscribe(&self.thread, SubscribeOptions::default()).await {
                Ok(subscription) => break subscription,
                Err(fault) => assert!(fault.code.is_transient(), "{fault}"),
            }
        };
        loop {
            let entry = subscription.next().await.expect("the subscription ended").unwrap();
            let entry = serde_json::from_str(&serde_json::to_string(&entry).unwrap()).unwrap();
            self.record.lock().unwrap().seen[1].push(entry);
        }
    }
}

/// A writer rests for longer when the nodes are slow, so that it leaves room on a machine that runs other tests.
async fn rest(started: Instant) {
    sleep((started.elapsed() * 2).clamp(PAUSE, PAUSE * 15)).await;
}

/// `None` for no answer and for a passing refusal.
async fn attempt(request: reqwest::RequestBuilder) -> Option<Value> {
    let answer = timeout(TRY_FOR, Answer::try_of(request)).await.ok()?.ok()?;
    (answer.status != 503).then(|| answer.ok())
}

#[test]
fn the_checker_finds_each_kind_of_violation() {
    let log = |marks: &[&str]| -> Vec<_> {
        (1..).zip(marks).map(|(seq, mark)| json!({"time": {"seq": seq}, "payload": {"data": mark}})).collect()
    };
    let record = Record { acknowledged: vec![(2, "b".into())], seen: [log(&["a"]), Vec::new()] };
    assert_eq!(record.verdict(&log(&["a", "b"])), Ok(()));
    let violation = |log: &[Value]| record.verdict(log).unwrap_err();
    assert!(violation(&log(&["a"])).contains("is not there"));
    assert!(violation(&log(&["a", "b", "b"])).contains("twice"));
    assert!(violation(&log(&["x", "b"])).contains("a subscriber saw"));
    assert!(violation(&log(&["a", "b"])[1..]).contains("gap"));
}
