//! Teams on three nodes, one of which is killed.

use std::sync::Arc;

use fascicle_actors::council::MAX_HOPS;

use super::*;

struct Spread {
    cluster: Cluster,
    provider: Arc<Provider>,
    group: String,
    /// The node that owns the group's log.
    keeper: usize,
    /// A member on each node.
    members: [String; 3],
}

impl Spread {
    async fn start(toml: &'static str, script: impl FnMut(&Value) -> Reply + Send + 'static) -> Self {
        let provider = Arc::new(Provider::answering(script).await);
        let served = provider.clone();
        let cluster = Cluster::start_with(3, move |launch| launch.agent(&served, toml, &[])).await;
        // The end of a minted id names its shard, and so it does for a log whose id has the same length.
        let minted = cluster.nodes[0].plain_thread().await;
        let (group, keeper) = (minted["council:".len()..].to_owned(), cluster.owner(&minted).await);
        let mut members = <[String; 3]>::default();
        while members.iter().any(String::is_empty) {
            let member = cluster.nodes[0].patiently("/v1/threads", json!({"agent": "helper", "group": group})).await;
            let member = field([&member], "id")[0];
            members[cluster.owner(member).await] = member.to_owned();
        }
        Self { cluster, provider, group, keeper, members }
    }

    /// The nodes that do not own the group's log.
    fn others(&self) -> [usize; 2] {
        [(self.keeper + 1) % 3, (self.keeper + 2) % 3]
    }
}

#[tokio::test]
async fn no_ping_is_lost_or_repeated_when_the_groups_node_dies() {
    let mut team = Spread::start(POLICY, |_| says(["ok"])).await;
    let (survivor, path) =
        (team.cluster.nodes[team.others()[0]].clone(), format!("/v1/councils/{}/entries", team.group));
    let publish = async |n: usize| {
        survivor
            .patiently(&path, json!({"content": format!("ping {n}."), "kind": "coordination", "ping": team.members}))
            .await;
    };
    let kill = async {
        survivor.council(&team.group, 5).await;
        team.cluster.nodes[team.keeper].kill();
    };
    let lanes = (0..4).map(async |lane| {
        for n in (lane..40).step_by(4) {
            publish(n).await;
        }
    });
    tokio::join!(futures_util::future::join_all(lanes), kill);

    let published = survivor.council(&team.group, 40).await;
    assert_eq!(published.len(), 40);
    for member in &team.members {
        let pinged = async || {
            Some(survivor.at_rest(member, "council:ping").await).filter(|log| payloads(log, "council:ping").len() >= 40)
        };
        until("every ping", pinged).await;
        let log = survivor.at_rest(member, "council:ping").await;
        assert_eq!(field(payloads(&log, "council:ping"), "preview"), field(&published, "content"));
        let shown = payloads(&log, "custom").into_iter().filter_map(|message| message["data"].as_array()).flatten();
        assert_eq!(field(shown, "preview"), field(&published, "content"));
    }
}

#[tokio::test]
async fn the_asker_gets_one_answer_or_one_notice_when_the_asked_peers_node_dies() {
    // The peer's first model call dies with its node, and its second answers the first request.
    let mut peer_calls = 0;
    let script = move |request: &Value| {
        let opening = request["messages"].as_array().unwrap().iter().find(|message| message["role"] == "user").unwrap();
        let Some(ping) = pings(opening["content"].as_str().unwrap()).pop() else { return obey(request) };
        peer_calls += 1;
        match peer_calls {
            1 => Reply::new().hang(),
            2 => typescript(&format!(
                "await council.publish('green', {{ kind: 'informational', reply_to: {} }})",
                ping["entry_id"]
            )),
            _ => says(["nothing more"]),
        }
    };
    let mut team = Spread::start(POLICY, script).await;
    let [victim, alive] = team.others();
    let (asker, peer, node) = (&team.members[alive], &team.members[victim], team.cluster.nodes[alive].clone());
    let ask = |content| {
        format!(
            "await council.publish({}, {{ kind: 'coordination', ping: ['{peer}'], reply_required: true }})",
            json!(content)
        )
    };
    let answered = node.value(asker, &ask("status?")).await;
    let is_peers = |request: &Value| last_words(request).is_some_and(|words| !pings(words).is_empty());
    until("the peer's model call", async || team.provider.requests().iter().any(is_peers).then_some(())).await;
    let ignored = node.value(asker, &ask("this one goes unanswered")).await;
    team.cluster.nodes[victim].kill();

    let told =
        async || Some(node.at_rest(asker, "council:ping").await).filter(|log| payloads(log, "council:ping").len() >= 2);
    until("an answer and a notice", told).await;
    node.at_rest(peer, "engine:retry").await;
    let log = node.at_rest(asker, "council:ping").await;
    let [answer, notice] = payloads(&log, "council:ping")[..] else {
        panic!("{}", json!(payloads(&log, "council:ping")))
    };
    assert_eq!((&answer["reply_to"], &answer["preview"]), (&answered["entry_id"], &json!("green")));
    assert_eq!((&notice["entry_id"], &notice["state"]), (&ignored["entry_id"], &json!("unavailable")));
}

