//! Kills in the thick of it. Each scene has a cluster to itself, so that the kill comes when it asks.

use fascicle_actors::council::MAX_HOPS;

use super::*;

#[tokio::test]
async fn no_ping_is_lost_or_repeated_when_the_groups_node_dies() {
    perform(acts![DYING: forty_pings_to_a_member_on_each_node]).await;
}

#[tokio::test]
async fn two_agents_told_always_to_reply_stop_at_the_hop_limit_through_a_kill() {
    perform(acts![DYING: two_polite_members]).await;
}

async fn forty_pings_to_a_member_on_each_node(scene: Scene) {
    let members = [scene.member("bo", 0).await, scene.member("cy", 1).await, scene.member("dee", 2).await];
    let lanes = (0..4).map(async |lane| {
        for n in (lane..40).step_by(4) {
            scene.publish(&format!("ping {n}."), json!({ "ping": members })).await;
        }
    });
    let kill = async {
        scene.council(&scene.group, 5).await;
        scene.kill().await;
    };
    tokio::join!(futures_util::future::join_all(lanes), kill);

    let entries = scene.council(&scene.group, 40).await;
    let published = field(&entries, "content");
    assert_eq!(published.len(), 40);
    for member in &members {
        let log = scene.heard(member, published[39]).await;
        assert_eq!(field(payloads(&log, "council:ping"), "preview"), published);
        assert_eq!(shown(&log).concat(), published);
    }
}

async fn two_polite_members(scene: Scene) {
    let (bo, cy) = (scene.member("bo", LIVING).await, scene.member("cy", DYING).await);
    let polite = "ts:await say(ping.content, { ping: [ping.author], idempotency_key: `${ping.entry_id}` })";
    scene.say(&bo, polite, json!({"ping": [cy]})).await;
    scene.council(&scene.group, 4).await;
    scene.kill().await;

    for published in 5..=MAX_HOPS as usize {
        scene.council(&scene.group, published).await;
    }
    scene
        .log_with(&bo, "the hop limit", |entry| kind(entry) == "tool:result" && entry.to_string().contains("hop limit"))
        .await;
    for member in [&bo, &cy] {
        scene.at_rest(member, "tool:result").await;
    }
    assert_eq!(scene.council(&scene.group, 1).await.len(), MAX_HOPS as usize);
    // A user's message starts a new chain.
    scene.say(&bo, "again", json!({"ping": [cy]})).await;
}
