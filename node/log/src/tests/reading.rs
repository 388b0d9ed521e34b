use super::*;

/// Runs of deltas between other entries, in invocations that overlap.
fn conversation(random: &mut fastrand::Rng, length: usize) -> Vec<NewEntry> {
    let entry = |n: usize| {
        let text = "x".repeat(random.usize(..200));
        let plain = if random.usize(..if n < 500 { 2 } else { 40 }) == 0 { mark(&text) } else { delta(&text) };
        let invocation_id = (n % 900 > 50).then(|| format!("i{}", n / 900 + random.usize(..2)));
        NewEntry { invocation_id, ..plain }
    };
    (0..length).map(entry).collect()
}

#[tokio::test]
async fn pages_hold_exactly_what_passes_their_filter_wherever_it_is_kept() {
    let disk = Disk::new();
    let log = disk.open().await;
    let mut random = fastrand::Rng::with_seed(1);
    let all = conversation(&mut random, 4000);
    log.write(create("a")).await.unwrap();
    for (n, part) in all.chunks(250).enumerate() {
        log.write(append("a", part)).await.unwrap();
        // The rest is in sealed chunks in memory, and in the open one.
        if n == 1 || n == 9 {
            checkpoint(&log, "a").await;
        }
    }
    for round in 0..48 {
        let invocation = [None, None, Some("i0"), Some("i2"), Some("i4"), Some("i")][round % 6].map(str::to_owned);
        let filter = Filter { without_deltas: round / 6 % 2 == 0, invocation, ..Filter::default() };
        let (max_entries, max_bytes) = (random.u32(20..3000), random.u32(2000..300_000));
        let start = if round < 12 { 1 } else { random.u64(1..4002) };
        let (mut read, mut found) =
            (Read { filter: filter.clone(), max_entries, max_bytes, ..page("a", start) }, vec![]);
        while read.after < 4001 {
            let slice = log.read(read.clone()).await.unwrap();
            let bytes: usize = slice.runs.iter().map(|run| run.batch.bytes().len()).sum();
            assert!(entries(&slice).len() <= max_entries as usize && bytes <= max_bytes as usize);
            assert!(slice.through > read.after && slice.head == 4001);
            found.extend(entries(&slice));
            read.after = slice.through;
        }
        let passes = |(seq, entry): &(u64, NewEntry)| {
            *seq > start
                && !(filter.without_deltas && entry.payload.kind().is_delta())
                && (filter.invocation.is_none() || filter.invocation == entry.invocation_id)
        };
        assert!(found.into_iter().eq((2..).zip(all.iter().cloned()).filter(passes)), "{filter:?} after {start}");
    }
}

#[tokio::test]
async fn a_page_holds_one_entry_however_large_and_ends_at_the_head() {
    let disk = Disk::new();
    let log = disk.open().await;
    log.write(create("a")).await.unwrap();
    log.write(append("a", &[delta(&"x".repeat(999)), delta("y")])).await.unwrap();
    let slice = log.read(Read { max_bytes: 10, ..page("a", 1) }).await.unwrap();
    assert_eq!((entries(&slice).len(), slice.through), (1, 2));
    let filter = Filter { without_deltas: true, ..Filter::default() };
    assert_eq!(log.read(Read { max_entries: 1, filter, ..page("a", 0) }).await.unwrap().through, 3);
    assert_eq!(log.read(page("a", 3)).await.unwrap(), Slice { runs: vec![], through: 3, head: 3, closed: false });
    for after in [4, u64::MAX] {
        let fault = log.read(page("a", after)).await.unwrap_err();
        assert!(fault.code == Code::BadRequest && fault.message.contains("0 to 3"), "{fault}");
    }
}

#[tokio::test]
async fn threads_are_listed_in_order_with_their_present_heads() {
    let disk = Disk::new();
    let log = disk.open().await;
    let ids: Vec<_> = (0..700).map(|n| format!("t{n:03}")).collect();
    for half in [0, 1] {
        let creates = ids.iter().skip(half).step_by(2).map(|id| log.write(create(id)));
        futures_util::future::try_join_all(creates).await.unwrap();
        if half == 0 {
            checkpoint(&log, "t000").await;
        }
    }
    log.write(append("t000", &[delta("x")])).await.unwrap();
    log.write(delete("t698")).await.unwrap();
    let (mut listed, mut after) = (vec![], None);
    loop {
        let list = log.threads(after.as_deref(), 300).await.unwrap();
        listed.extend(list.threads);
        after = list.next_cursor;
        if !list.has_more {
            break;
        }
    }
    assert!(listed.iter().map(|thread| &thread.id).eq(ids.iter().filter(|id| *id != "t698")));
    assert_eq!((listed[0].seq, listed[1].seq), (2, 1));
}

#[tokio::test]
async fn notes_are_listed_by_thread_or_by_table() {
    let mut disk = Disk::new();
    disk.options.shards = 1;
    let log = disk.open().await;
    for thread in ["a", "b"] {
        log.write(create(thread)).await.unwrap();
        for key in ["", "x", "y"] {
            log.write(noting(thread, Table::Outbox, key, Some("old"))).await.unwrap();
        }
    }
    log.write(noting("a", Table::Council, "x", Some("other"))).await.unwrap();
    checkpoint(&log, "a").await;
    log.write(noting("a", Table::Outbox, "x", None)).await.unwrap();
    log.write(noting("a", Table::Outbox, "y", Some("new"))).await.unwrap();

    assert_eq!(log.note(Table::Outbox, "a", "x").await.unwrap(), None);
    assert_eq!(log.note(Table::Outbox, "b", "x").await.unwrap().unwrap(), "old");
    let notes = log.notes(Table::Outbox, "a", None, 9).await.unwrap();
    assert_eq!(notes, [("".into(), "old".into()), ("y".into(), "new".into())]);
    assert_eq!(log.notes(Table::Outbox, "a", Some(""), 9).await.unwrap(), notes[1..]);
    let across = log.scan_notes(0, Table::Outbox, Some(("a", "y")), 2).await.unwrap();
    assert_eq!(across, [("b".into(), "".into(), "old".into()), ("b".into(), "x".into(), "old".into())]);
}