#[tokio::test]
async fn two_agents_told_always_to_reply_stop_at_the_hop_limit_through_a_kill() {
    let mut team = Spread::start(POLICY, obey).await;
    let [first, second] = team.others();
    let (node, pair) = (team.cluster.nodes[first].clone(), [&team.members[first], &team.members[second]]);
    let polite = "ts:await council.publish(ping.content, { kind: 'informational', ping: [ping.author] })";
    node.ts(
        pair[0],
        &format!("await council.publish({}, {{ kind: 'informational', ping: ['{}'] }})", json!(polite), pair[1]),
    )
    .await;
    node.council(&team.group, 4).await;
    team.cluster.nodes[team.keeper].kill();

    for published in 5..=MAX_HOPS as usize {
        node.council(&team.group, published).await;
    }
    let refused =
        async || json!(node.at_rest(pair[0], "tool:result").await).to_string().contains("hop limit").then_some(());
    until("the hop limit", refused).await;
    node.at_rest(pair[1], "tool:result").await;
    assert_eq!(node.council(&team.group, 1).await.len(), MAX_HOPS as usize);
}

#[tokio::test]
async fn a_tree_ends_with_its_node_a_team_goes_on_and_the_policy_still_holds() {
    let toml = "[policy]\nsubagents = true\ncouncil = true\nproc = { allow = [\"ls *\", \"touch *\"] }\n";
    let mut team = Spread::start(toml, obey).await;
    let [victim, alive] = team.others();
    let (root, node) = (&team.members[victim], team.cluster.nodes[alive].clone());
    let task = "ts:await council.publish('accepted', { kind: 'informational', reply_to: ping.entry_id })";
    let spawn =
        format!("await council.publish_spawn({}, {{ policy: {{ proc: {{ allow: ['ls *'] }} }} }})", json!(task));
    let spawned = node.value(root, &spawn).await;
    let member = field([&spawned], "session_id")[0];
    node.at_rest(root, "council:ping").await;
    node.at_rest(member, "pathway:complete").await;
    let invocation = node.order(root, "ts:await subagent.request('hang')").await;
    let started = node.log_with(root, "a child", |entry| kind(entry) == "subagent:start").await;
    let child = field(payloads(&started, "subagent:start"), "id")[0];
    node.log_with(child, "its answer to begin", |entry| kind(entry) == "axon:agent:message:delta").await;
    team.cluster.nodes[victim].kill();

    let log = node.at_rest(root, "subagent:error").await;
    assert_eq!(
        (field(payloads(&log, "subagent:error"), "id"), payloads(&log, "subagent:start").len()),
        (vec![child], 1)
    );
    assert!(field(payloads(&log, "pathway:complete"), "invocationId").contains(&invocation.as_str()));
    assert_eq!(
        kinds(&node.at_rest(child, "thread:end").await).iter().filter(|kind| **kind == "model:start").count(),
        1
    );
    until("its model call to close", async || (team.provider.open_responses() == 0).then_some(())).await;

    node.order(member, "sh:touch written").await;
    node.at_rest(member, "capsule:proc:denied").await;
    node.patiently(&format!("/v1/threads/{root}/cancel"), json!({})).await;
    assert_eq!(kinds(&node.at_rest(member, "thread:end").await).pop(), Some("thread:end"));
}
