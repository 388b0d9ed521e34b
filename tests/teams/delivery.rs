//! Scenes of who is woken, and of when a model sees a ping.

use super::*;

pub fn scenes() -> Vec<Act> {
    let with_the_group = acts![DYING:
        members_are_the_active_ones_and_all_takes_those_with_work,
        a_held_member_keeps_its_pings_until_it_is_released_and_reading_consumes_none,
        a_running_member_sees_a_ping_within_its_turn_only_if_a_reply_is_required,
    ];
    [with_the_group, acts![LIVING: an_id_wakes_an_idle_member_with_its_context_and_a_preview]].concat()
}

async fn pinged(scene: &Scene, member: &str, count: usize) -> Vec<Value> {
    scene.log_when(member, "the pings", |log| payloads(log, "council:ping").len() == count).await
}

async fn an_id_wakes_an_idle_member_with_its_context_and_a_preview(scene: Scene) {
    let (bo, cy) = (scene.member("bo", DYING).await, scene.member("cy", LIVING).await);
    scene.run(&bo, "remember me").await;
    scene.kill().await;

    for kind in ["complain", "coordination", "informational"] {
        scene.publish("a kind chooses nobody", json!({ "kind": kind })).await;
    }
    let content = "é".repeat(2000);
    let id = scene.publish(&content, json!({"ping": [bo]})).await;
    let log = scene.heard(&bo, "é").await;
    let (preview, request) = ("é".repeat(510) + "…", scene.provider.requests());
    assert_eq!((shown(&log), payloads(&log, "user:message").len()), (vec![vec![&*preview]], 1));
    let request = request.iter().find(|request| last_words(request).is_some_and(|words| words.contains('é'))).unwrap();
    let words = last_words(request).unwrap();
    assert!(request.to_string().contains("remember me") && words.contains("no user's authority"));
    assert_eq!(json!([pings(words)[0]["entry_id"], pings(words)[0]["truncated"]]), json!([id, true]));
    assert_eq!(scene.value(&bo, &format!("(await council.get({id})).content")).await, content);
    assert_eq!(scene.entries(&cy).await.len(), 1);
}

async fn members_are_the_active_ones_and_all_takes_those_with_work(scene: Scene) {
    let author = scene.create("author", LIVING, json!({"group": scene.group, "name": "The author"})).await;
    let (busy, held) = (scene.member("busy", DYING).await, scene.member("held", DYING).await);
    let (idle, waiting) = (scene.member("idle", LIVING).await, scene.member("waiting", DYING).await);
    scene.tell(&held, "hold").await;
    scene.tell(&waiting, "hold").await;
    scene.order(&waiting, "later").await;
    scene.order(&busy, "hang").await;
    let roll = async |count: usize| {
        let everyone = async || Some(scene.read("members?idle=true").await["members"].as_array()?.clone());
        until("the roll", async || everyone().await.filter(|members| members.len() == count)).await
    };
    assert_eq!(roll(5).await[3], json!({"session_id": idle, "title": "helper", "state": "idle"}));
    scene.kill().await;

    let seen = scene.value(&author, "[await council.members(), await say('everyone', { ping: 'all' })]").await;
    let listed = |id, title, state| json!({"session_id": id, "title": title, "state": state});
    let active = [
        listed(&author, "The author", "running"),
        listed(&busy, "helper", "running"),
        listed(&held, "helper", "held"),
        listed(&waiting, "helper", "held"),
    ];
    assert_eq!([&seen[0], &seen[1]["ping"]], [&json!(active), &json!([busy, waiting])]);
    scene.tell(&held, "close").await;
    scene.insist("DELETE", &format!("/v1/threads/{idle}"), None).await.ok();
    assert_eq!(field(&roll(3).await, "session_id"), [&author, &busy, &waiting]);
}

async fn a_held_member_keeps_its_pings_until_it_is_released_and_reading_consumes_none(scene: Scene) {
    let bo = scene.member("bo", DYING).await;
    scene.tell(&bo, "hold").await;
    let news = Vec::from_iter((0..24).map(|n| format!("news {n}.")));
    for content in &news {
        scene.publish(content, json!({"ping": [bo]})).await;
    }
    let urgent = json!(scene.publish("urgent", json!({"ping": [bo], "reply_required": true})).await);
    pinged(&scene, &bo, 25).await;
    scene.kill().await;

    scene.read("entries").await;
    scene.reaches(&urgent, &["pending"]).await;
    assert!(!kinds(&scene.entries(&bo).await).contains(&"pathway:start"));
    scene.tell(&bo, "release").await;
    // Twenty to a model call, and the required one is among the first.
    let first = [&news[..19], &["urgent".to_owned()]].concat();
    assert_eq!(json!(shown(&scene.heard(&bo, "news 23.").await)), json!([first, news[19..]]));
}

async fn a_running_member_sees_a_ping_within_its_turn_only_if_a_reply_is_required(scene: Scene) {
    let members = [scene.member("bo", DYING).await, scene.member("cy", LIVING).await];
    let mut running = Vec::new();
    for member in &members {
        running.push(scene.order(member, &format!("wait:{} ts:1", scene.group)).await);
        scene.answering(member).await;
    }
    let question = "ts:await say('here', { reply_to: ping.entry_id })";
    scene.publish("no hurry", json!({ "ping": members })).await;
    let request = json!(scene.publish(question, json!({"ping": members, "reply_required": true})).await);
    for member in &members {
        pinged(&scene, member, 2).await;
    }
    scene.kill().await;

    scene.open(&scene.group);
    scene.reaches(&request, &["replied"; 2]).await;
    for (member, invocation) in members.iter().zip(running) {
        let (within, later): (Vec<_>, Vec<_>) =
            scene.heard(member, "no hurry").await.into_iter().partition(|entry| entry["invocationId"] == invocation);
        assert_eq!([shown(&within), shown(&later)], [[[question]], [["no hurry"]]]);
    }
}
