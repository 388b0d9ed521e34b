//! Joins that must fail, with the reason, and erase nothing.

use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::rig::{Node, Ran, run, until};

async fn join(invitation: &str) -> Ran {
    run(Node::launch().flags(["--join", invitation]).command()).await
}

#[tokio::test]
async fn an_invitation_works_once_and_until_it_expires() {
    let host = Node::launch().flags(["--shards", "2"]).start().await;
    let invited = host.cli(&["cluster", "invite"]).await;
    assert!(["only on this machine", "--listen", "--advertise"].iter().all(|part| invited.stderr.contains(part)));
    let invitation = invited.ok();
    assert_eq!(invitation.lines().count(), 1);

    let mut guest = Node::launch().flags(["--join", &invitation]).start().await;
    join(&invitation).await.failed("already been used");
    // A member ignores it.
    guest.restart().await;
    assert_eq!(guest.get("/v1/cluster").await.ok()["shards"].as_array().unwrap().len(), 2);

    let brief = host.post("/v1/cluster/invitations", json!({"expiresInS": 1})).await.ok();
    let expiry = SystemTime::UNIX_EPOCH + Duration::from_millis(brief["expiresMs"].as_u64().unwrap());
    until("the expiry", async || (SystemTime::now() > expiry).then_some(())).await;
    join(brief["invitation"].as_str().unwrap()).await.failed("expired");
    join(&invitation[..50]).await.failed("cut short");
    assert_eq!(host.get("/v1/cluster").await.ok()["nodes"].as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn only_an_admin_invites_and_a_repeated_request_invites_once() {
    let host = Node::start().await;
    let path = "/v1/cluster/invitations";
    let (_, reader) = host.issue(json!({"scopes": ["read", "send"]})).await;
    reader.post(path, json!({})).await.refused(403, "admin");
    reader.delete("/v1/cluster/nodes/1").await.refused(403, "admin");
    let keyed = host.with_key("k");
    assert_eq!(keyed.post(path, json!({})).await.ok(), keyed.post(path, json!({})).await.ok());
    keyed.post(path, json!({"expiresInS": 5})).await.refused(409, "key");
    host.post(path, json!({"expiresInS": 0})).await.refused(400, "expiresInS");
}

#[tokio::test]
async fn two_clusters_do_not_mix() {
    let (mut ours, mut theirs) = tokio::join!(Node::start(), Node::start());
    let thread = ours.thread(json!({})).await;
    let invitation = theirs.invitation().await;
    let address = theirs.get("/v1/cluster").await.ok()["nodes"][0]["peerAddress"].as_str().unwrap().to_owned();

    ours.kill();
    let mut joining = ours.launch.command();
    joining.args(["--join", &invitation]);
    run(joining).await.failed("holds the data of another cluster");

    // Another cluster now listens where the invitation points.
    theirs.kill();
    ours.launch.flags.extend(["--peer-listen", &address].map(Into::into));
    ours.restart().await;
    join(&invitation).await.failed("belongs to another cluster");
    assert_eq!(ours.entries(&thread).await.len(), 1);
}

#[tokio::test]
async fn a_member_that_lost_part_of_its_folder_does_not_start() {
    let mut node = Node::start().await;
    node.thread(json!({})).await;
    node.kill();
    let (identity, aside) = (node.data().join("identity.json"), node.launch.root().join("aside"));
    std::fs::rename(&identity, &aside).unwrap();
    run(node.launch.command()).await.failed("identity.json");
    std::fs::rename(&aside, &identity).unwrap();
    node.restart().await;
    assert_eq!(node.get("/v1/threads").await.ok()["threads"].as_array().unwrap().len(), 1);
}
