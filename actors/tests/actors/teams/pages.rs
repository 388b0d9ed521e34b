//! Publishing and reading.

use std::sync::atomic::Ordering;

use fascicle_actors::council::{ReadQuery, ThreadsQuery, log_id};
use fascicle_wire::payload::{AuthorKind, Custom};
use fascicle_wire::{Batch, Payload};
use serde_json::{Value, json};

use super::*;

async fn contents(rig: &Rig, query: ReadQuery) -> (Vec<String>, u64, bool) {
    let page = rig.council().read(query).await.unwrap();
    (page.entries.into_iter().map(|entry| entry.content).collect(), page.after, page.has_more)
}

#[tokio::test]
async fn the_runtime_says_who_spoke_and_where() {
    let rig = Rig::empty().await;
    let turn = rig.run(&rig.member("bo").await).await;
    let own = turn.publish(note("mine")).await.unwrap();
    assert_eq!((own.author.as_str(), own.author_kind, own.group_id.as_str()), ("bo", AuthorKind::Member, GROUP));
    let source = json!({"session_id": "bo", "invocation_id": turn.invocation.id(), "turn": 1, "command_id": "command"});
    assert_eq!(own.source_ref.as_ref().unwrap().decode::<Value>().unwrap(), source);
    assert_eq!(rig.council().get(own.entry_id).await.unwrap(), own);

    // A token may be named like a member, and is still no member.
    let request = rig.publish(ask("well?", &["bo"])).await.unwrap();
    assert!(own.entry_id > 0 && request.entry_id > own.entry_id);
    assert_refused(
        rig.council().publish("bo", reply("forged", request.entry_id)).await,
        Code::Forbidden,
        "no request to you",
    );
}

#[tokio::test]
async fn a_continuation_keeps_the_title_of_its_thread() {
    let rig = Rig::empty().await;
    let untitled = rig.publish(note("First line\nsecond")).await.unwrap();
    let titled = rig.publish(Draft { title: Some("Plan".into()), ..note("words") }).await.unwrap();
    let more =
        rig.publish(within(titled.thread_id, Draft { title: Some("Other".into()), ..note("more") })).await.unwrap();
    assert_eq!([&untitled.title, &titled.title, &more.title], ["First line", "Plan", "Plan"]);
    assert_eq!((titled.thread_id, more.thread_id), (titled.entry_id, titled.entry_id));
    for no_root in [more.entry_id, 99] {
        assert_refused(rig.publish(within(no_root, note("lost"))).await, Code::NotFound, "not the first entry");
    }
    let roots = rig.council().threads(ThreadsQuery::default()).await.unwrap().entries;
    assert_eq!(Vec::from_iter(roots.iter().map(|root| root.title.as_str())), ["First line", "Plan"]);
    assert!(json!(roots[0])["kind"] == "informational" && json!(roots[0]).get("content").is_none());
}

#[tokio::test]
async fn a_key_stores_once_for_each_author_even_at_once_or_after_a_restart() {
    let rig = Rig::empty().await;
    let bo = rig.member("bo").await;
    let keyed = |content| Draft { idempotency_key: Some("key".into()), ..ping(content, &["bo"]) };
    let (first, second) = tokio::join!(rig.publish(keyed("once")), rig.publish(keyed("once")));
    assert_eq!(first, second);
    bo.hears("once").await;
    rig.tell("bo", Control::Close).await;
    let rig = rig.restart().await;
    assert_eq!(rig.publish(keyed("once")).await, first);
    assert_refused(rig.publish(keyed("another")).await, Code::Conflict, "idempotency key");
    rig.council().publish("eve", Draft { ping: None, ..keyed("hers") }).await.unwrap();
    assert_eq!(contents(&rig, ReadQuery::default()).await.0, ["once", "hers"]);
    assert_eq!(bo.times_shown("once"), 1);
}

#[tokio::test]
async fn one_bad_recipient_refuses_the_whole_call() {
    let rig = Rig::empty().await;
    let (bo, _gone) = (rig.member("bo").await, rig.member("gone").await);
    rig.enrol("stranger", Some("elsewhere"), |_| {}).await;
    rig.create("stream", CreateThread { group: Some(GROUP.into()), ..Default::default() }).await;
    rig.tell("gone", Control::Close).await;
    for bad in ["nobody", "stranger", "thread", "stream", "gone", "council:team"] {
        assert_refused(rig.publish(ping("hello", &["bo", bad])).await, Code::BadRequest, bad);
    }
    assert_eq!(contents(&rig, ReadQuery::default()).await, (vec![], 0, false));
    assert!(rig.rest("bo").await.len() == 1 && bo.heard().is_empty());
}

