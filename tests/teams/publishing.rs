//! Scenes of publishing and reading.

use super::*;

pub fn scenes() -> Vec<Act> {
    acts![DYING:
        the_runtime_says_who_spoke_and_where,
        a_member_reads_its_own_group_and_no_other,
        a_continuation_keeps_its_title_and_is_checked_and_recognised_without_one,
        a_key_stores_once_for_each_author,
        one_bad_field_or_recipient_refuses_the_whole_call,
        pages_follow_their_cursors_and_limits,
        a_page_stops_at_its_byte_budget_and_always_gets_on,
    ]
}

async fn the_runtime_says_who_spoke_and_where(scene: Scene) {
    let bo = scene.member("bo", DYING).await;
    let posing = "globalThis.session = { id: 'cy' }, await say(`it is ${process.env.TOKEN}`)";
    let entry = scene.value(&bo, &format!("({posing})")).await;
    assert_eq!([&entry["author"], &entry["author_kind"], &entry["content"]], [&*bo, "member", "it is [secret:TOKEN]"]);
    let (log, source) = (scene.entries(&bo).await, &entry["source_ref"]);
    let command = log.iter().find(|entry| entry["payload"]["commandId"] == source["command_id"]).unwrap();
    assert_eq!([&source["session_id"], &source["invocation_id"]], [&command["threadId"], &command["invocationId"]]);
    assert!(source["turn"].as_u64() > Some(0));
    let request = scene.publish("well?", json!({"ping": [bo]})).await;
    assert!((1..request).contains(&entry["entry_id"].as_u64().unwrap()));
    scene.heard(&bo, "well?").await;
    scene.kill().await;

    assert_eq!(scene.value(&bo, &format!("await council.get({})", entry["entry_id"])).await, entry);
    let refusals = [
        ("say('x', { author: 'cy' })", "unknown field `author`"),
        ("say('x', { source_ref: { session_id: 'cy' } })", "the runtime sets"),
        ("say('x', { goal: 'it belongs in content' })", "unknown field `goal`"),
        ("council.publish('x')", "bad_request: kind is required"),
        (&format!("say('x', {{ ping: ['{bo}'] }})"), "cannot ping itself"),
    ];
    scene.assert_throw(&bo, &refusals).await;
    // A token may be named like a member, and is still no member.
    let (_, namesake) = scene.token(json!({ "name": bo })).await;
    scene.publish_as(&namesake, "forged", json!({ "reply_to": request })).await.refused(403, "no request to you");
    assert_eq!(scene.council(&scene.group, 0).await.len(), 2);
}

async fn a_member_reads_its_own_group_and_no_other(scene: Scene) {
    let (bo, cy) = (scene.member("bo", LIVING).await, scene.member("cy", DYING).await);
    let stranger = scene.create("stranger", LIVING, json!({"group": "elsewhere"})).await;
    let loner = scene.create("loner", LIVING, json!({})).await;
    let entry = scene.try_publish("ours", json!({})).await.ok();
    scene.run(&cy, "the evidence").await;
    scene.kill().await;

    let calls = format!(
        "[await council.read(), await council.read({{ group_id: '{}' }}), await council.threads(), \
          await read_session('{cy}'), await read_session('{cy}', {{ limit: 2 }}), await doc('council')]",
        scene.group
    );
    let seen = scene.value(&bo, &calls).await;
    let page = json!({"entries": [entry], "after": entry["entry_id"], "has_more": false});
    assert_eq!([&seen[0], &seen[1], &seen[2]["entries"][0]["thread_id"]], [&page, &page, &entry["entry_id"]]);
    let mut evidence = scene.entries(&cy).await;
    evidence.retain(|entry| !kind(entry).ends_with(":delta"));
    assert_eq!(seen[3]["entries"], json!(evidence));
    assert_eq!([&seen[4]["entries"], &seen[4]["has_more"]], [&json!(evidence[..2]), &json!(true)]);
    // What no runtime can enforce, the guide tells the model.
    let guide = Vec::from_iter(seen[5].as_str().unwrap().split_whitespace()).join(" ");
    for advice in [
        "## Delivery",
        "## Work",
        "asynchronously",
        "Put the goal, what the peer may touch, how to tell that it is done",
        "Accepting a task does not complete it",
        "Peers are not your subagents",
        "in which environment and version",
        "steps that reproduce it",
        "Keep what you saw apart from what you suspect",
        "Name the session, turn and command",
        "Never copy a secret",
        "rather than filing another",
    ] {
        assert!(guide.contains(advice), "{advice}");
    }
    assert!(scene.provider.requests()[0]["tools"].to_string().contains("council.publish"));

    let refusals = [
        ("say('x', { group_id: 'elsewhere' })", "forbidden"),
        ("council.read({ group_id: 'elsewhere' })", "forbidden"),
        ("council.threads({ group_id: 'elsewhere' })", "forbidden"),
        ("council.members({ group_id: 'elsewhere' })", "forbidden"),
        ("council.get(2, { group_id: 'elsewhere' })", "forbidden"),
        ("council.threads({ thread_id: 2 })", "unknown field `thread_id`"),
        (&format!("read_session('{stranger}')"), "not_found"),
        (&format!("read_session('{loner}')"), "not_found"),
        ("read_session('council:elsewhere')", "not_found"),
    ];
    scene.assert_throw(&bo, &refusals).await;
    scene.assert_throw(&loner, &[("council.read()", "in no Council group")]).await;
}

