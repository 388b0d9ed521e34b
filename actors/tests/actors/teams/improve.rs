//! The Improve register.

use std::time::Duration;

use fascicle_actors::council::{Complaint, ComplaintQuery, Failure, ReadQuery, Settings};
use fascicle_wire::payload::ComplaintStatus;

use super::*;

async fn register(rig: &Rig, status: ComplaintStatus) -> Vec<Complaint> {
    rig.council().complaints(ComplaintQuery { status, ..Default::default() }).await.unwrap().entries
}

#[tokio::test]
async fn a_command_that_is_reported_twice_complains_once() {
    let rig = Rig::empty().await;
    let turn = rig.run(&rig.member("bo").await).await;
    let complain = |command, timed_out| {
        let failure = Failure { timed_out, duration: Duration::from_millis(1500), after: 7 };
        turn.invocation.seat(command).unwrap().complain(&failure).unwrap();
    };
    rig.council().configure(Settings { improve: true }).await.unwrap();
    for (command, timed_out) in [("one", false), ("one", false), ("two", true)] {
        complain(command, timed_out);
    }
    until(async || register(&rig, ComplaintStatus::Open).await.len() == 2).await;
    let entries = rig.council().read(ReadQuery::default()).await.unwrap().entries;
    assert_eq!(
        Vec::from_iter(entries.iter().map(|entry| &entry.title)),
        ["A command failed in session bo", "A command timed out in session bo"]
    );
}
