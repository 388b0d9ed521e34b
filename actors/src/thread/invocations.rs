//! Starting, resuming and ending invocations. Whatever stops one, its ending is written here, once.

use std::sync::Arc;

use fascicle_wire::payload::{
    AgentError, EndReason, InputQueued, Mode, PathwayAbort, PathwayComplete, PathwayError, PathwayStart, ThreadSettings,
};
use fascicle_wire::{Code, Fault, Payload};
use ractor::{ActorCell, ActorRuntime, SupervisionEvent};

use super::requests::Finish;
use super::{Core, Phase, Thread};
use crate::journal::now_ms;
use crate::pathway::PathwayActor;
use crate::reply::Reply;
use crate::{DEFAULT_PATHWAY, Definition, Ended, Ending, Invocation, clip, random_id};

/// An invocation and those nested in it, at one time.
const MAX_OPEN: usize = 64;
const ERROR_BYTES: usize = 16 << 10;

/// An open invocation's actor.
pub(super) struct Running {
    pub invocation: Invocation,
    actor: ActorCell,
    waiting: Vec<Reply<Ended>>,
}

// Whatever the invocation left running hears that it is over.
impl Drop for Running {
    fn drop(&mut self) {
        self.invocation.stop(Ending::Abort { reason: None });
    }
}

impl Thread {
    /// Starts the next invocation if there is one and it may start. Its first poll submits what is staged.
    pub(super) fn advance(&self, core: &mut Core) -> bool {
        while core.phase == Phase::Open && core.state.open.is_empty() && core.has_work() && !core.writer.is_broken() {
            let next = core.state.next().expect("it has work");
            let (id, pathway) = (next.invocation.clone().unwrap_or_else(random_id), next.input.pathway.clone());
            self.start(core, id, pathway, Some(next.seq));
            if !core.running.is_empty() {
                return true;
            }
        }
        false
    }

    /// Gives the `seq` of `pathway:start`.
    pub(super) fn start(&self, core: &mut Core, id: String, pathway: Option<String>, input: Option<u64>) -> u64 {
        let agent = self.agent();
        let start = PathwayStart {
            pathway: pathway.unwrap_or_else(|| DEFAULT_PATHWAY.into()),
            invocation_id: id.clone(),
            agent_version: agent.as_ref().ok().map(|agent| agent.version.clone()),
            input,
            ..PathwayStart::default()
        };
        let seq = core.log(Some(&id), Payload::PathwayStart(start));
        self.run(core, &id, agent);
        seq
    }

    fn run(&self, core: &mut Core, id: &str, agent: Result<Arc<Definition>, Fault>) {
        match agent {
            Ok(mut agent) => {
                Arc::make_mut(&mut agent).apply(&core.state.settings);
                self.spawn(core, id, agent, None);
            }
            Err(fault) => core.end(id, Ending::failed(fault)),
        }
    }

    fn spawn(&self, core: &mut Core, id: &str, agent: Arc<Definition>, parent: Option<&Invocation>) -> Invocation {
        let open = core.state.find(id).expect("it has started");
        let invocation = Invocation::new(self.clone(), open, agent, parent);
        let _runtime = self.0.shard.context.runtime.enter();
        let (actor, _) = ActorRuntime::spawn_linked_instant(None, PathwayActor, invocation.clone(), self.supervisor())
            .expect("it has no name to clash");
        core.running.push(Running { invocation: invocation.clone(), actor: actor.get_cell(), waiting: Vec::new() });
        invocation
    }

    /// The Pathway of a running invocation, for children that must die with it.
    pub(crate) fn pathway_actor(&self, id: &str) -> Option<ActorCell> {
        self.lock().running.iter().find(|running| running.invocation.id() == id).map(|running| running.actor.clone())
    }

