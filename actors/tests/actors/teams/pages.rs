//! A group's log: what a page reads of it, and who writes to it.

use std::sync::atomic::Ordering;

use fascicle_actors::council::{ReadQuery, log_id};
use fascicle_wire::payload::Custom;
use fascicle_wire::{Batch, Payload};

use super::*;

#[tokio::test]
async fn a_page_reads_only_the_stretch_of_its_entries_and_one_more_wherever_it_is() {
    let rig = Rig::empty().await;
    let root = rig.publish(note("0")).await.unwrap().entry_id;
    for n in 1..120 {
        rig.publish(Draft { thread_id: (n % 2 == 0).then_some(root), ..note(&n.to_string()) }).await.unwrap();
    }
    let before = rig.journal.entries_read.load(Ordering::Relaxed);
    for thread_id in [Some(root), None] {
        let query = ReadQuery { thread_id, after: Some(root + 60), limit: Some(5), group_id: None };
        assert_eq!(rig.council().read(query).await.unwrap().entries.len(), 5);
    }
    assert_eq!(rig.journal.entries_read.load(Ordering::Relaxed) - before, 11 + 6);
}

#[tokio::test]
async fn only_publishing_writes_to_a_groups_log() {
    let rig = Rig::empty().await;
    rig.publish(note("first")).await.unwrap();
    assert_refused(
        rig.actors.create(log_id("new"), &CreateThread::default(), "test"),
        Code::BadRequest,
        "kept for Council",
    );
    let (sender, appended) = oneshot::channel();
    let batch = Batch::encode([&Payload::Custom(Custom::default()).into()], 0).unwrap();
    rig.actors.append(&log_id(GROUP), batch, None, |result| drop(sender.send(result)));
    assert_refused(appended.await.unwrap(), Code::Conflict, "only publishing");
    assert_refused(rig.actors.control(&log_id(GROUP), Control::Close, None).await, Code::Conflict, "never closed");
    for name in ["", " ", "a/b", &"g".repeat(129)] {
        assert_refused(rig.actors.council(name).map(drop), Code::BadRequest, "a group's name");
    }
}
