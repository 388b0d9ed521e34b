//! The one layer under both gateways. It checks what a caller may do, and takes each request to the log or to the
//! actor that must decide it, on whichever node that is.

mod agents;
mod appends;
mod attachment;
mod capsules;
mod chores;
mod handover;
mod host;
mod journal;
mod leftovers;
mod listing;
mod owner;
mod reload;
mod threads;
mod workspaces;

use std::sync::{Arc, Weak};

use fascicle_actors::Actors;
use fascicle_actors::capsule::Capsules;
use fascicle_log::Log;
use fascicle_wire::Fault;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub use self::agents::Deployment;
pub(crate) use self::appends::Intake;
pub(crate) use self::attachment::Attachment;
pub use self::owner::Operation;
use crate::access::{Ledger, Tokens};
use crate::{Caller, Limits, Metrics, Registry, Settings};

/// Cheap to clone.
#[derive(Clone)]
pub struct Service(Arc<Parts>);

struct Parts {
    log: Log,
    settings: Settings,
    actors: Actors,
    agents: Arc<Registry>,
    capsules: Arc<Capsules>,
    tokens: Tokens,
    ledger: Arc<Ledger>,
    metrics: Arc<Metrics>,
    relays: appends::Relays,
    /// For callers on other threads, such as the QUIC pumps.
    runtime: Handle,
    stopping: CancellationToken,
}

/// For what the service itself holds, directly or through the log.
#[derive(Clone)]
pub struct WeakService(Weak<Parts>);

impl WeakService {
    pub fn upgrade(&self) -> Result<Service, Fault> {
        self.0.upgrade().map(Service).ok_or_else(|| Fault::unavailable("the node is stopping"))
    }
}

impl Service {
    pub(crate) async fn start(log: Log, settings: Settings) -> Result<Self, Fault> {
        let tokens = owner::until_quorum(|| Tokens::open(log.clone())).await?;
        let (agents, metrics) = (Arc::new(Registry::new(log.clone())), Arc::<Metrics>::default());
        let journal = Arc::new(journal::LogJournal { log: log.clone(), metrics: metrics.clone() });
        let capsules = capsules::capsules(&log, &settings);
        let ledger = Ledger::new(log.clone());
        let (entry_bytes, extensions) = (settings.limits.entry_bytes, vec![ledger.extension(), capsules.extension()]);
        let options = fascicle_actors::Options { entry_bytes, extensions, ..Default::default() };
        let actors = Actors::new(journal, agents.clone(), options);
        let (relays, runtime, stopping) = (Default::default(), Handle::current(), CancellationToken::new());
        let service = Self(Arc::new(Parts {
            log,
            settings,
            actors,
            agents,
            capsules,
            tokens,
            ledger,
            metrics,
            relays,
            runtime,
            stopping,
        }));

        // What other nodes may ask of this one.
        service.offer::<threads::Controlled>();
        service.offer::<threads::Wake>();
        service.offer::<agents::CatchUp>();
        service.offer_appends();
        let weak = service.downgrade();
        service.log().before_removal(move || {
            let service = weak.upgrade();
            async move {
                let Ok(service) = service else { return false };
                service.workspaces_to_hand_over().await.is_empty()
            }
        });
        service.offer_capsules();
        service.offer_actors();
        Ok(service)
    }

    pub fn log(&self) -> &Log {
        &self.0.log
    }

    /// `data` is always set.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub fn limits(&self) -> &Limits {
        &self.0.settings.limits
    }

    /// The actors of the shards that this node owns. [`Service::on_owner`] reaches the others.
    pub fn actors(&self) -> &Actors {
        &self.0.actors
    }

    pub fn agents(&self) -> &Registry {
        &self.0.agents
    }

    pub fn capsules(&self) -> &Capsules {
        &self.0.capsules
    }

    pub fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    pub(crate) fn tokens(&self) -> &Tokens {
        &self.0.tokens
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }

    pub async fn authenticate(&self, token: &str) -> Result<Caller, Fault> {
        self.tokens().authenticate(token).await
    }

    /// The holder of the root token, for what the node or its embedder does on its own account.
    pub async fn root(&self) -> Result<Caller, Fault> {
        self.authenticate(&self.tokens().root()?).await
    }

    pub fn downgrade(&self) -> WeakService {
        WeakService(Arc::downgrade(&self.0))
    }

    /// Resolves when the node starts to shut down. Streams and long waits end on it.
    pub async fn stopping(&self) {
        self.0.stopping.cancelled().await;
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.0.stopping.is_cancelled()
    }

    pub(crate) fn stop(&self) {
        self.0.stopping.cancel();
    }

    /// Runs `work` to its end, even if its caller goes away.
    async fn detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Fault>> + Send + 'static,
    ) -> Result<T, Fault> {
        self.0.runtime.spawn(work).await.map_err(Fault::unavailable)?
    }
}
