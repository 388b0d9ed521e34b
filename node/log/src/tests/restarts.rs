use std::os::unix::fs::PermissionsExt;

use super::*;

#[tokio::test]
async fn entries_outlive_checkpoints_purges_and_crashes() {
    let disk = Disk::with_small_checkpoints();
    let mut log = disk.open().await;
    let threads = ["a", "b", "c"];
    for thread in threads {
        log.write(create(thread)).await.unwrap();
    }
    let mut expected = Vec::new();
    for round in 0..5 {
        for n in 0..40 {
            expected.push(delta(&format!("{round} {n:03000}")));
            let writes = threads.map(|thread| log.write(append(thread, &expected[expected.len() - 1..])));
            futures_util::future::try_join_all(writes).await.unwrap();
        }
        log = if round == 3 { disk.restart(log).await } else { disk.crash(log).await };
        for thread in threads {
            assert_eq!(stored(&log, thread).await, expected);
        }
    }
}

#[tokio::test]
async fn the_raft_log_stays_short_while_history_grows() {
    let disk = Disk::with_small_checkpoints();
    let log = disk.open().await;
    log.write(create("a")).await.unwrap();
    for _ in 0..100 {
        log.write(append("a", &[delta(&"x".repeat(30_000))])).await.unwrap();
    }
    let raft_bytes =
        || disk.files("log/raft").iter().flat_map(|file| file.metadata()).map(|file| file.len()).sum::<u64>();
    let start = Instant::now();
    // A purge that comes too late for one round is reclaimed in the next.
    while raft_bytes() > 600_000 {
        assert!(start.elapsed() < DEADLINE);
        log.write(append("a", &[delta(&"x".repeat(3000))])).await.unwrap();
        pause().await;
    }
    assert!(stored(&log, "a").await.len() >= 100);
}

#[tokio::test]
async fn a_snapshot_counts_only_once_it_is_whole_and_installed() {
    let (from, to) = (Disk::new(), Disk::new());
    let (source, log) = (from.open().await, to.open().await);
    let (shard, batch) = (source.shard_of("a"), vec![delta(&"x".repeat(100_000)); 9]);
    source.write(create("a")).await.unwrap();
    source.write(append("a", &batch)).await.unwrap();
    checkpoint(&source, "a").await;
    let snapshot = source.local.group(shard).unwrap().machine.snapshot().unwrap().unwrap();
    // The view must not show these.
    source.write(append("a", &[delta("later")])).await.unwrap();
    checkpoint(&source, "a").await;
    let chunks: Vec<_> = snapshot.snapshot.into_chunks().iter().map(Result::unwrap).collect();

    let group = log.local.group(shard).unwrap();
    let receive = async |chunks: &[Bytes]| {
        let receiver = group.receive_snapshot();
        for chunk in chunks {
            receiver.push(chunk.clone()).await.ok();
        }
        receiver.finish().await
    };
    let (mut flipped, mut skipped) = (chunks.clone(), chunks.clone());
    flipped[1] = flipped[1].iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == 999)).collect();
    skipped.remove(1);
    for broken in [&flipped[..], &skipped[..], &chunks[..chunks.len() - 1]] {
        assert!(receive(broken).await.is_err());
    }
    let data = receive(&chunks).await.unwrap();
    assert_eq!(code(log.thread("a").await), Some(Code::NotFound));
    let machine = group.machine.clone();
    tokio::task::spawn_blocking(move || machine.install(snapshot.meta, data)).await.unwrap().unwrap();
    assert_eq!(stored(&log, "a").await, batch);
    assert_eq!(log.local.storage.store.spaces(shard).unwrap().len(), 1);
    drop(group);
    assert_eq!(stored(&to.crash(log).await, "a").await, batch);
}

#[tokio::test]
async fn a_folder_is_private_and_holds_one_node() {
    let disk = Disk::new();
    std::fs::create_dir(&disk.options.dir).unwrap();
    std::fs::set_permissions(&disk.options.dir, PermissionsExt::from_mode(0o755)).unwrap();
    let _log = disk.open().await;
    assert_eq!(disk.options.dir.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert!(matches!(Log::open(disk.options.clone()).await, Err(OpenError::InUse(_))));
}

#[tokio::test]
async fn a_newer_format_is_refused_untouched() {
    let disk = Disk::new();
    std::fs::create_dir(&disk.options.dir).unwrap();
    std::fs::write(disk.options.dir.join("format"), "fascicle 2\n").unwrap();
    let before = disk.options.dir.metadata().unwrap().permissions();
    assert!(matches!(disk.try_open().await, Err(OpenError::NewerFormat { found: 2, .. })));
    assert_eq!((disk.files("").len(), disk.options.dir.metadata().unwrap().permissions()), (1, before));
}
