//! A thread as a parent and as a child.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use fascicle_capsule::policy::Policy;
use fascicle_wire::api::CreateThread;
use fascicle_wire::journal::{Action, Table};
use fascicle_wire::payload::{AgentError, BillingTotal, SubagentCost};
use fascicle_wire::{Code, Fault, Payload};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::follow::{Follower, is_escalation};
use super::tree::Tree;
use crate::{Awake, Control, Definition, Extension, Halt, Invocation, Outcome, Thread, council, notes};

/// The name of every child of `subagent.request`. It spares other threads a look for their lineage.
const LABEL: &str = "__subagent__";
const LINEAGE_KEY: &str = "lineage";
const RETRY: Duration = Duration::from_millis(20);

/// Where a child comes from. It is noted with its creation.
#[derive(Serialize, Deserialize)]
struct Lineage {
    parent: String,
    root: String,
    /// The root's invocation.
    origin: String,
    depth: u32,
    narrowing: Vec<Policy>,
    /// Set for a member of a team: the turns that it has for its whole life.
    iteration_budget: Option<u32>,
}

pub(crate) struct Birth {
    pub id: String,
    pub agent: Option<String>,
    pub narrowing: Vec<Policy>,
    pub membership: Option<Membership>,
}

/// Makes a child a member of its parent's group.
pub(crate) struct Membership {
    pub title: String,
    pub iteration_budget: u32,
}

pub(crate) struct Family {
    thread: Thread,
    lineage: OnceLock<Lineage>,
    /// As a root: by invocation.
    trees: Mutex<HashMap<String, Arc<Tree>>>,
    /// As a child: its place, while an invocation runs.
    place: Mutex<Option<Arc<Place>>>,
    /// As a parent: by invocation.
    broods: Mutex<HashMap<String, Brood>>,
}

struct Place {
    root: Awake,
    tree: Arc<Tree>,
}

#[derive(Default)]
struct Brood {
    /// How many children each command has asked for.
    asked: HashMap<String, u32>,
    cancel: CancellationToken,
    running: TaskTracker,
}

impl Family {
    pub fn attach(thread: &Thread) -> Arc<Self> {
        let (lineage, trees, place, broods) = Default::default();
        Arc::new(Self { thread: thread.clone(), lineage, trees, place, broods })
    }

    /// The id of a command's next child, and what tells of its cancel. The invocation's ending waits for the token.
    pub fn enlist(&self, parent: &Invocation, command_id: &str) -> (String, CancellationToken, TaskTrackerToken) {
        let mut broods = self.broods.lock();
        let brood = broods.entry(parent.id().to_owned()).or_default();
        let nth = brood.asked.entry(command_id.to_owned()).and_modify(|asked| *asked += 1).or_default();
        let seed = format!("{}\n{}\n{command_id}\n{nth}", self.thread.id(), parent.id());
        let id = self.thread.journal().derive_id(self.thread.shard(), seed.as_bytes());
        (id, brood.cancel.child_token(), brood.running.token())
    }

    /// Creates a child's thread, within the tree's limits. It has nothing to do yet.
    pub(super) async fn bear(&self, parent: &Invocation, birth: Birth) -> Result<Arc<Tree>, Fault> {
        let Birth { id, agent, narrowing, membership } = birth;
        let (place, own, info) = (self.place_of(parent)?, self.lineage.get(), self.thread.info());
        let lineage = Lineage {
            parent: info.id.clone(),
            root: place.root.id().to_owned(),
            origin: place.tree.origin.clone(),
            depth: own.map_or(1, |own| own.depth + 1),
            narrowing,
            iteration_budget: membership.as_ref().map(|membership| membership.iteration_budget),
        };
        let request = CreateThread {
            agent: agent.or_else(|| info.agent.clone()),
            name: Some(membership.as_ref().map_or(LABEL, |membership| &membership.title).to_owned()),
            group: info.group.clone().filter(|_| membership.is_some()),
            context: fascicle_wire::Json::of(&serde_json::json!({"parent": lineage.parent, "root": lineage.root})).ok(),
            ..CreateThread::default()
        };
        let mut write = self.thread.actors()?.create(id.clone(), &request, &info.id)?;
        if let Action::Create(spec) = &mut write.action {
            spec.name_is_key = false;
        }
        write.notes.push(notes::put(Table::State, LINEAGE_KEY, &lineage));
        place.root.atomically(|desk| {
            place.tree.admit(lineage.depth, membership.is_some().then_some(&id))?;
            desk.note(place.tree.to_note());
            Ok(())
        })?;
        // A create has no fence, so an owner that has been replaced must not get as far as this.
        parent.ready_for_effect().await.map_err(|_| Fault::new(Code::Conflict, "the subagent was cancelled"))?;
        self.thread.journal().write(write).await.map_err(|fault| match fault.code {
            Code::Conflict | Code::Gone => Fault::new(Code::Conflict, "this call has started its subagent before"),
            _ => fault,
        })?;
        Ok(place.tree.clone())
    }

