use bytes::Bytes;
use fascicle_wire::cluster::Standing;

use super::*;
use crate::cluster::{Addresses, Member, Roster};

/// Answers with the caller's id and its own bytes.
struct Echo;

impl Host for Echo {
    type Admission = ();

    async fn answer(self: Arc<Self>, from: NodeId, mut exchange: Exchange) {
        let ((), body) = exchange.receive().await.unwrap();
        exchange.send_last(&from, &[body]).await.unwrap();
    }

    async fn admit(self: Arc<Self>, _: String, _: Application) -> Result<(), Fault> {
        Ok(())
    }
}

/// Two nodes of one cluster, each with its own copy of the roster.
fn pair() -> [Arc<Peers>; 2] {
    let mut roster = Roster::default();
    let nodes = Identity::several().map(|identity| {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let peer = socket.local_addr().unwrap().to_string();
        roster.admit(identity.key_digest(), Addresses { peer: peer.clone(), ..Addresses::default() });
        (socket, peer, identity)
    });
    nodes.map(|(socket, address, identity)| {
        let peers = Peers::new(socket, address, &identity, Members::new(roster.clone()), Handle::current()).unwrap();
        peers.serve(Arc::new(Echo));
        peers
    })
}

fn edit(peers: &Peers, node: NodeId, change: impl FnOnce(&mut Member)) {
    let mut roster = Roster::clone(&peers.members.now());
    roster.version += 1;
    change(roster.members.get_mut(&node).unwrap());
    peers.members.adopt(roster);
}

async fn refusal(from: &Arc<Peers>) -> String {
    from.open(2, Lane::Control).await.err().expect("a refusal").message
}

#[tokio::test]
async fn parts_of_any_size_arrive_unchanged() {
    let [one, _two] = pair();
    let parts = [3, 5 << 20, 0, 70, 9000].map(|size| Bytes::from_iter((0..size).map(|index| (index % 251) as u8)));
    let mut exchange = one.open(2, Lane::Replication).await.unwrap();
    exchange.send_last(&(), &parts).await.unwrap();
    assert!(exchange.receive::<NodeId>().await.unwrap() == (1, parts.concat().into()));
}

#[tokio::test]
async fn a_certificate_of_the_cluster_is_not_enough_in_either_direction() {
    let [one, two] = pair();
    edit(&two, 1, |member| member.key = "another".into());
    assert!(refusal(&one).await.contains("does not know this node"));
    let [one, _two] = pair();
    edit(&one, 2, |member| member.key = "another".into());
    assert!(refusal(&one).await.contains("another node answers"));
}

#[tokio::test]
async fn a_removed_node_is_told_so() {
    let [one, two] = pair();
    edit(&two, 1, |member| member.standing = Standing::Removed);
    assert!(refusal(&one).await.contains("node 1 was removed"));
    assert!(one.expelled().borrow().is_some());
}

#[tokio::test]
async fn a_node_of_another_cluster_is_refused() {
    let ([one, _], [_, stranger]) = (pair(), pair());
    edit(&one, 2, |member| member.addresses.peer = stranger.address.clone());
    assert!(refusal(&one).await.contains("belongs to another cluster"));
}

#[tokio::test]
async fn an_incompatible_version_is_refused_with_both_versions() {
    let [one, two] = pair();
    let connection = greeting::connect(&one.endpoint, &one.client, &two.address).await.unwrap();
    let purpose = Purpose::Join(Application { secret: [0; 16], addresses: Addresses::default() });
    let newer = Greeting { protocol: 99, version: "9.0.0".into() };
    let message = newer.send::<()>(&connection, &purpose).await.unwrap_err().message;
    assert!(["incompatible", "9.0.0", VERSION].iter().all(|part| message.contains(part)), "{message}");
}
