use std::sync::mpsc;

use super::*;
use crate::MetaChange;
use crate::tail::Position;

#[tokio::test]
async fn writes_are_numbered_in_the_order_of_their_calls() {
    let disk = Disk::new();
    let log = disk.open().await;
    let threads = ["a", "b", "c", "d"];
    for thread in threads {
        assert_eq!(log.write(create(thread)).await.unwrap().seq, 1);
    }
    let (sender, answers) = mpsc::channel();
    for n in 0..4000 {
        let sender = sender.clone();
        log.submit(append(threads[n % 4], &[delta(&n.to_string())]), move |written| sender.send((n, written)).unwrap());
    }
    for (n, written) in answers.iter().take(4000) {
        assert_eq!(written.unwrap().seq, n as u64 / 4 + 2);
    }
    let expected: Vec<_> = (0..1000).map(|n| delta(&(4 * n + 1).to_string())).collect();
    assert_eq!(stored(&log, "b").await, expected);
}

#[tokio::test]
async fn an_id_is_used_once_and_a_name_finds_its_thread() {
    let disk = Disk::new();
    let log = disk.open().await;
    assert_eq!(code(log.write(append("a", &[delta("x")])).await), Some(Code::NotFound));
    log.write(create("a")).await.unwrap();
    assert_eq!(code(log.write(create("a")).await), Some(Code::Conflict));

    let named = |agent: &str, name_is_key| {
        let spec = ThreadSpec { agent: Some(agent.into()), name: Some("n".into()), name_is_key, ..Default::default() };
        create_with(&log.mint_id(Some(1)), spec)
    };
    let first = named("helper", true);
    assert_eq!(log.write(first.clone()).await.unwrap().existing, None);
    assert_eq!(log.write(named("helper", true)).await.unwrap().existing.as_ref(), Some(&first.thread));
    assert_eq!(log.write(named("helper", false)).await.unwrap().existing, None);
    assert_eq!(log.write(named("other", true)).await.unwrap().existing, None);
    log.write(delete(&first.thread)).await.unwrap();
    assert_eq!(log.write(named("helper", true)).await.unwrap().existing, None);
}

#[tokio::test]
async fn nothing_follows_a_close() {
    let disk = Disk::new();
    let log = disk.open().await;
    log.write(create("a")).await.unwrap();
    assert_eq!(log.write(close("a")).await.unwrap().seq, 2);
    assert_eq!(log.write(close("a")).await.unwrap().seq, 2);
    assert_eq!(code(log.write(append("a", &[delta("x")])).await), Some(Code::Conflict));
    assert_eq!(code(log.write(fenced(&log, 2, close("a"))).await), Some(Code::Conflict));
    assert!(log.thread("a").await.unwrap().closed);
    log.write(noting("a", Table::Busy, "", None)).await.unwrap();
    log.write(fenced(&log, 2, delete("a"))).await.unwrap();
}

#[tokio::test]
async fn deleting_removes_every_row_and_spares_a_similar_id() {
    let mut disk = Disk::new();
    disk.options.shards = 1;
    let log = disk.open().await;
    for thread in ["a", "ab"] {
        log.write(create(thread)).await.unwrap();
        log.write(append(thread, &[delta(&format!("secret of {thread}."))])).await.unwrap();
        log.write(noting(thread, Table::State, "k", Some("v"))).await.unwrap();
    }
    checkpoint(&log, "a").await;
    log.write(delete("a")).await.unwrap();

    let log = disk.restart(log).await;
    for write in [create("a"), append("a", &[delta("x")]), delete("a")] {
        assert_eq!(code(log.write(write).await), Some(Code::Gone));
    }
    assert_eq!(code(log.read(page("a", 0)).await), Some(Code::Gone));
    assert_eq!(log.scan_notes(0, Table::State, None, 9).await.unwrap(), [("ab".into(), "k".into(), "v".into())]);
    let rows = log.local.group(0).unwrap().machine.snapshot().unwrap().unwrap().snapshot.into_chunks();
    let rows = rows.iter().map(|chunk| String::from_utf8_lossy(&chunk.unwrap()).into_owned()).collect::<String>();
    assert!(rows.contains("secret of ab.") && !rows.contains("secret of a."));
}

#[tokio::test]
async fn only_the_present_owner_writes_to_an_actors_thread() {
    let disk = Disk::new();
    let log = disk.open().await;
    log.write(create_with("a", ThreadSpec { agent: Some("helper".into()), ..Default::default() })).await.unwrap();
    let write = || append("a", &[delta("x")]);
    assert_eq!(code(log.write(write()).await), Some(Code::Conflict));
    assert_eq!(code(log.write(fenced(&log, 0, write())).await), Some(Code::Conflict));
    let (first, second) = tokio::join!(log.write(fenced(&log, 1, write())), log.write(fenced(&log, 2, write())));
    assert_eq!((first.unwrap().seq, second.unwrap().seq), (2, 3));

    let late = fenced(&log, 3, write());
    let log = disk.crash(log).await;
    assert_eq!(code(log.write(late).await), Some(Code::NotOwner));
    assert_eq!(log.write(fenced(&log, 3, write())).await.unwrap().seq, 4);
}