    pub async fn bear_member(&self, leader: &Invocation, birth: Birth) -> Result<(), Fault> {
        self.bear(leader, birth).await.map(drop)
    }

    fn place_of(&self, invocation: &Invocation) -> Result<Arc<Place>, Fault> {
        if self.lineage.get().is_some() {
            return self.place.lock().clone().ok_or_else(crate::invocation::has_ended);
        }
        let origin = self.thread.atomically(|desk| {
            desk.open(invocation.id())?;
            Ok(desk.outermost().map(|open| open.start.invocation_id.clone()).unwrap_or_default())
        })?;
        let plant = || Arc::new(Tree::new(&origin, &invocation.agent()));
        let tree = self.trees.lock().entry(origin.clone()).or_insert_with(plant).clone();
        Ok(Arc::new(Place { root: self.thread.keep_awake(), tree }))
    }

    /// The tree of one of this thread's invocations, if that has started a child.
    async fn tree(&self, origin: &str) -> Result<Option<Arc<Tree>>, Fault> {
        if let Some(tree) = self.trees.lock().get(origin) {
            return Ok(Some(tree.clone()));
        }
        let Some(record) = self.thread.notes(Table::State).get(&Tree::key(origin)).await? else { return Ok(None) };
        let restore = || Arc::new(Tree::restore(origin, record));
        Ok(Some(self.trees.lock().entry(origin.to_owned()).or_insert_with(restore).clone()))
    }

    /// `None` if the child's parent no longer wants it.
    async fn find_place(&self, lineage: &Lineage) -> Result<Option<Place>, Fault> {
        let journal = &**self.thread.journal();
        if lineage.iteration_budget.is_some() && !council::leads(journal, &lineage.parent, self.thread.id()).await? {
            return Ok(None);
        }
        let root = self.thread.actors()?.wake(&lineage.root).await?;
        let family = root.extension::<Self>().ok_or_else(crate::reply::stopped)?;
        Ok(family.tree(&lineage.origin).await?.map(|tree| Place { root, tree }))
    }

    async fn equip_child(
        &self,
        lineage: &Lineage,
        invocation: &Invocation,
        agent: &mut Definition,
    ) -> Result<(), Halt> {
        let place = match patiently(|| self.find_place(lineage)).await {
            Err(fault) if matches!(fault.code, Code::NotFound | Code::Gone) => None,
            place => place?,
        };
        let budgets = place.as_ref().and_then(|Place { tree, .. }| match lineage.iteration_budget {
            Some(_) => Some(tree.budgets.clone()),
            None => tree.budgets_for(self.thread.id()),
        });
        let (Some(place), Some(budgets)) = (place.map(Arc::new), budgets) else {
            invocation.stop(crate::Ending::parent_ended());
            self.close_when_idle(if lineage.iteration_budget.is_some() { Control::Close } else { Control::Abandon });
            return Err(Halt::Cancelled);
        };
        *self.place.lock() = Some(place.clone());
        agent.narrowings.extend(lineage.narrowing.iter().cloned());
        agent.budgets.extend(budgets.iter().cloned());
        let Some(iteration_budget) = lineage.iteration_budget else { return Ok(()) };
        // What it spent before a crash had not been noted.
        let spent = invocation.step(|steps| steps.open().billing.nano_usd())?;
        budgets.iter().for_each(|budget| budget.charge(spent));
        let left = iteration_budget.saturating_sub(place.tree.turns_used(self.thread.id()));
        if left == 0 {
            let message = format!("the member has used its budget of {iteration_budget} iterations");
            return Err(AgentError::Timeout { message, operation: Some("turns".into()), limit_ms: None }.into());
        }
        agent.limits.turns = agent.limits.turns.min(left);
        self.show_escalations(place.root.keep_awake(), invocation)
    }

    /// No command of the root's waits for a member of its team, so the member repeats its escalations there itself.
    fn show_escalations(&self, root: Awake, invocation: &Invocation) -> Result<(), Halt> {
        let (after, own) = (self.thread.atomically(|desk| Ok(desk.next_seq() - 1))?, invocation.id().to_owned());
        let thread = self.thread.clone();
        self.thread.spawn_task(async move {
            let mut entries =
                Follower::new(&thread, thread.id(), after, |kind| is_escalation(kind) || kind.is_ending());
            while let Ok(Some(entry)) = entries.next().await {
                if is_escalation(entry.kind()) {
                    drop(root.write(entry.payload).await);
                } else if entry.invocation_id.as_ref() == Some(&own) {
                    return;
                }
            }
        });
        Ok(())
    }