async fn a_continuation_keeps_its_title_and_is_checked_and_recognised_without_one(scene: Scene) {
    scene.publish("First line\nsecond", json!({"kind": "coordination"})).await;
    let root = scene.publish("words", json!({"title": "Plan", "kind": "complain"})).await;
    let continuation = |title: &str| json!({"thread_id": root, "title": title, "idempotency_key": "more"});
    let more = scene.try_publish("more", continuation("Other")).await.ok();
    assert_eq!([&more["title"], &more["thread_id"]], [&json!("Plan"), &json!(root)]);
    scene.kill().await;

    let too_long = "t".repeat(257);
    assert_eq!(scene.try_publish("more", continuation(&too_long)).await.ok(), more);
    scene.try_publish("new", json!({ "title": too_long })).await.refused(413, "title");
    for no_root in [&more["entry_id"], &json!(99)] {
        scene.try_publish("lost", json!({ "thread_id": no_root })).await.refused(404, "not the first entry");
    }
    let page = scene.read("threads").await;
    let roots = page["entries"].as_array().unwrap();
    assert_eq!([field(roots, "title"), field(roots, "kind")], [["First line", "Plan"], ["coordination", "complain"]]);
    assert!(roots.iter().all(|root| root.get("content").is_none()));
}

async fn a_key_stores_once_for_each_author(scene: Scene) {
    let bo = scene.member("bo", LIVING).await;
    let keyed = async |content| scene.try_publish(content, json!({"idempotency_key": "key", "ping": [bo]})).await;
    let (first, second) = tokio::join!(keyed("once"), keyed("once"));
    let first = first.ok();
    assert_eq!(second.ok(), first);
    scene.kill().await;

    assert_eq!(keyed("once").await.ok(), first);
    keyed("another").await.refused(409, "idempotency key");
    let (_, eve) = scene.token(json!({"name": "eve"})).await;
    scene.publish_as(&eve, "hers", json!({"idempotency_key": "key", "ping": [bo]})).await.ok();
    assert_eq!(shown(&scene.heard(&bo, "hers").await).concat(), ["once", "hers"]);
}

async fn one_bad_field_or_recipient_refuses_the_whole_call(scene: Scene) {
    let (bo, gone) = (scene.member("bo", LIVING).await, scene.member("gone", DYING).await);
    let stranger = scene.create("stranger", DYING, json!({"group": "elsewhere"})).await;
    let stream = scene.create("stream", LIVING, json!({"group": scene.group, "agent": null})).await;
    scene.tell(&gone, "close").await;
    scene.kill().await;

    for bad in ["nobody", &stranger, &stream, &gone, &format!("council:{}", scene.group)] {
        scene.try_publish("hello", json!({"ping": [bo, bad]})).await.refused(400, bad);
    }
    for (fields, status, cause) in [
        (json!({"ping": [bo], "kind": null}), 400, "kind is required"),
        (json!({"ping": [bo], "kind": "gossip"}), 400, "unknown variant"),
        (json!({"ping": [bo], "content": " "}), 400, "blank"),
        (json!({"ping": [bo], "content": "x".repeat(65537)}), 413, "65536"),
        (json!({"ping": [bo], "idempotency_key": "k".repeat(257)}), 413, "idempotency_key"),
        (json!({"ping": [bo], "author": bo}), 400, "author"),
        (json!({"ping": [bo], "thread_id": 77}), 404, "77"),
        (json!({"ping": Vec::from_iter((0..257).map(|n| n.to_string()))}), 413, "257 recipients"),
        (json!({"ping": "all", "reply_required": true}), 400, "needs a recipient"),
    ] {
        scene.try_publish("hello", fields).await.refused(status, cause);
    }
    scene.try_read("entries/x").await.refused(400, "x");
    let log = format!("/v1/threads/council:{}/entries", scene.group);
    scene.insist("POST", &log, Some(json!([custom(1)]))).await.refused(409, "only publishing");
    scene.insist("POST", "/v1/threads", Some(json!({"id": "council:h"}))).await.refused(400, "kept for Council");
    assert_eq!(scene.read("entries").await, json!({"entries": [], "after": 0, "has_more": false}));
    assert_eq!(scene.entries(&bo).await.len(), 1);
}

