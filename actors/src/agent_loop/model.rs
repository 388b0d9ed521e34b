//! One model call: its attempts, their deltas and their bills.

use std::pin::pin;
use std::time::{Duration, Instant};

use fascicle_engine::{Answer, Assistant, EngineError, ErrorKind, Event, Request, RetryPolicy, Usage, nano_usd};
use fascicle_wire::payload::{AgentError, Billing, EngineRetry, ModelRaw, ModelStart};
use fascicle_wire::{Json, Kind, Payload};
use futures_util::StreamExt;

use super::Loop;
use crate::billing::billing;
use crate::thread::{ABORTED, AttemptEnd, FAILED, Steps};
use crate::{Halt, clip};

const ERROR_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Answer,
    /// A summary, which is not streamed.
    Compaction,
}

pub(super) enum Failure {
    Halt(Halt),
    /// No further attempt would help.
    Engine(EngineError),
}

impl<T: Into<Halt>> From<T> for Failure {
    fn from(halt: T) -> Self {
        Self::Halt(halt.into())
    }
}

/// What an attempt has received.
#[derive(Default)]
struct Received {
    answer: Answer,
    /// The provider took the request, and so charges for it.
    is_connected: bool,
    bytes: usize,
}

impl Loop<'_> {
    pub(super) async fn call_model(&self, mut request: Request, purpose: Purpose) -> Result<Assistant, Failure> {
        let invocation = self.invocation;
        let policy = RetryPolicy { max_attempts: self.agent.limits.attempts, ..self.agent.retry };
        let mut attempt =
            invocation.step(|steps| if purpose == Purpose::Answer { steps.open().turn.attempts } else { 0 })?;
        loop {
            attempt += 1;
            self.check_budgets()?;
            for hooks in &self.agent.hooks {
                let key = invocation.unless_cancelled(hooks.get_api_key(invocation, self.engine.provider())).await??;
                request.api_key = key.or(request.api_key);
            }
            let start = ModelStart {
                attempt,
                provider: Some(self.engine.provider().into()),
                model: Some(self.model().into()),
                compaction: (purpose == Purpose::Compaction).then_some(true),
            };
            invocation.step(|steps| steps.log(Payload::ModelStart(start)))?;

            let (started, mut received) = (Instant::now(), Received::default());
            let outcome = self.stream(&request, purpose, &mut received).await;
            let billing = Some(self.bill(&request, &received, started.elapsed()));
            let error = match outcome {
                Ok(reason) => {
                    let mut answer = received.answer.message;
                    if purpose == Purpose::Compaction {
                        (answer.calls, answer.opaque) = Default::default();
                    }
                    invocation.step(|steps| steps.end_attempt(AttemptEnd::answered(reason, &answer, billing)))?;
                    return Ok(answer);
                }
                Err(Failure::Halt(halt)) => {
                    invocation.step(|steps| {
                        steps.end_attempt(AttemptEnd { stop_reason: ABORTED, billing, ..AttemptEnd::default() })
                    })?;
                    return Err(halt.into());
                }
                Err(Failure::Engine(error)) => EngineError { message: clip(error.message, ERROR_BYTES), ..error },
            };
            let delay = policy.delay(attempt, &error);
            invocation.step(|steps| {
                let (stop_reason, is_retried) = (FAILED, delay.is_some());
                let end = AttemptEnd {
                    stop_reason,
                    error: Some(error.message.clone()),
                    is_retried,
                    is_unreachable: error.kind == ErrorKind::Connection,
                    billing,
                    ..AttemptEnd::default()
                };
                let discards = steps.end_attempt(end);
                if let Some(delay) = delay {
                    self.log_retry(steps, attempt, error.status, delay, discards);
                }
            })?;
            invocation.unless_cancelled(tokio::time::sleep(delay.ok_or(Failure::Engine(error))?)).await?;
        }
    }

    /// Reads one attempt to its end. Returning drops the stream, which closes the provider's request.
    async fn stream(
        &self,
        request: &Request,
        purpose: Purpose,
        received: &mut Received,
    ) -> Result<fascicle_engine::StopReason, Failure> {
        let invocation = self.invocation;
        invocation.ready_for_effect().await?;
        let [text_id, thinking_id] = invocation.step(|steps| steps.delta_ids())?;
        let mut events = self.engine.stream(request.clone());
        let mut cancelled = pin!(invocation.cancelled());
        loop {
            let event = tokio::select! {
                biased;
                () = &mut cancelled => return Err(Halt::Cancelled.into()),
                event = events.next() => event.unwrap_or_else(|| Err(EngineError::cut())).map_err(Failure::Engine)?,
            };
            received.push(&event, |bytes| invocation.thread().check_size("the answer", bytes))?;
            let is_behind = invocation.step(|steps| {
                match &event {
                    Event::Text(text) | Event::Thinking(text) if text.is_empty() || purpose != Purpose::Answer => {}
                    Event::Text(text) => steps.delta(Kind::MessageDelta, &text_id, text),
                    Event::Thinking(text) => steps.delta(Kind::ThinkingDelta, &thinking_id, text),
                    Event::Raw(raw) => {
                        let event = Json::parse(raw).or_else(|_| Json::of(raw)).unwrap_or_default();
                        steps.log(Payload::ModelRaw(ModelRaw { event }));
                    }
                    _ => {}
                }
                steps.is_behind()
            })?;
            if let Some(reason) = received.answer.stop_reason {
                return Ok(reason);
            }
            if is_behind {
                invocation.unless_cancelled(invocation.thread().committed()).await??;
            }
            // An engine that is always ready must not keep other tasks, or its own deltas, waiting.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Prices an attempt, and charges the budgets.
    fn bill(&self, request: &Request, received: &Received, duration: Duration) -> Billing {
        let usage = if received.is_connected { Usage::settle(request, &received.answer) } else { Usage::default() };
        let billing = billing(self.engine.bill(request.model.as_deref(), usage), duration.as_millis() as u64);
        self.charge(&billing);
        billing
    }

    fn charge(&self, billing: &Billing) {
        self.agent.budgets.iter().for_each(|budget| budget.charge(nano_usd(billing.cost.total)));
    }

    fn check_budgets(&self) -> Result<(), AgentError> {
        let refuse = |message| Err(AgentError::Balance { message, top_up_url: String::new() });
        match self.agent.budgets.iter().find(|budget| budget.is_spent()) {
            Some(spent) => refuse(format!("the budget of ${} is spent", spent.limit_usd())),
            // Its calls would count as free, and the budget would never stop them.
            None if !self.agent.budgets.is_empty() && self.engine.cost(self.model(), &Usage::default()).is_none() => {
                refuse(format!("{} has no known price, so no budget can hold; give the engine a price", self.model()))
            }
            None => Ok(()),
        }
    }

    /// After a crash: bills the attempt that was streaming, and tells readers to drop its text.
    pub(super) fn discard_lost_attempt(&self) -> Result<(), Halt> {
        self.invocation.step(|steps| {
            let Some(attempt) = steps.open().turn.attempt.as_ref().map(|attempt| attempt.start.attempt) else { return };
            let billing = steps.estimate_attempt(Some(self.agent)).inspect(|billing| self.charge(billing));
            let error = Some("the node stopped during this call".into());
            let discards = steps.end_attempt(AttemptEnd {
                stop_reason: FAILED,
                error,
                is_retried: true,
                billing,
                ..AttemptEnd::default()
            });
            self.log_retry(steps, attempt, None, Duration::ZERO, discards);
        })
    }

    pub(super) fn log_retry(
        &self,
        steps: &mut Steps<'_>,
        attempt: u32,
        status: Option<u16>,
        delay: Duration,
        discards: Vec<String>,
    ) {
        steps.log(Payload::EngineRetry(EngineRetry {
            engine: self.agent.engine.clone(),
            attempt,
            // A crash or an overflow earns another attempt even after the last.
            max_attempts: self.agent.limits.attempts.max(attempt + 1),
            delay_ms: delay.as_millis() as u64,
            status,
            discards: Some(discards),
        }));
    }

    pub(super) fn model(&self) -> &str {
        self.agent.model.as_deref().unwrap_or_else(|| self.engine.model())
    }

    pub(super) fn halt(&self, failure: Failure) -> Halt {
        match failure {
            Failure::Halt(halt) => halt,
            Failure::Engine(EngineError { kind, message, .. }) => AgentError::Engine {
                message,
                code: Some(kind.as_str().into()),
                engine: Some(self.agent.engine.clone()),
            }
            .into(),
        }
    }
}

impl Received {
    fn push(
        &mut self,
        event: &Event,
        check_size: impl Fn(usize) -> Result<(), fascicle_wire::Fault>,
    ) -> Result<(), Failure> {
        self.is_connected = true;
        self.bytes += match event {
            Event::Text(text) | Event::Thinking(text) => text.len(),
            Event::ToolCall(call) => call.id.len() + call.name.len() + call.arguments.len(),
            _ => 0,
        };
        check_size(self.bytes)
            .map_err(|fault| Failure::Engine(EngineError::new(ErrorKind::TooLarge, fault.message)))?;
        self.answer.push(event);
        Ok(())
    }
}