    /// Counts a team member's invocation against its iterations, and adds its cost to the root's.
    async fn account(&self, place: &Place, invocation: &Invocation, iteration_budget: u32) -> Result<(), Halt> {
        let (Place { root, tree }, id) = (place, self.thread.id());
        let (turns, billing) =
            invocation.step(|steps| (steps.open().turn.number, steps.open().billing.total_if_called()))?;
        root.atomically(|desk| {
            if tree.count(id, invocation.id(), turns) {
                let origin = desk.open(&tree.origin).is_ok().then_some(tree.origin.as_str());
                if let Some(billing) = billing {
                    desk.log(origin, Payload::SubagentCost(SubagentCost { id: id.to_owned(), billing }));
                }
                desk.note(tree.to_note());
            }
            Ok(())
        })?;
        root.committed().await?;
        if tree.turns_used(id) >= iteration_budget {
            self.close_when_idle(Control::Close);
        }
        Ok(())
    }

    fn close_when_idle(&self, closing: Control) {
        let (actors, id) = (self.thread.actors(), self.thread.id().to_owned());
        self.thread.spawn_task(async move {
            let Ok(actors) = actors else { return };
            for control in [Control::WaitIdle, closing] {
                drop(actors.control(&id, control, None).await);
            }
        });
    }

    /// A tree is forgotten with its invocation, unless it has a team that goes on.
    fn fell(&self, origin: &str) {
        let Some(tree) = self.trees.lock().get(origin).cloned() else { return };
        let _ = self.thread.atomically(|desk| {
            desk.note(if tree.has_team() { tree.to_note() } else { notes::remove(Table::State, Tree::key(origin)) });
            Ok(())
        });
        if !tree.has_team() {
            self.trees.lock().remove(origin);
        }
    }
}

#[async_trait]
impl Extension for Family {
    async fn wake(&self) -> Result<(), Fault> {
        let info = self.thread.info();
        if (info.group.is_some() || info.name.as_deref() == Some(LABEL))
            && let Some(lineage) = self.thread.notes(Table::State).get(LINEAGE_KEY).await?
        {
            self.lineage.get_or_init(|| lineage);
        }
        Ok(())
    }

    async fn recover(&self) -> Result<(), Fault> {
        super::run::end_orphans(&self.thread).await
    }

    async fn equip(&self, invocation: &Invocation, agent: &mut Definition) -> Result<(), Halt> {
        if let Some(lineage) = self.lineage.get() {
            return self.equip_child(lineage, invocation, agent).await;
        }
        let (is_resumed, spent) =
            invocation.step(|steps| (steps.open().turn.number > 0, steps.open().billing.nano_usd()))?;
        if is_resumed && let Some(tree) = patiently(|| self.tree(invocation.id())).await? {
            // The note is as old as the last child, and the log knows what has been spent since.
            tree.budgets.iter().for_each(|budget| budget.catch_up(spent));
            agent.budgets.extend(tree.budgets.iter().cloned());
        }
        Ok(())
    }

    async fn before_ending(&self, invocation: &Invocation) {
        let brood = self.broods.lock().remove(invocation.id());
        if let Some(Brood { cancel, running, .. }) = brood {
            cancel.cancel();
            running.close();
            running.wait().await;
        }
        if invocation.is_nested() {
            return;
        }
        self.fell(invocation.id());
        let place = self.place.lock().take();
        if let (Some(place), Some(budget)) = (place, self.lineage.get().and_then(|lineage| lineage.iteration_budget))
            && let Err(halt) = self.account(&place, invocation, budget).await
        {
            tracing::debug!(thread = self.thread.id(), ?halt, "the root did not take its member's cost");
        }
    }
}

/// Cancels and closes a child, and gives all that it has spent. `closing` says whether the child has failed.
pub(crate) async fn close_child(parent: &Thread, id: &str, closing: Control) -> Result<Option<BillingTotal>, Fault> {
    let close = || async {
        let actors = parent.actors()?;
        actors.control(id, closing.clone(), None).await?;
        actors.control(id, Control::State, None).await
    };
    match patiently(close).await {
        Ok(Outcome::State(state)) => Ok(Some(state.billing).filter(|billing| billing.calls > 0)),
        Err(fault) if !matches!(fault.code, Code::NotFound | Code::Gone) => Err(fault),
        _ => Ok(None),
    }
}

/// For work within the shard, which succeeds in the end unless the shard is lost, and this task with it.
async fn patiently<T, F: Future<Output = Result<T, Fault>>>(attempt: impl Fn() -> F) -> Result<T, Fault> {
    loop {
        match attempt().await {
            Err(fault) if matches!(fault.code, Code::Unavailable | Code::Busy) => tokio::time::sleep(RETRY).await,
            result => return result,
        }
    }
}