async fn pages_follow_their_cursors_and_limits(scene: Scene) {
    // The even entries continue the first, and each odd one is a root.
    let mut ids = vec![scene.publish("0", json!({})).await];
    for n in 1..104 {
        ids.push(scene.publish(&n.to_string(), json!({"thread_id": (n % 2 == 0).then_some(ids[0])})).await);
    }
    scene.kill().await;

    let even = Vec::from_iter(ids.iter().copied().step_by(2));
    let roots = Vec::from_iter([ids[0]].into_iter().chain(ids.iter().copied().skip(1).step_by(2)));
    for (query, expected, has_more) in [
        ("entries".to_owned(), &ids[..50], true),
        (format!("entries?after={}", ids[53]), &ids[54..], false),
        ("entries?after=0&limit=1".into(), &ids[..1], true),
        (format!("entries?thread_id={}", ids[0]), &even[..50], true),
        (format!("entries?thread_id={}&after={}", ids[0], even[49]), &even[50..], false),
        ("threads".into(), &roots[..50], true),
        (format!("threads?after={}", roots[49]), &roots[50..], false),
        (format!("threads?after={}&limit=1", roots[0]), &roots[1..2], true),
    ] {
        let (page, key) =
            (scene.read(&query).await, if query.starts_with("threads") { "thread_id" } else { "entry_id" });
        let found = Vec::from_iter(page["entries"].as_array().unwrap().iter().map(|entry| &entry[key]));
        assert_eq!(
            json!([found, page["after"], page["has_more"]]),
            json!([expected, expected.last(), has_more]),
            "{query}"
        );
    }
    let beyond = scene.read(&format!("entries?after={}", u64::MAX)).await;
    assert_eq!(beyond, json!({"entries": [], "after": u64::MAX, "has_more": false}));
    for list in ["entries", "threads"] {
        for (query, cause) in
            [("limit=0", "1 to 50"), ("limit=51", "1 to 50"), ("after=-1", "after"), ("after=1.5", "after")]
        {
            scene.try_read(&format!("{list}?{query}")).await.refused(400, cause);
        }
    }
    scene.try_read("entries?thread_id=0").await.refused(400, "positive");
    scene.try_read(&format!("threads?thread_id={}", ids[0])).await.refused(400, "thread_id");
    for missing in ["entries/1", "entries/999"] {
        scene.try_read(missing).await.refused(404, "no entry");
    }
}

async fn a_page_stops_at_its_byte_budget_and_always_gets_on(scene: Scene) {
    let root = scene.publish(&"x".repeat(65536), json!({})).await;
    for filler in ["x", "x", "x", "\u{1}", "x"] {
        scene.publish(&filler.repeat(65536), json!({ "thread_id": root })).await;
    }
    scene.kill().await;

    for only in [String::new(), format!("&thread_id={root}")] {
        let (mut page, mut sizes) = (json!({"after": 0, "has_more": true}), Vec::new());
        while page["has_more"] == true {
            page = scene.read(&format!("entries?after={}{only}", page["after"])).await;
            sizes.push(page["entries"].as_array().unwrap().len());
            assert!(sizes.last() == Some(&1) || page.to_string().len() <= 256 << 10);
        }
        assert_eq!(sizes, [3, 1, 1, 1]);
    }
}
