//! What only the `Log` handle shows. Clusters of real processes are in the workspace's `tests/`.

use std::time::Duration;

use bytes::Bytes;
use fascicle_wire::journal::{Action, Fence, Write};
use fascicle_wire::{Batch, Code, NewEntry};
use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::{Log, Options};

async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !holds().await {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(90), waiting).await.unwrap_or_else(|_| panic!("waited for {what}"));
}

async fn three() -> (Vec<Log>, TempDir) {
    let (mut logs, root) = (Vec::<Log>::new(), tempfile::tempdir().unwrap());
    for name in ["a", "b", "c"] {
        let mut options = Options { shards: 3, ..Options::new(root.path().join(name)) };
        if let Some(host) = logs.last() {
            options.join = Some(host.invite(&Default::default(), None).await.unwrap().invitation);
        }
        logs.push(Log::open(options).await.unwrap());
    }
    until("the cluster to settle", async || {
        Some(logs[0].status().await).is_some_and(|now| now.protected && now.settled)
    })
    .await;
    (logs, root)
}

fn append(thread: &str) -> Write {
    let entry: NewEntry =
        serde_json::from_str(r#"{"type": "custom", "payload": {"name": "test", "data": 1}}"#).unwrap();
    Write { thread: thread.into(), batch: Batch::encode([&entry], 1).unwrap(), ..Write::default() }
}

async fn create(log: &Log) -> String {
    let thread = log.mint_id(Some(0));
    log.write(Write { action: Action::Create(Box::default()), ..append(&thread) }).await.unwrap();
    thread
}

#[tokio::test]
async fn writes_keep_their_order_and_none_fails_while_the_owner_changes() {
    let (logs, _root) = three().await;
    let thread = create(&logs[0]).await;
    // Drained nodes leave it the only one to lead, so it goes from forwarding to owning.
    let first_owner = logs[0].await_owner(0).await.unwrap();
    let heir = first_owner % 3 + 1;
    let writer = &logs[heir as usize - 1];
    for node in (1..=3).filter(|node| *node != heir) {
        writer.drain(node, true).await.unwrap();
    }
    let (mut answers, mut rounds_as_owner) = (Vec::new(), 0);
    until("the writer to own the shard", async || {
        for _ in 0..20 {
            let (done, answer) = oneshot::channel();
            writer.submit(append(&thread), |written| drop(done.send(written)));
            answers.push(answer);
        }
        rounds_as_owner += usize::from(writer.owner(0) == Some(heir));
        rounds_as_owner > 3
    })
    .await;
    let seqs: Vec<_> = join_all(answers).await.into_iter().map(|answer| answer.unwrap().unwrap().seq).collect();
    assert!(seqs.iter().copied().eq(2..seqs.len() as u64 + 2), "{seqs:?}");
}

#[tokio::test]
async fn only_the_owner_has_a_lease_and_takes_fenced_writes() {
    let (mut logs, _root) = three().await;
    let thread = create(&logs[0]).await;
    let owner = logs.remove(logs[0].await_owner(0).await.unwrap() as usize - 1);
    let fence = owner.ownership(0).borrow().map(|epoch| Fence { epoch, head: 1 });
    until("a lease", async || owner.lease_remaining(0).is_some_and(|left| left < Duration::from_secs(1))).await;
    assert_eq!(logs[0].lease_remaining(0), None);
    assert_eq!(logs[0].write(Write { fence, ..append(&thread) }).await.unwrap_err().code, Code::NotOwner);

    owner.serve(7, async |body| Ok([b"re: ", &body[..]].concat().into()));
    let call = |service| logs[0].call(owner.identity().node_id(), service, Bytes::from("hello"));
    assert_eq!((call(7).await.unwrap(), call(8).await.unwrap_err().code), ("re: hello".into(), Code::NotOwner));

    drop(logs);
    until("the lease to lapse", async || owner.lease_remaining(0).is_none()).await;
    until("ownership to end", async || owner.ownership(0).borrow().is_none()).await;
}
