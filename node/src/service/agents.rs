//! Deploying, finding and removing agents.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fascicle_actors::{Agents, Control, Definition};
use fascicle_wire::api::{AgentInfo, Scope};
use fascicle_wire::journal::RequestId;
use fascicle_wire::{Code, Fault};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::{Operation, Service, owner};
use crate::{Caller, Source, meta};

/// A node that takes longer is failing, and will have the change before it serves again.
const CATCH_UP: Duration = Duration::from_secs(2);

/// The answer to `POST /v1/agents`.
#[derive(Serialize, Deserialize)]
pub struct Deployment {
    #[serde(flatten)]
    pub agent: AgentInfo,
    /// What is probably a mistake, but does not stop the agent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Service {
    /// The agent's present version, also if it was deployed through another node a moment ago.
    pub async fn agent(&self, name: &str) -> Result<Arc<Definition>, Fault> {
        self.check_length("the agent's name", name)?;
        match self.agents().resolve(name, None) {
            Err(fault) if fault.code == Code::NotFound => self.log().meta_sync().await?,
            found => return found,
        }
        self.agents().resolve(name, None)
    }

    /// The agents that `caller` may know of.
    pub async fn agent_list(&self, caller: &Caller) -> Result<Vec<AgentInfo>, Fault> {
        caller.has(Scope::Read).or_else(|_| caller.has(Scope::Send))?;
        self.log().meta_sync().await?;
        let mut agents = self.agents().list()?;
        agents.retain(|agent| !caller.is_confined() || caller.may_use_agent(&agent.name).is_ok());
        Ok(agents)
    }

    /// Makes `source` its agent's present version. Running invocations keep theirs.
    pub async fn deploy(
        &self,
        caller: &Caller,
        source: Source,
        request: Option<RequestId>,
    ) -> Result<Deployment, Fault> {
        caller.may(Scope::Admin)?;
        let (name, source, warnings) = self.checked(source).await?;
        let agent = self.store(&name, &source, request).await?;
        self.let_owners_catch_up().await;
        Ok(Deployment { agent, warnings })
    }

    /// With an agent that has not changed, a node starts without waiting for the others.
    pub(crate) async fn deploy_at_start(&self, source: Source) -> Result<(), Fault> {
        let (name, source, _) = self.checked(source).await?;
        if !self.agents().deployment(&name, &source)?.0.is_empty() {
            owner::until_quorum(|| self.store(&name, &source, None)).await?;
        }
        Ok(())
    }

    /// Closes the agent's threads, whose entries stay readable, and removes its files and secrets.
    pub async fn remove_agent(&self, caller: &Caller, name: &str, request: Option<RequestId>) -> Result<(), Fault> {
        caller.may(Scope::Admin)?;
        if meta::recall::<()>(self.log(), request.as_ref()).await?.is_some() {
            return Ok(());
        }
        self.log().meta_sync().await?;
        let changes = self.agents().removal(name)?;
        // The threads go first, so that a removal which fails half-way can be repeated.
        self.each_thread(|thread| async move {
            if !thread.closed && thread.agent.as_deref() == Some(name) {
                self.control(caller, &thread.id, Control::Close, None).await?;
            }
            Ok(())
        })
        .await?;
        meta::write_once(self.log(), request.as_ref(), changes, ()).await
    }

    /// Waits until the nodes that run threads have this node's changes to the metadata.
    pub(crate) async fn let_owners_catch_up(&self) {
        let owners: BTreeSet<_> = (0..self.log().shard_count()).filter_map(|shard| self.log().owner(shard)).collect();
        let calls = join_all(owners.into_iter().map(|node| self.on_node(node, &CatchUp)));
        tokio::time::timeout(CATCH_UP, calls).await.ok();
    }

    async fn store(&self, name: &str, source: &Source, request: Option<RequestId>) -> Result<AgentInfo, Fault> {
        loop {
            if let Some(earlier) = meta::recall(self.log(), request.as_ref()).await? {
                return Ok(earlier);
            }
            self.log().meta_sync().await?;
            let (changes, info) = self.agents().deployment(name, source)?;
            match meta::write_once(self.log(), request.as_ref(), changes, info).await {
                // Another deployment came between.
                Err(fault) if fault.code == Code::Conflict => {}
                result => return result.inspect(|info| tracing::info!(agent = name, info.version, "deployed")),
            }
        }
    }

    /// Gives the source back with its agent's name and its warnings, if it builds.
    async fn checked(&self, source: Source) -> Result<(String, Source, Vec<String>), Fault> {
        let build = tokio::task::spawn_blocking(|| source.build().map(|agent| (agent, source)));
        let (agent, source) = build.await.map_err(Fault::internal)??;
        if agent.name == Definition::demo().name {
            return Err(Fault::new(Code::Conflict, "the agent demo is built in; choose another name in agent.toml"));
        }
        let mut warnings = Vec::new();
        if let Some(folder) = &agent.folder {
            warnings = self.capsules().check(folder).await?;
            let missing = |name| format!("{name} is in env.needs, but not in .env, env.pass or env.set");
            warnings.extend(folder.missing_needs().into_iter().map(missing));
        }
        warnings.iter().for_each(|warning| tracing::warn!(agent = agent.name, "{warning}"));
        Ok((agent.name, source, warnings))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CatchUp;

impl Operation for CatchUp {
    const SERVICE: u8 = 0x13;
    type Output = ();

    async fn perform(self, service: &Service) -> Result<(), Fault> {
        service.log().meta_sync().await?;
        service.tokens().end_revoked();
        Ok(())
    }
}
