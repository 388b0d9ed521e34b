use super::*;
use crate::propose::encoding::Encoder;
use crate::propose::now_ms;
use crate::raft::Command;

const HOUR_MS: u64 = 60 * 60 * 1000;

/// Commits an empty proposal from a leader whose clock is `hours` ahead.
async fn pass_time(log: &Log, thread: &str, hours: u64) {
    let proposal = Encoder::with_capacity(0).finish(now_ms() + hours * HOUR_MS);
    log.local.group(log.shard_of(thread)).unwrap().raft.client_write(Command(proposal)).await.unwrap();
}

#[tokio::test]
async fn a_key_gives_its_first_answer_for_a_day_of_log_time() {
    let disk = Disk::new();
    let log = disk.open().await;
    log.write(create("a")).await.unwrap();
    let write = |hash| answering(key("the-key", hash), append("a", &[delta("x")]));
    assert_eq!(log.write(write(1)).await.unwrap().repeated, None);
    assert_eq!(code(log.write(write(2)).await), Some(Code::Conflict));

    let log = disk.restart(log).await;
    pass_time(&log, "a", 23).await;
    let again = log.write(write(1)).await.unwrap();
    assert_eq!((again.seq, again.repeated.clone()), (2, Some("answer".into())));
    assert_eq!(log.recall("a", &key("the-key", 1)).await.unwrap(), Some(again));
    pass_time(&log, "a", 25).await;
    assert_eq!(log.write(write(2)).await.unwrap().seq, 3);

    checkpoint(&log, "a").await;
    pass_time(&log, "a", 80).await;
    checkpoint(&log, "a").await;
    let space = log.local.group(log.shard_of("a")).unwrap().machine.space().unwrap();
    assert_eq!(space.keys_before(crate::store::keys::IDEMPOTENCY, u64::MAX).count(), 0);
}

#[tokio::test]
async fn a_key_belongs_to_its_thread_or_for_a_create_to_its_shard() {
    let disk = Disk::new();
    let log = disk.open().await;
    let [first, second, third] = [(); 3].map(|()| log.mint_id(Some(0)));
    log.write(answering(key("k", 1), create(&first))).await.unwrap();
    assert_eq!(log.write(answering(key("k", 1), create(&second))).await.unwrap().existing.as_ref(), Some(&first));
    assert_eq!(code(log.thread(&second).await), Some(Code::NotFound));
    log.write(create(&third)).await.unwrap();
    for thread in [&first, &third] {
        assert_eq!(log.write(answering(key("k", 2), append(thread, &[delta("x")]))).await.unwrap().repeated, None);
    }
}

#[tokio::test]
async fn a_producers_appends_are_stored_once_and_in_order() {
    let disk = Disk::new();
    let mut log = disk.open().await;
    log.write(create("a")).await.unwrap();
    let send =
        |id: u64, follows, floor| answering(produced(id, follows, floor), append("a", &[delta(&id.to_string())]));
    assert_eq!(code(log.write(send(5, 3, 1)).await), Some(Code::Unavailable));
    for round in 0..3 {
        assert_eq!(log.write(send(3, 0, 1)).await.unwrap().seq, 2);
        assert_eq!(log.write(send(5, 3, 1)).await.unwrap().seq, 3);
        log = if round == 0 { disk.crash(log).await } else { disk.restart(log).await };
    }
    assert_eq!(log.recall("a", &produced(5, 3, 1)).await.unwrap().unwrap().seq, 3);
    assert_eq!(code(log.recall("a", &produced(9, 8, 1)).await), Some(Code::Unavailable));
    assert_eq!(log.write(send(9, 5, 6)).await.unwrap().seq, 4);
    // A copy that an old connection held up.
    assert_eq!(code(log.write(send(3, 0, 1)).await), Some(Code::Conflict));
    assert_eq!(stored(&log, "a").await, ["3", "5", "9"].map(delta));
}

#[tokio::test]
async fn a_producer_that_never_confirms_is_held_to_its_window() {
    let disk = Disk::new();
    let log = disk.open().await;
    log.write(create("a")).await.unwrap();
    let send = |id, floor| log.write(answering(produced(id, 0, floor), append("a", &[delta("x")])));
    futures_util::future::try_join_all((1..=4096).map(|id| send(id, 1))).await.unwrap();
    assert_eq!(code(send(4097, 1).await), Some(Code::Busy));
    assert!(send(1, 1).await.unwrap().repeated.is_some());
    assert_eq!(send(4097, 2).await.unwrap().seq, 4098);
}

#[tokio::test]
async fn an_actors_write_answers_each_request_with_its_own_seq() {
    let disk = Disk::new();
    let log = disk.open().await;
    log.write(create("a")).await.unwrap();
    let requests = [(key("k", 1), 1), (produced(4, 3, 1), 3)];
    let receipts = requests.clone().map(|(request, entries)| Receipt { request, entries, answer: Bytes::new() }).into();
    log.write(fenced(&log, 1, Write { receipts, ..append("a", &["w", "x", "y", "z"].map(delta)) })).await.unwrap();
    for (request, entries) in requests {
        assert_eq!(log.recall("a", &request).await.unwrap().unwrap().seq, 1 + u64::from(entries));
    }
}
