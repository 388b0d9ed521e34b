//! A command: one piece of shell or TypeScript, with its verdicts, its time limit and its entries.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fascicle_capsule::policy::{Action, Verdict};
use fascicle_capsule::{Secrets, Stream};
use fascicle_wire::payload::{
    AgentError, CapsuleCall, CapsuleCalls, CapsuleDenied, CapsuleOutput, CapsuleStdin, Lang, ProcDenied, command_id,
};
use fascicle_wire::{Json, Payload};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;

use super::escalation::escalation_id;
use super::recorder::Recorder;
use super::session::Kit;
use super::{Escalation, digest, supervised, text};
use crate::council::Failure;
use crate::journal::now_ms;
use crate::{Change, DEFAULT_PATHWAY, Invocation, ToolContext, clip, random_id};

const MAX_TRACED_CALLS: usize = 1000;
const TRACED_VALUE_BYTES: usize = 4096;

/// How long a cancelled command has to stop its code and hand in what it printed.
pub(super) const CANCEL_GRACE: Duration = Duration::from_secs(5);

/// What a handler of host calls knows of the code that calls it.
pub struct Command {
    pub(super) kit: Kit,
    pub(super) secrets: Secrets,
    /// The call of a tool that it serves, if any.
    pub(super) tool: Option<ToolContext>,
    invocation: Invocation,
    id: String,
    /// Logged before its first other entry. A hook that prints and does nothing leaves no trace.
    opening: Mutex<Option<CapsuleStdin>>,
    pub(super) recorder: Mutex<Recorder>,
    calls: Mutex<Vec<CapsuleCall>>,
    pauses: watch::Sender<usize>,
    is_overdue: AtomicBool,
}

/// Why a command was cut short.
pub(super) enum Cut {
    Cancelled,
    Overdue(Duration),
}

/// While it is held, the command's time does not run.
pub struct Pause<'a>(&'a watch::Sender<usize>);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|pauses| *pauses -= 1);
    }
}

impl Command {
    pub(super) fn new(
        kit: &Kit,
        invocation: &Invocation,
        tool: Option<&ToolContext>,
        lang: Lang,
        code: &str,
    ) -> Arc<Self> {
        let id = command_id(&tool.map_or_else(random_id, ToolContext::key), tool.map(|tool| &*tool.call_id));
        let (secrets, settings) = (kit.folder.secrets(), &kit.folder.config.capsule);
        Arc::new(Self {
            opening: Mutex::new(Some(CapsuleStdin {
                command_id: id.clone(),
                lang,
                code: secrets.mask(code),
                cwd: None,
            })),
            recorder: Mutex::new(Recorder::new(&secrets, settings.output_bytes, settings.result_bytes)),
            kit: kit.clone(),
            secrets,
            tool: tool.cloned(),
            invocation: invocation.clone(),
            id,
            calls: Mutex::default(),
            pauses: watch::Sender::new(0),
            is_overdue: AtomicBool::new(false),
        })
    }

