//! The Improve register.

use std::time::Duration;

use fascicle_actors::council::{Annotation, Complaint, ComplaintQuery, Failure, ReadQuery, Settings};
use fascicle_wire::payload::{AuthorKind, ComplaintStatus};

use super::*;

async fn register(rig: &Rig, status: ComplaintStatus) -> Vec<Complaint> {
    rig.council().complaints(ComplaintQuery { status, ..Default::default() }).await.unwrap().entries
}

#[tokio::test]
async fn complaints_are_listed_annotated_closed_and_reopened_while_improve_is_on() {
    use ComplaintStatus::*;
    let rig = Rig::empty().await;
    let complain = |content| Draft::new(content, CouncilKind::Complain);
    let unregistered = rig.publish(complain("while it was off")).await.unwrap().entry_id;
    rig.council().configure(Settings { improve: true }).await.unwrap();
    let rig = rig.restart().await;
    rig.publish(note("no complaint")).await.unwrap();
    let id = rig.publish(complain("The build is slow\nSteps: ...")).await.unwrap().entry_id;
    let [filed] = &register(&rig, Open).await[..] else { panic!() };
    assert_eq!((filed.entry_id, filed.title.as_str(), filed.automatic), (id, "The build is slow", false));

    let amend = async |id, content: Option<&str>, status| {
        rig.council()
            .annotate("ada", id, Annotation { content: content.map(Into::into), status, idempotency_key: None })
            .await
    };
    amend(id, Some("seen on main too"), None).await.unwrap();
    amend(id, None, Some(Closed)).await.unwrap();
    assert!(register(&rig, Open).await.is_empty() && register(&rig, Closed).await[0].annotations == 2);
    amend(id, Some("it is back"), Some(Open)).await.unwrap();
    assert!(register(&rig, Closed).await.is_empty() && register(&rig, Open).await[0].entry_id == id);
    let thread =
        rig.council().read(ReadQuery { thread_id: Some(id), after: Some(id), ..Default::default() }).await.unwrap();
    assert_eq!(
        Vec::from_iter(thread.entries.iter().map(|entry| &entry.content)),
        ["seen on main too", "Closed.", "it is back"]
    );
    assert_refused(amend(unregistered, Some("?"), None).await, Code::NotFound, "not in the Improve register");
    assert_refused(amend(id, None, None).await, Code::BadRequest, "content or a status");
}

#[tokio::test]
async fn a_failed_command_complains_once_without_pings_and_a_continuation_adds_no_duplicate() {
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
    assert!(entries.iter().all(|entry| entry.ping.is_empty() && entry.author_kind == AuthorKind::Runtime));
    assert_eq!(
        Vec::from_iter(entries.iter().map(|entry| &entry.title)),
        ["A command failed in session bo", "A command timed out in session bo"]
    );
    assert!(
        ["1500 ms", "command one", "turn 1", "read_session(\"bo\", { after: 7 })"]
            .iter()
            .all(|fact| entries[0].content.contains(fact))
    );

    turn.publish(within(entries[0].thread_id, note("I had the wrong path"))).await.unwrap();
    assert!(register(&rig, ComplaintStatus::Open).await.iter().map(|complaint| complaint.automatic).eq([true, true]));
}