#[tokio::test]
async fn a_large_batch_is_staged_and_appears_at_once() {
    let disk = Disk::with_small_checkpoints();
    let log = disk.open().await;
    log.write(create("a")).await.unwrap();
    let mut batch: Vec<_> = (0..2000).map(|n| delta(&format!("{n:01000}"))).collect();
    batch.push(delta(&"x".repeat(1 << 20)));
    let group = log.local.group(log.shard_of("a")).unwrap();
    let before = group.machine.last_applied_index();
    let watcher = async {
        loop {
            match log.thread("a").await.unwrap().seq {
                1 => tokio::task::yield_now().await,
                seq => return seq,
            }
        }
    };
    let (written, seen) = tokio::join!(log.write(append("a", &batch)), watcher);
    assert_eq!((written.unwrap().seq, seen), (2002, 2002));
    assert_eq!(group.machine.last_applied_index() - before, 12);
    drop(group);
    assert_eq!(stored(&disk.crash(log).await, "a").await, batch);
}

#[tokio::test]
async fn what_could_not_be_applied_is_refused_before_it_is_proposed() {
    let disk = Disk::new();
    let log = disk.open().await;
    log.write(create("a")).await.unwrap();
    let mut miscounted = append("a", &[delta("x")]);
    miscounted.batch = Batch::from_parts(miscounted.batch.bytes().clone(), 2);
    assert_eq!(code(log.write(miscounted).await), Some(Code::BadRequest));
    assert_eq!(code(log.write(create("")).await), Some(Code::BadRequest));
    let long = "x".repeat(70_000);
    assert_eq!(code(log.write(create(&long)).await), Some(Code::TooLarge));
    assert_eq!(code(log.write(noting("a", Table::State, &long, Some("v"))).await), Some(Code::TooLarge));
    assert_eq!(code(log.thread(&long).await), Some(Code::TooLarge));
    assert_eq!(log.thread("a").await.unwrap().seq, 1);
}

#[tokio::test]
async fn too_many_waiting_writes_are_refused_as_busy() {
    let disk = Disk::new();
    let log = disk.open().await;
    log.write(create("a")).await.unwrap();
    // An answer that blocks holds up its shard.
    let (entered, release) = (mpsc::channel(), mpsc::channel::<()>());
    log.submit(append("a", &[]), move |_| {
        entered.0.send(()).unwrap();
        release.1.recv().ok();
    });
    entered.1.recv().unwrap();
    let (large, (sender, refusals)) = (append("a", &[delta(&"x".repeat(1 << 20))]), mpsc::channel());
    for _ in 0..70 {
        let sender = sender.clone();
        log.submit(large.clone(), move |written| sender.send(code(written)).unwrap_or_default());
    }
    assert_eq!(refusals.try_iter().collect::<Vec<_>>(), [Some(Code::Busy); 6]);
    drop(release.0);
}

#[tokio::test]
async fn a_tail_shows_entries_then_the_close_or_the_deletion() {
    let disk = Disk::new();
    let log = disk.open().await;
    assert_eq!(code(log.watch("a").await), Some(Code::NotFound));
    log.write(create("a")).await.unwrap();
    // Twice, since a thread remembers its tail.
    for seq in [2, 3] {
        let watch = log.watch("a").await.unwrap();
        log.write(append("a", &[delta("x")])).await.unwrap();
        let (segments, position) = watch.next(seq - 1, usize::MAX).await;
        assert_eq!((segments[0].run.first, position), (seq, Position::Live));
    }
    let watch = log.watch("a").await.unwrap();
    log.write(close("a")).await.unwrap();
    assert_eq!(watch.next(3, usize::MAX).await.1, Position::Ended);
    log.write(delete("a")).await.unwrap();
    assert!(matches!(watch.next(4, 1).await.1, Position::Failed(Fault { code: Code::Gone, .. })));
}

#[tokio::test]
async fn metadata_changes_commit_together_or_not_at_all() {
    let disk = Disk::new();
    let log = disk.open().await;
    let set = |key: &str, value: Option<&'static str>, expect: Option<Option<&'static str>>| MetaChange {
        key: key.into(),
        value: value.map(Bytes::from),
        expect: expect.map(|expect| expect.map(Bytes::from)),
    };
    let changes = log.meta_changes();
    log.meta_write(vec![set("t/a", Some("1"), Some(None)), set("t/b", Some("2"), None)]).await.unwrap();
    assert!(changes.has_changed().unwrap());
    let stale = vec![set("t/c", Some("3"), None), set("t/a", None, Some(Some("0")))];
    assert_eq!(code(log.meta_write(stale).await), Some(Code::Conflict));

    let log = disk.restart(log).await;
    log.meta_write(vec![set("t/a", None, Some(Some("1"))), set("u", Some("4"), None)]).await.unwrap();
    let log = disk.crash(log).await;
    assert_eq!(log.meta_scan("t/"), [("t/b".into(), "2".into())]);
    assert_eq!(log.meta_get("u").unwrap(), "4");
}

#[test]
fn ids_name_their_shard_and_others_are_spread() {
    use crate::ids::{derive, mint, shard_of};
    assert!(
        (0..256).all(|shard| shard_of(&mint(shard, 1), 256) == shard && shard_of(&derive(shard, b"x"), 256) == shard)
    );
    assert!(mint(9, 1000) < mint(0, 1001));
    assert!(shard_of(&mint(200, 1), 12) < 12);
    let mut counts = [0; 12];
    (0..12_000).for_each(|n| counts[usize::from(shard_of(&format!("thread-{n}"), 12))] += 1);
    assert!(counts.iter().all(|count| (850..1150).contains(count)), "{counts:?}");
}