#[tokio::test]
async fn pages_follow_their_cursors_and_limits() {
    let rig = Rig::empty().await;
    assert_eq!(contents(&rig, ReadQuery::default()).await, (vec![], 0, false));
    let mut ids = vec![rig.publish(note("0")).await.unwrap().entry_id];
    for n in 1..120 {
        let thread_id = (n % 2 == 0).then_some(ids[0]);
        ids.push(rig.publish(Draft { thread_id, ..note(&n.to_string()) }).await.unwrap().entry_id);
    }
    let page =
        async |thread_id, after, limit| contents(&rig, ReadQuery { thread_id, after, limit, group_id: None }).await;
    let numbers = |numbers: &mut dyn Iterator<Item = usize>| numbers.map(|n| n.to_string()).collect::<Vec<_>>();
    assert_eq!(page(None, None, None).await, (numbers(&mut (0..50)), ids[49], true));
    assert_eq!(page(None, Some(ids[69]), None).await, (numbers(&mut (70..120)), ids[119], false));
    assert_eq!(page(None, Some(0), Some(1)).await, (numbers(&mut (0..1)), ids[0], true));
    assert_eq!(page(None, Some(u64::MAX), None).await, (vec![], u64::MAX, false));
    assert_eq!(page(Some(ids[0]), None, None).await, (numbers(&mut (0..100).step_by(2)), ids[98], true));
    assert_eq!(page(Some(ids[0]), Some(ids[98]), None).await, (numbers(&mut (100..120).step_by(2)), ids[118], false));

    let threads = async |after, limit| rig.council().threads(ThreadsQuery { after, limit, group_id: None }).await;
    let first = threads(None, None).await.unwrap();
    let rest = threads(Some(first.after), None).await.unwrap();
    let roots = first.entries.iter().chain(&rest.entries).map(|root| root.thread_id);
    assert!(roots.eq([ids[0]].into_iter().chain(ids.iter().copied().skip(1).step_by(2))));
    assert_eq!((first.entries.len(), first.has_more, rest.has_more), (50, true, false));

    for limit in [Some(0), Some(51)] {
        assert_refused(
            rig.council().read(ReadQuery { limit, ..Default::default() }).await,
            Code::BadRequest,
            "1 to 50",
        );
        assert_refused(threads(None, limit).await, Code::BadRequest, "1 to 50");
    }
    assert_refused(
        rig.council().read(ReadQuery { thread_id: Some(0), ..Default::default() }).await,
        Code::BadRequest,
        "positive",
    );
    assert!(serde_json::from_value::<ThreadsQuery>(json!({"thread_id": ids[0]})).is_err());
    assert!(serde_json::from_value::<ReadQuery>(json!({"after": -1})).is_err());
    for missing in [1, 999] {
        assert_refused(rig.council().get(missing).await, Code::NotFound, "no entry");
    }

    // A page reads its own entries and one more, wherever it is.
    let before = rig.journal.entries_read.load(Ordering::Relaxed);
    page(Some(ids[0]), Some(ids[60]), Some(5)).await;
    page(None, Some(ids[60]), Some(5)).await;
    assert_eq!(rig.journal.entries_read.load(Ordering::Relaxed) - before, 12);
}

#[tokio::test]
async fn a_page_stops_at_its_byte_budget_and_always_gets_on() {
    let rig = Rig::empty().await;
    let root = rig.publish(note(&"x".repeat(65536))).await.unwrap().thread_id;
    for filler in ["x", "x", "x", "\u{1}", "x"] {
        rig.publish(within(root, note(&filler.repeat(65536)))).await.unwrap();
    }
    for thread_id in [None, Some(root)] {
        let (mut after, mut sizes) = (None, Vec::new());
        loop {
            let page = rig.council().read(ReadQuery { thread_id, after, ..Default::default() }).await.unwrap();
            assert!(page.entries.len() == 1 || json!(page).to_string().len() <= 256 << 10);
            sizes.push(page.entries.len());
            after = Some(page.after);
            if !page.has_more {
                break;
            }
        }
        assert_eq!(sizes, [3, 1, 1, 1]);
    }
}

#[tokio::test]
async fn a_member_reads_its_own_group_and_no_other() {
    let rig = Rig::empty().await;
    let (bo, cy) = (rig.member("bo").await, rig.member("cy").await);
    let loner = rig.enrol("loner", None, |_| {}).await;
    rig.enrol("stranger", Some("elsewhere"), |_| {}).await;
    rig.actors.council("elsewhere").unwrap().publish("ada", note("theirs")).await.unwrap();
    cy.will_say("the evidence");
    rig.tell("cy", Control::Send("look".into())).await;
    rig.rest("cy").await;

    let council = rig.run(&bo).await.seat().council().unwrap();
    let of = |group: &str| ReadQuery { group_id: Some(group.into()), ..Default::default() };
    assert!(council.read(of(GROUP)).await.unwrap().entries.is_empty());
    assert_refused(council.read(of("elsewhere")).await, Code::Forbidden, "out of reach");
    let session = council.read_session("cy", ThreadsQuery::default()).await.unwrap();
    assert!(json!(session).to_string().contains("the evidence") && !session.page.has_more);
    assert!(session.page.entries.iter().all(|entry| !entry.kind().is_delta()));
    let start = council.read_session("cy", ThreadsQuery { limit: Some(2), ..Default::default() }).await.unwrap().page;
    assert_eq!((start.entries.len(), start.after, start.has_more), (2, 2, true));
    for other in ["stranger", "loner", "council:elsewhere", "nobody"] {
        assert_refused(council.read_session(other, ThreadsQuery::default()).await, Code::NotFound, "no session");
    }
    assert_refused(rig.run(&loner).await.invocation.seat("command").map(drop), Code::Conflict, "in no Council group");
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
