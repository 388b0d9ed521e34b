//! Takes a request to the node that owns its shard.

use std::time::Duration;

use bytes::Bytes;
use fascicle_wire::{Code, Fault};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use super::Service;

/// Longer than an election, and short enough that a minority refuses quickly.
const OWNER_WAIT: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Something that only one node can do. To add one, implement this and `offer` it in [`Service::start`].
pub trait Operation: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Its number among the peer services. Nodes of different releases must agree on it.
    const SERVICE: u8;
    type Output: Serialize + DeserializeOwned + Send;

    /// [`Code::NotOwner`] says that nothing was done, and that another node should be tried.
    fn perform(self, service: &Service) -> impl Future<Output = Result<Self::Output, Fault>> + Send;

    /// Whether it does no harm to repeat it after an unknown outcome.
    fn is_repeatable(&self) -> bool {
        false
    }
}

impl Service {
    /// Performs `operation` on the shard's owner, waiting a little for one if there is none.
    pub async fn on_owner<O: Operation>(&self, shard: u16, operation: O) -> Result<O::Output, Fault> {
        let attempt = || async { self.on_node(self.log().await_owner(shard).await?, &operation).await };
        patiently(operation.is_repeatable(), attempt).await
    }

    pub async fn on_node<O: Operation>(&self, node: u64, operation: &O) -> Result<O::Output, Fault> {
        if node == self.log().identity().node_id() {
            return operation.clone().perform(self).await;
        }
        decode(&self.log().call(node, O::SERVICE, encode(operation)?).await?)
    }

    pub(super) fn offer<O: Operation>(&self) {
        let service = self.downgrade();
        self.log().serve(O::SERVICE, move |request: Bytes| {
            let service = service.upgrade();
            async move {
                let service = service?;
                let local = service.clone();
                service.detached(async move { encode(&decode::<O>(&request)?.perform(&local).await?) }).await
            }
        });
    }
}

/// Repeats `attempt` while its shard is between owners.
pub(super) async fn patiently<T, F: Future<Output = Result<T, Fault>>>(
    is_repeatable: bool,
    mut attempt: impl FnMut() -> F,
) -> Result<T, Fault> {
    let (deadline, mut pause) = (Instant::now() + OWNER_WAIT, Duration::from_millis(2));
    loop {
        match attempt().await {
            Err(fault) if fault.code == Code::NotOwner || (fault.code == Code::Unavailable && is_repeatable) => {
                if Instant::now() >= deadline {
                    return Err(Fault::unavailable(format_args!("{fault}; retry, or see `fascicle cluster status`")));
                }
                sleep(pause).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
            result => return result,
        }
    }
}

/// For what a node cannot start without, while the others may still be starting too.
pub(super) async fn until_quorum<T, F: Future<Output = Result<T, Fault>>>(
    mut attempt: impl FnMut() -> F,
) -> Result<T, Fault> {
    loop {
        match patiently(true, &mut attempt).await {
            Err(fault) if fault.code == Code::Unavailable => tracing::warn!("waiting for a quorum: {fault}"),
            result => return result,
        }
    }
}

fn encode(value: &impl Serialize) -> Result<Bytes, Fault> {
    serde_json::to_vec(value).map(Bytes::from).map_err(Fault::internal)
}

fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, Fault> {
    serde_json::from_slice(json).map_err(|error| Fault::internal(error).within("a message between nodes"))
}
