//! The agent loop: the default pathway.
//!
//! It keeps nothing between steps that the thread's state does not hold, and that state is a fold of the log. So
//! resuming after a crash is simply running it again. A turn waits for two commits: one before the model is called,
//! and one before its tools start.

mod compact;
mod model;
mod tools;

use std::sync::Arc;

use fascicle_engine::{Engine, ErrorKind, Message, Request, ToolSpec};
use fascicle_wire::payload::{AgentError, Overrides};

use self::model::{Failure, Purpose};
use crate::thread::{Steps, to_input};
use crate::{ContextMessage, Definition, Halt, Invocation};

/// What stays the same through an invocation.
struct Loop<'a> {
    invocation: &'a Invocation,
    agent: &'a Definition,
    engine: &'a dyn Engine,
    tools: Arc<[ToolSpec]>,
}

pub(crate) async fn run(invocation: &Invocation) -> Result<(), Halt> {
    let agent = &*invocation.agent();
    let engine = &**agent.named_engine(&agent.engine)?;
    let run = Loop { invocation, agent, engine, tools: agent.tools.iter().map(|tool| tool.spec().clone()).collect() };
    run.discard_lost_attempt()?;
    while run.open_turn().await? {
        if !invocation.step(|steps| steps.open().turn.is_answered)? {
            run.answer().await?;
        }
        run.call_tools().await?;
        invocation.step(|steps| steps.end_turn())?;
    }
    Ok(())
}

impl Loop<'_> {
    /// Starts a turn with the messages that wait for it, unless one is open. Says false if there is nothing left to do.
    async fn open_turn(&self) -> Result<bool, Halt> {
        let Self { invocation, agent, .. } = self;
        if invocation.step(|steps| steps.open().turn.is_open)? {
            return Ok(true);
        }
        for hooks in &agent.hooks {
            if !invocation.step(|steps| steps.has_another_turn())?
                && let Some(message) = invocation.unless_cancelled(hooks.before_stop(invocation)).await??
            {
                let input = to_input(invocation.thread(), message)?;
                // Queued past the limit, it would start an invocation of its own, and so on without end.
                invocation.step(|steps| self.check_turns(steps).map(|()| steps.queue_follow_up(input)))??;
            }
        }
        // One step, so that a message either joins this invocation or finds it finishing and starts its own.
        invocation.step(|steps| {
            if invocation.is_cancelled() {
                return Err(Halt::Cancelled);
            }
            if !steps.has_another_turn() {
                invocation.stop_taking_input();
                return Ok(false);
            }
            self.check_turns(steps)?;
            steps.begin_turn(&agent.options);
            Ok(true)
        })?
    }

    /// Gets the model's answer, compacting first if the context nears the window, and once more if it overflows.
    async fn answer(&self) -> Result<(), Halt> {
        self.compact_if_near_window().await?;
        let mut may_compact = self.agent.options.compact;
        loop {
            let request = self.invocation.unless_cancelled(self.request()).await??;
            match self.call_model(request, Purpose::Answer).await {
                Ok(_) => return Ok(()),
                Err(Failure::Engine(error)) if error.kind == ErrorKind::ContextOverflow && may_compact => {
                    may_compact = false;
                    self.compact_after_overflow(error).await.map_err(|failure| self.halt(failure))?;
                }
                Err(failure) => return Err(self.halt(failure)),
            }
        }
    }

    /// The conversation as the hooks leave it. They work on a copy of its pointers.
    async fn request(&self) -> Result<Request, Halt> {
        let Self { invocation, agent, .. } = self;
        let mut context = invocation.messages();
        for hooks in &agent.hooks {
            hooks.transform_context(invocation, &mut context).await?;
        }
        let mut messages = self.convert(context).await?;
        let lasting = messages.len();
        for hooks in &agent.hooks {
            messages.extend(hooks.last_block(invocation).await.map(|block| Arc::new(Message::user(block))));
        }
        let Overrides { instructions, max_tokens, temperature, top_p } =
            invocation.step(|steps| steps.open().overrides.as_deref().cloned())?.unwrap_or_default();
        Ok(Request {
            model: agent.model.clone(),
            system: match instructions {
                Some(instructions) => format!("{}\n\n{instructions}", agent.system_prompt).trim_start().into(),
                None => agent.system_prompt.clone(),
            },
            max_tokens,
            temperature,
            top_p,
            volatile_messages: messages.len() - lasting,
            messages,
            tools: self.tools.clone(),
            thinking: agent.options.thinking,
            thinking_budgets: agent.options.thinking_budgets,
            session_id: Some(agent.session_id.clone().unwrap_or_else(|| invocation.thread().id().to_owned())),
            raw_events: agent.options.raw_events,
            ..Request::default()
        })
    }

    async fn convert(&self, mut context: Vec<ContextMessage>) -> Result<Vec<Arc<Message>>, Halt> {
        for hooks in &self.agent.hooks {
            hooks.convert_to_llm(self.invocation, &mut context).await?;
        }
        let for_model = |message| if let ContextMessage::Model(message) = message { Some(message) } else { None };
        Ok(context.into_iter().filter_map(for_model).collect())
    }

    fn check_turns(&self, steps: &Steps<'_>) -> Result<(), AgentError> {
        let limit = self.agent.limits.turns;
        if steps.open().turn.number < limit {
            return Ok(());
        }
        let message = format!("the invocation reached its limit of {limit} turns; continue it, or raise limits.turns");
        Err(AgentError::Timeout { message, operation: Some("turns".into()), limit_ms: None })
    }
}
