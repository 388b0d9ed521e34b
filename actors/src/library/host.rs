//! Where an [`Agent`](crate::Agent)'s thread lives.

use std::sync::Arc;

use async_trait::async_trait;
use fascicle_wire::Fault;
use fascicle_wire::api::CreateThread;

use crate::{Actors, Control, Definition, Journal, MemoryJournal, Options, Outcome, Registry};

/// This process alone, or a node embedded in it.
#[async_trait]
pub trait Host: Send + Sync + 'static {
    fn journal(&self) -> Arc<dyn Journal>;

    /// Gives the thread's id.
    async fn create_thread(&self, request: CreateThread) -> Result<String, Fault>;

    async fn control(&self, thread: &str, control: Control) -> Result<Outcome, Fault>;
}

/// Threads that live in this process's memory, until its last clone is dropped.
#[derive(Clone)]
pub struct Local {
    actors: Actors,
    agents: Arc<Registry>,
}

impl Local {
    pub async fn new(options: Options) -> Self {
        let (journal, agents) = (Arc::new(MemoryJournal::default()), Arc::new(Registry::default()));
        let actors = Actors::new(journal.clone(), agents.clone(), options);
        actors.gain(0, journal.claim()).await;
        Self { actors, agents }
    }

    /// Adds an agent, or replaces one for the invocations that start from now on.
    pub fn register(&self, definition: Definition) {
        self.agents.register(definition);
    }
}

#[async_trait]
impl Host for Local {
    fn journal(&self) -> Arc<dyn Journal> {
        self.actors.journal().clone()
    }

    async fn create_thread(&self, request: CreateThread) -> Result<String, Fault> {
        let journal = self.actors.journal();
        let id = request.id.clone().unwrap_or_else(|| journal.mint_id(None));
        let written = journal.write(self.actors.create(id.clone(), &request, "local")?).await?;
        let id = written.existing.unwrap_or(id);
        self.actors.wake(&id).await?;
        Ok(id)
    }

    async fn control(&self, thread: &str, control: Control) -> Result<Outcome, Fault> {
        self.actors.control(thread, control, None).await
    }
}
