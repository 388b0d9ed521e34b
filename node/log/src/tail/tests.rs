use std::task::Wake;

use fascicle_wire::{Code, NewEntry, Payload};

use super::*;

fn batch(count: usize) -> Batch {
    Batch::encode(&vec![NewEntry::new(Payload::MessageDelta("twenty bytes of text".into())); count], 0).unwrap()
}

fn read(watch: &Watch, cursor: u64) -> (Vec<u64>, Position) {
    let mut seqs = Vec::new();
    let position = watch.read(cursor, Waker::noop(), |segment| {
        seqs.extend(segment.run.iter().map(|(seq, _)| seq));
        true
    });
    (seqs, position)
}

#[test]
fn a_reader_gets_what_was_published_and_is_behind_before_that() {
    let watch = Tails::new(1 << 20).watch("t");
    watch.tail().advance(4, false);
    watch.tail().publish(5, &batch(2));
    watch.tail().publish(5, &batch(2));
    assert_eq!(read(&watch, 4), (vec![5, 6], Position::Live));
    assert_eq!(read(&watch, 3), (vec![], Position::Behind));
    watch.tail().publish(9, &batch(1));
    assert_eq!(read(&watch, 6), (vec![], Position::Behind));
    watch.tail().advance(9, true);
    assert_eq!(read(&watch, 8), (vec![9], Position::Ended));
}

#[test]
fn tails_share_their_budget() {
    let tails = Tails::new(40_000);
    let watches: Vec<_> = (0..4).map(|thread| tails.watch(&thread.to_string())).collect();
    (0..100).for_each(|index| watches[0].tail().publish(1 + index * 10, &batch(10)));
    let kept = 1000 - (0..1000).find(|&cursor| read(&watches[0], cursor).1 == Position::Live).unwrap();
    assert!((1..=2 * 10_000 / 38).contains(&kept), "{kept} entries are kept");
    drop(watches);
    assert_eq!((tails.watched_threads(), tails.all().len()), (0, 0));
}

#[test]
fn a_tail_keeps_little_unless_a_reader_lags() {
    let tails = Tails::new(1 << 20);
    let live = tails.watch("t");
    let stream = |heads: std::ops::Range<u64>| {
        for head in heads {
            live.tail().publish(head + 1, &batch(1));
            assert_eq!(read(&live, head), (vec![head + 1], Position::Live));
        }
    };
    stream(0..100);
    let lagging = tails.watch("t");
    assert_eq!(read(&lagging, 50).1, Position::Behind);
    stream(100..200);
    assert_eq!(read(&lagging, 100), ((101..=200).collect(), Position::Live));
}

#[test]
fn only_a_lone_reader_at_the_newest_entries_consumes_them() {
    let watch = Tails::new(1 << 20).watch("t");
    let consume = |cursor| {
        let mut count = None;
        assert_eq!(watch.consume(cursor, Waker::noop(), |batch| count = Some(batch.count())), count.is_some());
        count
    };
    watch.tail().publish(1, &batch(2));
    assert_eq!(read(&watch, 0).1, Position::Live);
    watch.tail().publish(3, &batch(3));
    assert_eq!([consume(0), consume(3), consume(2), consume(5)], [None, None, Some(3), None]);

    let other = watch.clone();
    assert_eq!([read(&other, 1).1, read(&other, 4).1], [Position::Behind, Position::Behind]);
    watch.tail().publish(6, &batch(1));
    assert_eq!(consume(5), None);
    drop(other);
    watch.tail().advance(6, true);
    assert_eq!((consume(5), read(&watch, 5)), (None, (vec![6], Position::Ended)));
}

#[test]
fn a_waiting_reader_is_woken_once_by_entries_or_by_a_failure() {
    struct Count(AtomicUsize);
    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }
    let (watch, count) = (Tails::new(1 << 20).watch("t"), Arc::new(Count(AtomicUsize::new(0))));
    let wait = |cursor| watch.read(cursor, &count.clone().into(), |_| true);
    assert_eq!(wait(0), Position::Live);
    watch.tail().publish(1, &batch(1));
    watch.tail().publish(2, &batch(1));
    assert_eq!((count.0.load(Relaxed), wait(2)), (1, Position::Live));
    let gone = Fault::new(Code::Gone, "deleted");
    watch.tail().fail(gone.clone());
    assert_eq!((count.0.load(Relaxed), wait(2)), (2, Position::Failed(gone)));
}
