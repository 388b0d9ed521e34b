//! A batch of tool calls: checking them in order, running them, and giving each exactly one result.

use std::panic::AssertUnwindSafe;

use fascicle_wire::payload::{RequestedCall, ToolExecution, ToolStatus};
use futures_util::FutureExt;
use serde_json::Value;
use tokio::task::JoinSet;

use super::Loop;
use crate::thread::attachment_bytes;
use crate::{BoxError, Halt, Tool, ToolContext, ToolOutput, clip};

/// A call that has no result yet.
struct Pending {
    index: usize,
    asked: RequestedCall,
    /// An earlier actor had started it.
    is_lost: bool,
}

/// What the checks made of a call.
enum Verdict {
    Run(Box<Ready>),
    /// The error result that the model sees.
    Refuse(String),
    Unknown,
}

struct Ready {
    tool: Tool,
    arguments: Value,
    call: ToolContext,
}

impl Loop<'_> {
    pub(super) async fn call_tools(&self) -> Result<(), Halt> {
        let is_sequential = |name: &str| self.tool(name).is_some_and(|tool| tool.sequential);
        let (message, pending, is_sequential) = self.invocation.step(|steps| {
            let turn = &steps.open().turn;
            let calls = turn.calls.iter().enumerate().filter(|(_, call)| call.result.is_none());
            let pending: Vec<_> =
                calls.map(|(index, call)| Pending { index, asked: call.asked.clone(), is_lost: call.lost }).collect();
            let is_sequential = self.agent.options.tool_execution == ToolExecution::Sequential
                || turn.calls.iter().any(|call| is_sequential(&call.asked.tool));
            (turn.message.unwrap_or_default(), pending, is_sequential)
        })?;
        for together in pending.chunks(if is_sequential { 1 } else { usize::MAX }) {
            self.call_together(message, together, is_sequential).await?;
        }
        Ok(())
    }

    async fn call_together(&self, message: u64, calls: &[Pending], is_sequential: bool) -> Result<(), Halt> {
        let invocation = self.invocation;
        // No intent is logged until every check has passed: a check can wait for a person, and a call that a restart
        // finds waiting must not be taken for one that ran.
        let mut verdicts = Vec::new();
        for call in calls {
            verdicts.push((call.index, invocation.unless_cancelled(self.check(message, call)).await?));
        }
        let mut ready = Vec::new();
        invocation.step(|steps| {
            for (index, verdict) in verdicts {
                match verdict {
                    Verdict::Unknown => steps.finish_lost_call(index, is_sequential),
                    Verdict::Refuse(reason) => {
                        steps.finish_call(
                            index,
                            self.bounded(ToolOutput::error(reason)),
                            ToolStatus::Failed,
                            is_sequential,
                        );
                    }
                    Verdict::Run(call) => {
                        steps.start_call(index);
                        ready.push(call.run().map(move |output| (index, output)));
                    }
                }
            }
        })?;
        if ready.is_empty() {
            return Ok(());
        }
        invocation.ready_for_effect().await?;
        // Tasks of their own, so that a tool that computes delays neither the others nor a cancel.
        let mut running: JoinSet<_> = ready.into_iter().collect();
        while let Some(joined) = running.join_next().await {
            let (index, Some(output)) = joined.map_err(Halt::failed)? else { continue };
            let output = self.bounded(output);
            let status = match (output.is_error, invocation.is_cancelled()) {
                (false, _) => ToolStatus::Completed,
                (true, false) => ToolStatus::Failed,
                (true, true) => ToolStatus::Cancelled,
            };
            invocation.step(|steps| steps.finish_call(index, output, status, is_sequential))?;
        }
        if invocation.is_cancelled() { Err(Halt::Cancelled) } else { Ok(()) }
    }

    fn tool(&self, name: &str) -> Option<&Tool> {
        self.agent.tools.iter().find(|tool| tool.name() == name)
    }

    async fn check(&self, message: u64, pending: &Pending) -> Verdict {
        let tool = self.tool(&pending.asked.tool);
        if pending.is_lost && !tool.is_some_and(|tool| tool.idempotent) {
            return Verdict::Unknown;
        }
        match catching(self.admit(message, pending, tool)).await {
            Ok(ready) => Verdict::Run(Box::new(ready)),
            Err(error) => Verdict::Refuse(error.to_string()),
        }
    }

    async fn admit(&self, message: u64, pending: &Pending, tool: Option<&Tool>) -> Result<Ready, BoxError> {
        let RequestedCall { call_id, tool: name, arguments, fault } = &pending.asked;
        if let Some(fault) = fault {
            return Err(fault.clone().into());
        }
        let tool = tool.ok_or_else(|| self.no_such_tool(name))?;
        let mut arguments = arguments.decode()?;
        tool.validate(&arguments)?;
        let (invocation, place) = (self.invocation.clone(), (message, pending.index));
        let call = ToolContext { invocation, call_id: call_id.clone(), tool: name.clone(), place };
        for hooks in &self.agent.hooks {
            hooks.before_tool_call(&call, &mut arguments).await?;
        }
        tool.handler.prepare(&arguments, &call).await?;
        Ok(Ready { tool: tool.clone(), arguments, call })
    }

    fn no_such_tool(&self, name: &str) -> String {
        let names: Vec<_> = self.agent.tools.iter().map(Tool::name).collect();
        match &names[..] {
            [] => format!("There is no tool named {name:?}, nor any other."),
            names => format!("There is no tool named {name:?}. The tools are: {}.", names.join(", ")),
        }
    }

    fn bounded(&self, output: ToolOutput) -> ToolOutput {
        let content = clip(output.content, self.agent.limits.tool_result_bytes);
        let details = output.details.as_ref().map_or(0, |details| details.as_str().len());
        let bytes = content.len() + details + attachment_bytes(Some(&output.attachments));
        match self.invocation.thread().check_size("The call ran, but its result", bytes) {
            Ok(()) => ToolOutput { content, ..output },
            Err(fault) => ToolOutput::error(fault),
        }
    }
}

impl Ready {
    /// `None` if it was cancelled, and did not return within its grace.
    async fn run(self: Box<Self>) -> Option<ToolOutput> {
        let Self { tool, arguments, call } = *self;
        let agent = call.invocation.agent();
        let work = async {
            let output = catching(tool.handler.run(arguments.clone(), call.clone())).await;
            let mut output = output.unwrap_or_else(ToolOutput::error);
            for hooks in &agent.hooks {
                if let Err(error) = catching(hooks.after_tool_call(&call, &arguments, &mut output)).await {
                    output = ToolOutput::error(error);
                }
            }
            output
        };
        let overdue = async {
            call.cancelled().await;
            tokio::time::sleep(tool.cancel_grace).await;
        };
        tokio::select! {
            output = work => Some(output),
            () = overdue => None,
        }
    }
}

/// Turns a panic into an error.
async fn catching<T>(work: impl Future<Output = Result<T, BoxError>>) -> Result<T, BoxError> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<&str>().copied().or_else(|| Some(panic.downcast_ref::<String>()?));
        Err(format!("The tool panicked: {}", message.unwrap_or("no message")).into())
    })
}
