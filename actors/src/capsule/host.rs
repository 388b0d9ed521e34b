//! Runs TypeScript for a command, and answers the calls that it makes to the node.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Poll;

use async_trait::async_trait;
use fascicle_capsule::policy::{Action, Permissions};
use fascicle_capsule::{Call, Job, Reply, Role, Run, RunEvent};
use fascicle_wire::Json;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::task::JoinSet;

use super::live::Live;
use super::{Command, axon, fetch, proc, servers, text};

/// Answers the calls of one global, such as `council`, which a prelude file makes with `call` or `stream`.
#[async_trait]
pub trait HostCalls: Send + Sync {
    /// `method` is what follows the dot. Send the items of a stream with `reply`. An error is thrown in the code.
    ///
    /// The future is dropped when the code stops reading, and when its command ends.
    async fn call(
        &self,
        command: &Arc<Command>,
        method: &str,
        args: Vec<Value>,
        reply: &Reply,
    ) -> Result<Value, String>;

    /// Lines for the description of the `typescript` tool, if the policy leaves the model any use for this global.
    fn describe(&self, _permissions: &Permissions) -> Option<String> {
        None
    }
}

/// A call's arguments as a tuple.
pub fn arguments<T: DeserializeOwned>(args: Vec<Value>) -> Result<T, String> {
    serde_json::from_value(args.into()).map_err(|error| format!("bad arguments: {error}"))
}

impl Command {
    /// Runs a job to its end, or until the command is cut short.
    pub(super) async fn run_job(
        self: &Arc<Self>,
        live: &Arc<Live>,
        role: Role,
        job: Job,
        cwd: &Path,
    ) -> Result<Value, String> {
        let worker = live.worker(role).await?;
        let mut run = worker.run(job, cwd).await;
        let result = tokio::select! {
            result = self.drive(live, &mut run) => result,
            cut = self.cut() => {
                let (output, account) = run.abort().await;
                for (stream, text) in output {
                    self.print(stream, &text).await;
                }
                let place = account.strip_prefix("InternalError: interrupted").filter(|_| worker.is_alive());
                // For a loop, the interpreter gives the last position before its head.
                let place = place.filter(|place| !place.is_empty()).map(|place| format!(", at or just after:{place}"));
                Err(self.explain(cut).await + &place.unwrap_or_default())
            }
        };
        match result {
            Err(error) if !worker.is_alive() => Err(self.fail(format!("{error}\nIts variables are gone.")).await),
            result => result,
        }
    }

    /// Runs a job of the author's as a command of its own.
    pub(super) async fn run_author(self: &Arc<Self>, job: Job) -> Result<Value, String> {
        let command = self.clone();
        let work = async move {
            let live = command.kit.enter(command.invocation()).await?;
            command.run_job(&live, Role::Author, job, &live.capsule.config().workspace).await
        };
        self.perform(work).await
    }

    /// Boxed because a call can run a job of its own.
    fn drive<'a>(self: &'a Arc<Self>, live: &'a Arc<Live>, run: &'a mut Run) -> BoxFuture<'a, Result<Value, String>> {
        Box::pin(async move {
            let mut calls = JoinSet::new();
            loop {
                match run.next().await {
                    RunEvent::Output(stream, text) => _ = self.print(stream, &text).await,
                    RunEvent::Done(result) => return result,
                    RunEvent::Call(call) => {
                        // Each call takes its first step here, so that writes to a process keep their order.
                        let mut answer = self.clone().answer(live.clone(), call).boxed();
                        if futures_util::poll!(&mut answer) == Poll::Pending {
                            calls.spawn(answer);
                        }
                        while calls.try_join_next().is_some() {}
                    }
                }
            }
        })
    }

    async fn answer(self: Arc<Self>, live: Arc<Live>, Call { method, args, reply }: Call) {
        if method == "process.spawn" {
            return proc::spawn(&self, &live, args, reply).await;
        }
        let result = tokio::select! {
            result = self.dispatch(&live, &method, args, &reply) => result,
            () = reply.abandoned() => return,
        };
        reply.finish(result);
    }

    async fn dispatch(
        self: &Arc<Self>,
        live: &Arc<Live>,
        method: &str,
        args: Vec<Value>,
        reply: &Reply,
    ) -> Result<Value, String> {
        match method.split_once('.').unwrap_or((method, "")) {
            ("process", "run") => proc::run(self, live, args).await,
            ("process", "kill" | "stdin") => self.kit.session.procs.signal(args),
            ("process", "chdir") => {
                let (cwd,): (PathBuf,) = arguments(args)?;
                live.shell.lock().await.set_cwd(cwd);
                Ok(Value::Null)
            }
            ("tool", "call") => self.call_module(live, args).await,
            ("tool", "update") => self.report_progress(args).await,
            ("mcp", "call") => servers::call(self, args).await,
            ("fetch", _) => fetch::fetch(self, args).await,
            ("axon", method) => axon::axon(self, method, args, reply).await,
            ("engine", method) => axon::engine(self, method, args, reply).await,
            (global, method) => match self.kit.session.capsules.options.hosts.get(global) {
                Some(host) => host.call(self, method, args, reply).await,
                None => Err(format!("{global} is not available on this node")),
            },
        }
    }

    async fn call_module(self: &Arc<Self>, live: &Arc<Live>, args: Vec<Value>) -> Result<Value, String> {
        let (module, function, args): (String, String, Vec<Value>) = arguments(args)?;
        let source = self.kit.find_function(&module, &function, &args).await?;
        let call = [module.as_str(), function.as_str()];
        let work = async {
            self.permit(Action::Tool { module: &module, function: &function }, call, &args).await?;
            let job = Job::Call { source, export: function.clone(), args: args.clone() };
            let (worker, cwd) = (live.worker(Role::Author).await?, live.cwd().await);
            self.drive(live, &mut worker.run(job, &cwd).await).await
        };
        self.trace(call, &args, work).await
    }

    async fn report_progress(&self, args: Vec<Value>) -> Result<Value, String> {
        let (progress,): (Value,) = arguments(args)?;
        match (&self.tool, self.secrets.mask_json(&progress)) {
            (Some(tool), Value::String(content)) => tool.update(content, None).await,
            (Some(tool), details) => tool.update("", Some(Json::of(&details).map_err(text)?)).await,
            (None, _) => {}
        }
        Ok(Value::Null)
    }
}
