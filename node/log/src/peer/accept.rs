//! The called side: checks each caller against the roster, and hands its exchanges on.

use std::sync::Arc;

use fascicle_wire::cluster::Standing;
use fascicle_wire::{Code, Fault};
use quinn::{Connection, Incoming};
use serde::Serialize;
use tokio::time::timeout;

use super::greeting::{Greeting, Purpose};
use super::link::Link;
use super::{Application, Exchange, OPEN_WITHIN, Peers, tls};
use crate::NodeId;

/// Members need six each. The rest are callers that have not yet said who they are.
const MAX_CONNECTIONS: usize = 2048;

/// What answers the other nodes.
pub(crate) trait Host: Send + Sync + 'static {
    type Admission: Serialize + Send + Sync;

    /// Serves one exchange that a member has opened.
    fn answer(self: Arc<Self>, from: NodeId, exchange: Exchange) -> impl Future<Output = ()> + Send;

    /// Decides on the holder of `key`, who is not yet a member.
    fn admit(
        self: Arc<Self>,
        key: String,
        application: Application,
    ) -> impl Future<Output = Result<Self::Admission, Fault>> + Send;
}

impl Peers {
    /// Answers callers until the endpoint is closed.
    pub fn serve(self: &Arc<Self>, host: Arc<impl Host>) {
        let peers = self.clone();
        self.runtime.spawn(async move {
            while let Some(incoming) = peers.endpoint.accept().await {
                if peers.endpoint.open_connections() >= MAX_CONNECTIONS {
                    incoming.refuse();
                } else {
                    tokio::spawn(peers.clone().receive(incoming, host.clone()));
                }
            }
        });
    }

    async fn receive(self: Arc<Self>, incoming: Incoming, host: Arc<impl Host>) {
        let Ok(Some((connection, link))) = timeout(OPEN_WITHIN * 3, self.greet(incoming, host.clone())).await else {
            return;
        };
        let mut changes = self.members.changes();
        let mut removed = std::pin::pin!(async {
            _ = changes.wait_for(|roster| roster.present().all(|(id, _)| id != link.node)).await;
        });
        loop {
            tokio::select! {
                biased;
                // It will call again, and be told why.
                () = &mut removed => return connection.close(0u32.into(), b"removed"),
                stream = connection.accept_bi() => {
                    let Ok(stream) = stream else { return };
                    tokio::spawn(host.clone().answer(link.node, Exchange::new(stream, Some(link.clone()))));
                }
            }
        }
    }

    /// Gives the connection if it is a member's.
    async fn greet(&self, incoming: Incoming, host: Arc<impl Host>) -> Option<(Connection, Arc<Link>)> {
        let connection = incoming.await.ok()?;
        let key = tls::proven_key(&connection)?;
        let mut exchange = Exchange::new(connection.accept_bi().await.ok()?, None);
        let verdict = match Greeting::receive(&mut exchange).await {
            Ok(Purpose::Member { lane, incarnation, address }) => match self.recognise(&key) {
                Ok(node) => {
                    let link = self.link(node);
                    link.greeted(incarnation, address);
                    connection.set_receive_window(tls::WINDOW_BYTES.into());
                    connection.set_max_concurrent_bi_streams(lane.streams().into());
                    exchange.send_last(&Ok::<_, Fault>(self.incarnation), &[]).await.ok()?;
                    return Some((connection, link));
                }
                Err(fault) => Err(fault),
            },
            Ok(Purpose::Join(application)) => host.admit(key, application).await,
            Err(fault) => {
                tracing::warn!("refused a node at {}: {fault}", connection.remote_address());
                Err(fault)
            }
        };
        exchange.send_last(&verdict, &[]).await.ok()?;
        // Closing from this side could discard the answer before it is read.
        connection.closed().await;
        None
    }

    fn recognise(&self, key: &str) -> Result<NodeId, Fault> {
        match self.members.now().with_key(key) {
            Some((node, member)) if member.standing == Standing::Removed => Err(removed(node)),
            Some((node, _)) => Ok(node),
            None => Err(Fault::new(Code::Forbidden, "it does not know this node as a member")),
        }
    }
}

pub(crate) fn removed(node: NodeId) -> Fault {
    Fault::new(
        Code::Gone,
        format_args!(
            "node {node} was removed from its cluster. Delete its folder, which still holds secrets; to join again, \
             start from an empty folder with a new invitation"
        ),
    )
}