    /// The `commandId` of its entries.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn invocation(&self) -> &Invocation {
        &self.invocation
    }

    /// Replaces the agent's secrets in a text that is to be logged.
    pub fn mask(&self, text: &str) -> String {
        self.secrets.mask(text)
    }

    /// Writes in the command's invocation, after its `capsule:stdin`.
    pub async fn write(&self, change: impl Into<Change>) -> Result<u64, String> {
        let mut change = change.into();
        let opening = self.opening.lock().take();
        change.entries.splice(..0, opening.map(|opening| Payload::CapsuleStdin(opening).into()));
        self.invocation.write(change).await.map_err(text)
    }

    pub(super) async fn begin(&self, cwd: PathBuf) -> Result<(), String> {
        self.opening.lock().iter_mut().for_each(|opening| opening.cwd = Some(cwd.display().to_string()));
        self.write(Change::default()).await.map(drop)
    }

    /// Stops the clock, for a wait that has limits of its own.
    pub fn pause(&self) -> Pause<'_> {
        self.pauses.send_modify(|pauses| *pauses += 1);
        Pause(&self.pauses)
    }

    /// Resolves when the command must end.
    pub(super) async fn cut(&self) -> Cut {
        let limit = self.kit.command_time();
        let overdue = async {
            let (mut pauses, mut left) = (self.pauses.subscribe(), limit);
            loop {
                drop(pauses.wait_for(|pauses| *pauses == 0).await);
                let since = Instant::now();
                if tokio::time::timeout(left, pauses.wait_for(|pauses| *pauses > 0)).await.is_err() {
                    return Cut::Overdue(limit);
                }
                left = left.saturating_sub(since.elapsed());
            }
        };
        self.invocation.unless_cancelled(overdue).await.unwrap_or(Cut::Cancelled)
    }

    /// Words for the model. A time limit is also logged as the capsule's error.
    pub(super) async fn explain(&self, cut: Cut) -> String {
        match cut {
            Cut::Cancelled => "the command was cancelled".to_owned(),
            Cut::Overdue(limit) => {
                self.is_overdue.store(true, Ordering::Relaxed);
                self.fail(format!("the command passed its time limit of {limit:?} and was stopped")).await
            }
        }
    }

    /// Logs an error of the kind `capsule:error`, and gives its message back.
    pub(super) async fn fail(&self, message: String) -> String {
        let error = AgentError::Capsule { message: self.mask(&message), command_id: Some(self.id.clone()) };
        // The invocation may have ended, and then nobody reads the message either.
        let _ = self.write(Payload::AgentError(error)).await;
        message
    }

    /// Says how many bytes entered the log.
    pub(super) async fn print(&self, stream: Stream, text: &str) -> usize {
        let Some(data) = self.recorder.lock().push(stream, text) else { return 0 };
        let bytes = data.len();
        let _ = self.write(self.output(stream, data)).await;
        bytes
    }

    fn output(&self, stream: Stream, data: String) -> Payload {
        let output = CapsuleOutput { command_id: self.id.clone(), data };
        if stream == Stream::Stdout { Payload::CapsuleStdout(output) } else { Payload::CapsuleStderr(output) }
    }

    /// Runs `work` as a Command actor under the invocation's Pathway, then closes what it left open.
    pub(super) async fn perform<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl Future<Output = Result<T, String>> + Send + 'static,
    ) -> Result<T, String> {
        let pathway = self.invocation.thread().pathway_actor(self.invocation.id()).ok_or("the invocation has ended")?;
        let started = Instant::now();
        let result = match supervised::run(pathway, work).await {
            Some(result) => result,
            None => Err(self.fail("the command's actor failed".to_owned()).await),
        };
        let rest = self.recorder.lock().finish();
        let mut entries: Vec<_> = rest.into_iter().map(|(stream, data)| self.output(stream, data).into()).collect();
        let calls = std::mem::take(&mut *self.calls.lock());
        if !calls.is_empty() {
            entries.push(Payload::CapsuleCalls(CapsuleCalls { command_id: self.id.clone(), calls }).into());
        }
        self.kit.session.cancel_escalations(|asked| asked.command_id == self.id, "its command ended").await;
        if !entries.is_empty() {
            self.write(Change { entries, notes: Vec::new() }).await?;
        }
        result.map_err(|error| {
            self.complain(started.elapsed());
            self.mask(&error)
        })
    }

    /// Tells the thread's Council group, if it has one, that a command of the model's went wrong.
    fn complain(&self, duration: Duration) {
        let (Some(tool), Ok(seat)) = (&self.tool, self.invocation.seat(&self.id)) else { return };
        let failure = Failure { timed_out: self.is_overdue.load(Ordering::Relaxed), duration, after: tool.place.0 };
        if !self.invocation.is_cancelled()
            && let Err(fault) = seat.complain(&failure)
        {
            tracing::debug!(command = self.id, %fault, "no complaint was filed");
        }
    }

    /// Runs `work` and lists it in the command's `capsule:calls`, even if it never returns.
    pub async fn trace(
        &self,
        [module, function]: [&str; 2],
        args: &[Value],
        work: impl Future<Output = Result<Value, String>>,
    ) -> Result<Value, String> {
        let place = {
            let mut calls = self.calls.lock();
            let (place, mut call) = (calls.len(), CapsuleCall::default());
            (call.module, call.r#fn) = (module.to_owned(), function.to_owned());
            if place < MAX_TRACED_CALLS {
                call.args = args.iter().take(16).map(|argument| self.traced(argument)).collect();
                calls.push(CapsuleCall { error: Some("the command ended before this call did".into()), ..call });
            } else if place == MAX_TRACED_CALLS {
                calls.push(CapsuleCall {
                    error: Some("the trace is cut here: there were too many calls".into()),
                    ..call
                });
            }
            place
        };
        let started = Instant::now();
        let result = work.await;
        if let Some(call) = self.calls.lock().get_mut(place).filter(|_| place < MAX_TRACED_CALLS) {
            call.duration_ms = started.elapsed().as_millis() as u64;
            call.result = result.as_ref().ok().map(|value| self.traced(value));
            call.error = result.as_ref().err().map(|error| clip(self.mask(error), TRACED_VALUE_BYTES));
        }
        result
    }

    /// A large value becomes the start and the end of its JSON, as a string.
    fn traced(&self, value: &Value) -> Json {
        let json = self.masked(value);
        if json.as_str().len() <= TRACED_VALUE_BYTES {
            return json;
        }
        Json::of(&clip(json.as_str().to_owned(), TRACED_VALUE_BYTES)).unwrap_or_default()
    }

    fn masked(&self, value: &Value) -> Json {
        Json::of(&self.secrets.mask_json(value)).unwrap_or_default()
    }

    /// Judges a call by the policy, waiting for a person if it must, and logs a refusal. When it returns `Ok`, the
    /// command is in the log and this node is sure to be the thread's owner, so an effect may start.
    pub async fn permit(&self, action: Action<'_>, call: [&str; 2], args: &[Value]) -> Result<(), String> {
        self.judge(action, call, args, None).await?;
        self.ready().await
    }

    pub(super) async fn ready(&self) -> Result<(), String> {
        // The call of a tool is an intent that has committed already.
        if self.tool.is_some() && self.opening.lock().is_none() && self.has_lease() {
            return Ok(());
        }
        self.write(Change::default()).await?;
        self.invocation.ready_for_effect().await.map_err(|_| "the command was cancelled".to_owned())
    }

    fn has_lease(&self) -> bool {
        let thread = self.invocation.thread();
        thread.journal().lease_remaining(thread.shard()).is_some_and(|left| !left.is_zero())
    }

    /// For the call of a tool itself, before it starts.
    pub(super) async fn admit(&self, action: Action<'_>, call: [&str; 2], args: &[Value]) -> Result<(), String> {
        match self.decide(action, call, args, true).await {
            Ok(()) => Ok(()),
            Err(reason) => Err(self.mask(&self.fail(self.refuse(action, call, args, None, reason).await).await)),
        }
    }

    pub(super) async fn judge(
        &self,
        action: Action<'_>,
        call: [&str; 2],
        args: &[Value],
        proc_id: Option<&str>,
    ) -> Result<(), String> {
        match self.decide(action, call, args, false).await {
            Ok(()) => Ok(()),
            Err(reason) => Err(self.refuse(action, call, args, proc_id, reason).await),
        }
    }

    async fn decide(&self, action: Action<'_>, call: [&str; 2], args: &[Value], is_ahead: bool) -> Result<(), String> {
        let Self { invocation, kit, .. } = self;
        let rule = match invocation.agent().permissions().judge(action) {
            Verdict::Allow => return Ok(()),
            Verdict::Deny { reason } => return Err(reason),
            Verdict::Escalate { rule } => self.mask(&rule),
        };
        // The same call with the same arguments has the same id after a restart, and no other call has it.
        let mut key = random_id();
        if is_ahead {
            key = digest([self.id.as_bytes(), call.join(".").as_bytes(), Value::from(args).to_string().as_bytes()]);
            key.truncate(12);
        } else {
            self.write(Change::default()).await?;
        }
        let (thread, created_ms) = (invocation.thread().id(), now_ms());
        let asked = Escalation {
            escalation_id: escalation_id(thread, &key),
            thread_id: thread.to_owned(),
            agent: kit.folder.config.name.clone(),
            invocation_id: invocation.id().to_owned(),
            command_id: self.id.clone(),
            module: call[0].to_owned(),
            r#fn: call[1].to_owned(),
            args: args.iter().map(|argument| self.masked(argument)).collect(),
            rule,
            created_ms,
            expires_ms: created_ms + (kit.folder.config.capsule.escalation_s * 1000.0) as u64,
            durable: is_ahead && !invocation.is_nested() && invocation.pathway() == DEFAULT_PATHWAY,
        };
        let _waiting = self.pause();
        let decision = kit.session.escalate(invocation, asked).await.map_err(text)?;
        invocation.thread().committed().await.map_err(text)?;
        match (decision.allow, decision.reason) {
            (true, _) => Ok(()),
            (false, Some(reason)) => Err(format!("it needed approval and did not get it: {reason}")),
            (false, None) => Err("it needed approval and did not get it".to_owned()),
        }
    }

    async fn refuse(
        &self,
        action: Action<'_>,
        call: [&str; 2],
        args: &[Value],
        proc_id: Option<&str>,
        why: String,
    ) -> String {
        let error = format!("denied by policy: {why}");
        let entry = match action {
            Action::Proc(line) => Payload::ProcDenied(ProcDenied {
                proc_id: proc_id.map_or_else(|| format!("proc_{}", random_id()), str::to_owned),
                command: self.mask(line),
                error: self.mask(&error),
            }),
            _ => Payload::CapsuleDenied(CapsuleDenied {
                command_id: self.id.clone(),
                module: call[0].to_owned(),
                r#fn: call[1].to_owned(),
                args: args.iter().map(|argument| self.traced(argument)).collect(),
            }),
        };
        let _ = self.write(entry).await;
        error
    }
}
