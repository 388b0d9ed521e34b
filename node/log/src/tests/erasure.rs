//! What is deleted leaves the disk, and nothing else does.

use super::*;
use crate::erase::sweep;
use crate::machine::Machine;
use crate::raft::META;
use crate::scan::scan;
use crate::storage::Storage;
use crate::throttle::Throttle;

/// Text that no compression hides: it has nothing to repeat.
fn secret(seed: u64, bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..bytes).map(|_| random.alphanumeric()).collect()
}

impl Disk {
    fn of_one_shard() -> Self {
        let mut disk = Self::with_small_checkpoints();
        disk.options.shards = 1;
        disk
    }

    fn holds(&self, text: &str) -> bool {
        let files = [self.files("log/raft"), self.files("log/state/keyspaces")].concat();
        let holds = |file| String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).contains(text);
        files.into_iter().any(holds)
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap()
}

#[tokio::test]
async fn a_sweep_erases_a_deleted_thread_wherever_it_was_kept() {
    let disk = Disk::of_one_shard();
    let log = disk.open().await;
    let (kept, [in_a_blob, in_a_table, in_the_log]) =
        (secret(0, 900), [(1, 900), (2, 40), (3, 40)].map(|(seed, bytes)| secret(seed, bytes)));
    for write in [create("kept"), create("gone"), append("kept", &[delta(&kept)]), append("gone", &[delta(&in_a_blob)])]
    {
        log.write(write).await.unwrap();
    }
    log.write(noting("gone", Table::State, "note", Some(&in_a_table))).await.unwrap();
    checkpoint(&log, "gone").await;
    log.write(append("gone", &[delta(&in_the_log)])).await.unwrap();
    log.write(delete("gone")).await.unwrap();
    // The need for an erasure outlives a crash.
    let log = disk.crash(log).await;
    let secrets = [in_a_blob, in_a_table, in_the_log];
    assert!(secrets.iter().all(|secret| disk.holds(secret)));

    sweep(&log.local, Duration::ZERO).await.unwrap();
    eventually(|| !secrets.iter().any(|secret| disk.holds(secret))).await;
    let files = || log.local.group(0).unwrap().machine.space().unwrap().files();
    let before = files();
    sweep(&log.local, Duration::ZERO).await.unwrap();
    assert!(files() == before, "a shard with no new deletion was copied again");
    let log = disk.crash(log).await;
    assert_eq!((stored(&log, "kept").await, code(log.thread("gone").await)), (vec![delta(&kept)], Some(Code::Gone)));
}

#[tokio::test]
async fn what_is_written_or_deleted_during_a_copy_counts() {
    let disk = Disk::of_one_shard();
    let log = disk.open().await;
    let late = secret(1, 900);
    for write in [create("early"), create("late"), create("kept"), append("late", &[delta(&late)]), delete("early")] {
        log.write(write).await.unwrap();
    }
    checkpoint(&log, "kept").await;
    let machine = log.local.group(0).unwrap().machine.clone();
    let draft = machine.begin_rewrite().unwrap().unwrap();
    draft.fill(&mut Throttle::new(&machine.storage.health), 0).unwrap();
    log.write(append("kept", &[delta("stored meanwhile")])).await.unwrap();
    log.write(delete("late")).await.unwrap();
    checkpoint(&log, "kept").await;
    log.write(append("kept", &[delta("still in memory")])).await.unwrap();
    blocking(move || machine.finish_rewrite(draft)).await.unwrap();

    let expected = [delta("stored meanwhile"), delta("still in memory")];
    assert_eq!(stored(&log, "kept").await, expected);
    let log = disk.crash(log).await;
    assert_eq!((stored(&log, "kept").await, code(log.thread("late").await)), (expected.into(), Some(Code::Gone)));
    sweep(&log.local, Duration::ZERO).await.unwrap();
    eventually(|| !disk.holds(&late)).await;
}

#[tokio::test]
async fn a_copy_gives_up_before_it_fills_the_disk_and_leaves_nothing() {
    let disk = Disk::of_one_shard();
    let log = disk.open().await;
    for write in [create("gone"), delete("gone"), create("kept"), append("kept", &[delta(&"x".repeat(2 << 20))])] {
        log.write(write).await.unwrap();
    }
    let log = disk.restart(log).await;
    let history =
        || Vec::from_iter(disk.files("log/state").into_iter().filter(|file| file.parent().unwrap().ends_with("blobs")));
    let (machine, before) = (log.local.group(0).unwrap().machine.clone(), history());
    let draft = machine.begin_rewrite().unwrap().unwrap();
    let error = draft.fill(&mut Throttle::new(&machine.storage.health), u64::MAX).unwrap_err();
    assert!(error.to_string().contains("no room") && history() != before);
    drop(draft);
    assert_eq!((history(), stored(&log, "kept").await.len()), (before, 1));
}

#[tokio::test]
async fn checkpoints_merges_and_copies_never_pass_for_damage() {
    let mut disk = Disk::of_one_shard();
    (disk.options.scan_every, disk.options.erase_every) = (Duration::from_millis(1), Duration::from_millis(200));
    let log = disk.open().await;
    let machine = log.local.group(0).unwrap().machine.clone();
    for round in 0..60 {
        let thread = format!("t{round}");
        log.write(create(&thread)).await.unwrap();
        log.write(append(&thread, &[delta(&secret(round, 1000).repeat(50))])).await.unwrap();
        if round % 10 == 9 {
            log.write(delete(&thread)).await.unwrap();
        }
        let machine = machine.clone();
        blocking(move || scan(&machine)).await;
    }
    eventually(|| !disk.holds(&secret(59, 1000)) && scan(&machine) > 1).await;
    assert_eq!(machine.storage.health.damage(), None);
    assert_eq!(stored(&log, "t0").await, [delta(&secret(0, 1000).repeat(50))]);
}

#[tokio::test]
async fn sweep_after_sweep_leaves_no_more_files() {
    let disk = Disk::of_one_shard();
    let (mut log, mut counts) = (disk.open().await, Vec::new());
    log.write(create("kept")).await.unwrap();
    for round in 0..12 {
        let thread = format!("t{round}");
        for write in [create(&thread), delete(&thread), append("kept", &[delta(&secret(round, 900))])] {
            log.write(write).await.unwrap();
        }
        sweep(&log.local, Duration::ZERO).await.unwrap();
        counts.push(disk.files("log/state/keyspaces/0").len());
        if round == 8 {
            log = disk.crash(log).await;
        }
    }
    assert!(counts[4..].iter().all(|count| *count <= counts[3]), "{counts:?}");
    assert_eq!(stored(&log, "kept").await, Vec::from_iter((0..12).map(|round| delta(&secret(round, 900)))));
}

#[test]
fn a_copy_that_outlives_its_replica_leaves_the_next_one_alone() {
    let disk = Disk::of_one_shard();
    let storage = Storage::open(&disk.options).unwrap();
    let stored_machine = || Machine::open(META, storage.clone()).and_then(|it| it.checkpoint().map(|()| it)).unwrap();
    let first = stored_machine();
    let draft = first.begin_rewrite().unwrap().unwrap();
    first.remove().unwrap();
    let second = stored_machine();
    first.finish_rewrite(draft).unwrap();
    assert!(second.snapshot().unwrap().is_some());
    assert_eq!(storage.store.spaces(META).unwrap().len(), 1);
}
