//! A load as heavy as the node will take, and a record of every entry that it acknowledged or delivered.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use fascicle_client::{Client, SubscribeOptions};
use fascicle_wire::payload::Text;
use fascicle_wire::{Fault, NewEntry, Payload};
use serde_json::json;
use tokio::task::JoinSet;

use crate::rig::{Node, until, within};

const THREADS: usize = 4;
const IN_FLIGHT: usize = 8;

type Promises = Arc<Mutex<BTreeMap<u64, Payload>>>;

pub struct Ledger {
    threads: Vec<(String, Promises)>,
    load: JoinSet<()>,
}

impl Ledger {
    pub async fn open(node: &Node) -> Self {
        let mut threads = Vec::new();
        for _ in 0..THREADS {
            let thread = node.patiently("/v1/threads", json!({})).await["id"].as_str().unwrap().to_owned();
            threads.push((thread, Promises::default()));
        }
        Self { threads, load: JoinSet::new() }
    }

    pub async fn start_load(&mut self, node: &Node) {
        let client = node.client().await;
        for (thread, promises) in &self.threads {
            self.load.spawn(write(client.clone(), thread.clone(), promises.clone()));
            self.load.spawn(follow(client.clone(), thread.clone(), promises.clone()));
        }
    }

    pub async fn stop_load(&mut self) {
        self.load.abort_all();
        while let Some(ended) = self.load.join_next().await {
            assert!(!ended.is_err_and(|error| error.is_panic()));
        }
    }

    pub fn promised(&self) -> usize {
        self.threads.iter().map(|(_, promises)| promises.lock().unwrap().len()).sum()
    }

    /// Waits until `count` more entries are promised.
    pub async fn grows_by(&self, count: usize) {
        let wanted = self.promised() + count;
        until("more entries", async || (self.promised() >= wanted).then_some(())).await;
    }

    /// The text of an early entry, which no other entry has.
    pub fn early_text(&self) -> String {
        let texts = |(_, promises): &(_, Promises)| {
            promises.lock().unwrap().values().find_map(|entry| match entry {
                // A shorter one might be kept among the keys.
                Payload::MessageDelta(text) if text.content.len() > 1000 => Some(text.content.clone()),
                _ => None,
            })
        };
        self.threads.iter().find_map(texts).unwrap()
    }

    /// Says which promise the node has broken, if any.
    pub async fn audit(&self, node: &Node) -> Result<(), String> {
        let client = node.client().await;
        for (thread, promises) in &self.threads {
            let stored = until("a thread", async || match read(&client, thread).await {
                Err(fault) if fault.code.is_transient() => None,
                read => Some(read),
            });
            let stored = stored.await.map_err(|fault| fault.message)?;
            let promises = promises.lock().unwrap();
            if let Some((seq, _)) = promises.iter().find(|(seq, entry)| stored.get(**seq as usize - 1) != Some(entry)) {
                return Err(format!("entry {seq} of {thread} is lost or changed"));
            }
        }
        Ok(())
    }
}

async fn read(client: &Client, thread: &str) -> Result<Vec<Payload>, Fault> {
    let mut stored = Vec::new();
    let mut entries = client.subscribe(thread, SubscribeOptions { follow: false, ..Default::default() }).await?;
    while let Some(entry) = within("an entry", entries.next()).await {
        stored.push(entry?.payload);
    }
    Ok(stored)
}

fn promise(promises: &Promises, seq: u64, payload: Payload) {
    let earlier = promises.lock().unwrap().insert(seq, payload.clone());
    assert!(earlier.is_none_or(|earlier| earlier == payload), "two entries were given seq {seq}");
}

async fn write(client: Client, thread: String, promises: Promises) {
    let mut in_flight = VecDeque::new();
    loop {
        while in_flight.len() < IN_FLIGHT {
            let content = format!("{:032x}", fastrand::u128(..)).repeat(fastrand::usize(1..64));
            let entry = NewEntry::from(Payload::MessageDelta(Text { content }));
            in_flight.push_back((client.append(&thread, std::slice::from_ref(&entry)), entry.payload));
        }
        let (append, payload) = in_flight.pop_front().unwrap();
        match append.await {
            Ok(seq) => promise(&promises, seq, payload),
            Err(fault) => assert!(fault.code.is_transient(), "{fault}"),
        }
    }
}

async fn follow(client: Client, thread: String, promises: Promises) {
    let after = promises.lock().unwrap().last_key_value().map_or(0, |(seq, _)| *seq);
    let Ok(mut entries) = client.subscribe(&thread, SubscribeOptions { after, ..Default::default() }).await else {
        return;
    };
    while let Some(Ok(entry)) = entries.next().await {
        promise(&promises, entry.time.seq, entry.payload);
    }
}
