//! A thread's subscribers, one over SSE and one over QUIC, that go on through any fault and keep what they saw.

use std::sync::{Arc, Mutex};

use fascicle_client::{Client, SubscribeOptions};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::doors::{PAUSE, TRY_FOR};
use super::{Doors, seq, until};

type Seen = Arc<Mutex<Vec<Value>>>;

pub struct Followers {
    seen: [Seen; 2],
    tasks: JoinSet<()>,
}

impl Followers {
    pub fn start(doors: &Doors, client: &Client, thread: &str) -> Self {
        let (seen, mut tasks) = (<[Seen; 2]>::default(), JoinSet::new());
        tasks.spawn(over_http(doors.clone(), thread.to_owned(), seen[0].clone()));
        tasks.spawn(over_quic(client.clone(), thread.to_owned(), seen[1].clone()));
        Self { seen, tasks }
    }

    /// Waits until each has seen such an entry.
    pub async fn see(&mut self, what: &str, is_wanted: impl Fn(&Value) -> bool) {
        until(what, async || {
            self.pass_on_panics();
            self.seen.iter().all(|seen| seen.lock().unwrap().iter().rev().any(&is_wanted)).then_some(())
        })
        .await;
    }

    /// Checks that each saw this log and nothing else, once it has caught up.
    pub async fn check(&mut self, thread: &str, log: &[Value]) {
        let what = format!("the subscribers of {thread} to catch up");
        self.see(&what, |entry| seq(entry) >= log.len() as u64).await;
        for seen in &self.seen {
            if let Err(violation) = verdict(&seen.lock().unwrap(), log) {
                panic!("thread {thread}: {violation}");
            }
        }
    }

    pub fn pass_on_panics(&mut self) {
        while let Some(ended) = self.tasks.try_join_next() {
            ended.unwrap();
        }
    }
}

fn verdict(seen: &[Value], log: &[Value]) -> Result<(), String> {
    match (0..seen.len()).find(|index| log.get(*index) != Some(&seen[*index])) {
        Some(index) => Err(format!("a subscriber saw {} where the log has {:?}", seen[index], log.get(index))),
        None => Ok(()),
    }
}

/// Also leaves a healthy stream now and then, to resume on another node.
async fn over_http(doors: Doors, thread: String, seen: Seen) {
    loop {
        sleep(PAUSE).await;
        let after = seen.lock().unwrap().last().map_or(0, seq);
        let request = doors.any().request("GET", &format!("/v1/threads/{thread}/stream?after={after}"));
        let Ok(Ok(response)) = timeout(TRY_FOR, request.send()).await else { continue };
        match response.status().as_u16() {
            200 => {}
            204 => return,
            503 => continue,
            _ => panic!("{:?}", response.text().await),
        }
        let mut events = sse_stream::SseStream::from_bytes_stream(response.bytes_stream()).take(200).boxed();
        while let Ok(Some(Ok(event))) = timeout(TRY_FOR, events.next()).await {
            if let (Some(_), Some(data)) = (event.id, event.data) {
                seen.lock().unwrap().push(serde_json::from_str(&data).unwrap());
            }
        }
    }
}

async fn over_quic(client: Client, thread: String, seen: Seen) {
    let mut subscription = loop {
        match client.subscribe(&thread, SubscribeOptions::default()).await {
            Ok(subscription) => break subscription,
            Err(fault) => assert!(fault.code.is_transient(), "{fault}"),
        }
    };
    while let Some(entry) = subscription.next().await {
        let entry = serde_json::from_str(&serde_json::to_string(&entry.unwrap()).unwrap()).unwrap();
        seen.lock().unwrap().push(entry);
    }
}

#[test]
fn a_gap_a_repeat_and_a_phantom_are_found() {
    let check =
        |seen: &[u8]| verdict(&seen.iter().map(|it| Value::from(*it)).collect::<Vec<_>>(), &[1.into(), 2.into()]);
    assert_eq!(check(&[1, 2]), Ok(()));
    assert!([&[2][..], &[1, 1], &[1, 2, 3]].into_iter().all(|seen| check(seen).is_err()));
}