    /// Starts an invocation inside `parent`, past the queue.
    pub(crate) fn nest(
        &self,
        parent: &Invocation,
        input: InputQueued,
        agent: Arc<Definition>,
        isolated: bool,
    ) -> Result<(Invocation, impl Future<Output = Result<Ended, Fault>> + Send + use<>), Fault> {
        let mut core = self.lock();
        core.refuse_from(Phase::Closing)?;
        core.state.find(parent.id()).ok_or_else(crate::invocation::has_ended)?;
        if core.state.open.len() >= MAX_OPEN {
            return Err(Fault::new(
                Code::TooLarge,
                format_args!("at most {MAX_OPEN} invocations can be nested at once"),
            ));
        }
        // Two loops in one conversation would put a message between a call and its result.
        let is_shared_loop = |start: &PathwayStart| start.pathway == DEFAULT_PATHWAY && start.isolated.is_none();
        let isolated = isolated || core.state.open.iter().any(|open| is_shared_loop(&open.start));
        let id = random_id();
        let pathway = input.pathway.clone().unwrap_or_else(|| DEFAULT_PATHWAY.into());
        let input = core.log(Some(&id), Payload::InputQueued(InputQueued { mode: Mode::Queue, ..input }));
        let start = PathwayStart {
            pathway,
            invocation_id: id.clone(),
            agent_version: Some(agent.version.clone()),
            input: Some(input),
            parent: Some(parent.id().to_owned()),
            isolated: isolated.then_some(true),
        };
        core.log(Some(&id), Payload::PathwayStart(start));
        let invocation = self.spawn(&mut core, &id, agent, Some(parent));
        Ok((invocation, core.wait_for(&id).expect("it is running")))
    }

    /// Takes up what the log shows was running or queued. With `given_up`, what was running gets that ending.
    pub(super) fn resume(&self, given_up: Option<Ending>) {
        let mut core = self.lock();
        core.phase = Phase::Open;
        let lost =
            |pathway| Ending::failed(format_args!("the node stopped while {pathway} ran, and it cannot be resumed"));
        while let [_, .., nested] = &core.state.open[..] {
            let id = nested.start.invocation_id.clone();
            core.end(&id, lost("this nested invocation".to_owned()));
        }
        if let Some(open) = core.state.open.first() {
            let (PathwayStart { invocation_id: id, pathway, agent_version, .. }, interrupted) =
                (open.start.clone(), open.interrupted);
            if interrupted {
                core.end(&id, Ending::interrupted());
            } else if pathway == DEFAULT_PATHWAY {
                self.run(&mut core, &id, self.resolve(agent_version.as_deref()).or_else(|_| self.agent()));
                if let Some(Running { invocation, .. }) = core.running.first() {
                    // Stopped rather than ended here, so that the extensions hear of it.
                    given_up.into_iter().for_each(|ending| invocation.stop(ending));
                    self.forget_resumes_of(invocation.clone());
                }
            } else {
                core.end(&id, lost(format!("the pathway {pathway}")));
            }
        }
        self.advance(&mut core);
        self.settle(&mut core);
    }

    /// Ends what was running, and holds the thread so that its queue does not crash it again.
    pub(super) fn park(&self, cause: &str) {
        let mut core = self.lock();
        core.phase = Phase::Open;
        if self.info().agent.is_none() {
            return;
        }
        core.fail(format!("the thread kept crashing, and is held until it is released: {cause}"));
        core.log(None, Payload::ThreadSettings(ThreadSettings { held: Some(true), ..ThreadSettings::default() }));
        core.flush();
    }

    /// Closes a thread that crashes even when it is parked, so that nobody waits for it for ever.
    pub(super) fn give_up(&self, cause: &str) {
        let mut core = self.lock();
        core.fail(format!("the thread cannot go on, and is closed: {cause}"));
        tokio::spawn(self.finish(&mut core, Finish::Close(EndReason::Error), None));
    }

    pub(crate) fn end(&self, id: &str, ending: Ending) {
        let mut core = self.lock();
        core.end(id, ending);
        self.advance(&mut core);
        self.settle(&mut core);
    }

    /// Ends the invocation of a pathway that died without doing so. Says whether the event was about a pathway.
    pub(super) fn supervise_pathway(&self, event: &SupervisionEvent) -> bool {
        let Some(actor) = event.actor_cell() else { return false };
        let cause = match event {
            SupervisionEvent::ActorFailed(_, error) => Some(format!("the pathway panicked: {error}")),
            SupervisionEvent::ActorTerminated(..) => Some("the pathway was killed".to_owned()),
            _ => None,
        };
        let running =
            |core: &Core| Some(core.running.iter().find(|running| running.actor == *actor)?.invocation.clone());
        let invocation = running(&self.lock());
        if let (Some(invocation), Some(cause)) = (invocation, cause) {
            self.end(invocation.id(), Ending::failed(cause));
        }
        actor.is_message_type_of::<<PathwayActor as ractor::Actor>::Msg>() == Some(true)
    }
}

impl Core {
    /// Logs an error, which ends the invocation that is open.
    fn fail(&mut self, message: String) {
        match self.state.open.first().map(|open| open.start.invocation_id.clone()) {
            Some(id) => self.end(&id, Ending::failed(message)),
            None => drop(self.log(None, Payload::AgentError(AgentError::Pathway { message, pathway: String::new() }))),
        }
    }

    /// Resolves when the invocation's ending has been staged; `None` if it is not running.
    pub(crate) fn wait_for(&mut self, id: &str) -> Option<impl Future<Output = Result<Ended, Fault>> + Send + use<>> {
        let running = self.running.iter_mut().find(|running| running.invocation.id() == id)?;
        let (reply, ended) = Reply::channel();
        running.waiting.push(reply);
        Some(ended)
    }

    /// Asks a running invocation to stop.
    pub(crate) fn stop(
        &mut self,
        id: &str,
        why: Ending,
    ) -> Option<impl Future<Output = Result<Ended, Fault>> + Send + use<>> {
        self.running.iter().find(|running| running.invocation.id() == id)?.invocation.stop(why);
        self.wait_for(id)
    }

    pub(crate) fn children_of(&self, id: &str) -> Vec<String> {
        let children = self.state.open.iter().filter(|open| open.start.parent.as_deref() == Some(id));
        children.map(|open| open.start.invocation_id.clone()).collect()
    }

    /// Closes whatever the invocation has open, then writes its ending. A second call does nothing.
    pub(super) fn end(&mut self, id: &str, mut ending: Ending) {
        for child in self.children_of(id) {
            self.running.iter().filter(|running| running.invocation.id() == child).for_each(|child| child.actor.kill());
            self.end(&child, Ending::parent_ended());
        }
        let at = self.running.iter().position(|running| running.invocation.id() == id);
        let mut running = at.map(|at| self.running.remove(at));
        let Some(mut steps) = self.steps(id) else { return };
        steps.close_turn(&ending, running.as_ref().map(|running| running.invocation.agent()).as_deref());
        let open = steps.open();
        let (pathway, invocation_id) = (open.start.pathway.clone(), id.to_owned());
        let (messages, billing) = (Some(open.messages.clone()), open.billing.total_if_called());
        let duration_ms = now_ms().saturating_sub(open.started_ms);
        let (answer, text) = open.answer.clone().unzip();
        let unread_prompt = open.prompt.clone().filter(|_| pathway == DEFAULT_PATHWAY);
        unread_prompt.inspect(|prompt| self.log_withdrawal(prompt));
        let left = self.state.queue.iter().filter(|queued| queued.invocation.as_deref() == Some(id));
        let left: Vec<_> = left.cloned().collect();
        left.iter().for_each(|queued| self.log_withdrawal(queued));

        if let Ending::Error(AgentError::Pathway { pathway: named, message }) = &mut ending {
            named.clone_from(&pathway);
            *message = clip(std::mem::take(message), ERROR_BYTES);
        }
        let ended = Ended { ending: ending.clone(), text, billing: billing.clone() };
        let payload = match ending {
            Ending::Complete { result } => Payload::PathwayComplete(PathwayComplete {
                pathway,
                invocation_id,
                duration_ms,
                billing,
                messages,
                answer,
                result,
            }),
            Ending::Abort { reason } => {
                Payload::PathwayAbort(PathwayAbort { pathway, invocation_id, reason, messages, billing })
            }
            Ending::Error(cause) => {
                let error = cause.message().to_owned();
                self.log(Some(id), Payload::AgentError(cause));
                Payload::PathwayError(PathwayError { pathway, invocation_id, error, messages, billing })
            }
        };
        self.log(Some(id), payload);

        // Only a cancel takes back the messages that were to join. Otherwise each is answered by an invocation of its own.
        if self.phase < Phase::Closing && !matches!(ended.ending, Ending::Abort { .. }) {
            for queued in left {
                self.log(Some(&random_id()), Payload::InputQueued(InputQueued { joins: None, ..queued.input }));
            }
        }
        if self.state.open.is_empty() {
            self.checkpoint();
        }
        running
            .iter_mut()
            .flat_map(|running| running.waiting.drain(..))
            .for_each(|reply| reply.send(Ok(ended.clone())));
    }
}
