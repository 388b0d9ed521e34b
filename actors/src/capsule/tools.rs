//! What the model calls: `shell`, `typescript`, and each export that has a schema.

use std::fmt::Write;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use fascicle_capsule::policy::{Action, Permissions};
use fascicle_capsule::{Export, Job, ProcessEvent, Role, Stream};
use fascicle_engine::ToolSpec;
use fascicle_wire::Fault;
use fascicle_wire::payload::Lang;
use serde_json::{Value, json};

use super::command::CANCEL_GRACE;
use super::live::{InUse, Live};
use super::modules::Modules;
use super::session::Kit;
use super::{Command, servers, text};
use crate::{BoxError, Definition, Tool, ToolContext, ToolHandler, ToolOutput, clip};

pub(super) const BUILT_IN: [&str; 2] = ["shell", "typescript"];

const SHELL: &str = "Runs a POSIX sh command in your workspace and returns its output. \
    The working folder and variables last from one command to the next.";

const TYPESCRIPT: &str = "Runs TypeScript and returns what it prints and its last expression. Top-level await works, \
    and variables last from one command to the next. There are no Node modules.";

const PROCESS: &str = "\
await process.run(line, { cwd?, env?, input? }) gives { ok, exitCode, stdout, stderr, err? } and never throws.
process.spawn(line, { cwd?, env? }) starts a background process, with: await waitFor(textOrRegExp, { timeoutMs? }), \
await exited, stdin(text), stdout(), tail(n), query({ search, context }), kill().";

const RESTARTED: &str = "[The capsule was stopped since your last command. Its files remain, but its variables, \
    working folder and background processes are gone.]\n";

pub(super) fn equip(kit: &Kit, modules: &Modules, agent: &mut Definition) -> Result<(), Fault> {
    let permissions = agent.permissions();
    let of_code = |name: &str, description: String, lang| {
        let parameters =
            json!({ "type": "object", "properties": { "code": { "type": "string" } }, "required": ["code"] });
        let tool =
            Tool::new(ToolSpec { name: name.into(), description, parameters }, CodeTool { kit: kit.clone(), lang })?;
        Ok::<_, Fault>(tool.sequential().cancel_grace(CANCEL_GRACE))
    };
    let mut tools = Vec::new();
    if permissions.offers_commands() {
        tools.push(of_code("shell", SHELL.into(), Lang::Shell)?);
    }
    tools.push(of_code("typescript", describe_typescript(kit, modules, &permissions), Lang::Ts)?);
    for (module, (source, manifest)) in modules {
        for (export, spec) in manifest.exports.iter().filter_map(|export| Some((export, spec(export)?))) {
            let field = |name: &str| export.tool.as_ref().and_then(|tool| tool.get(name));
            let handler = ExportTool { kit: kit.clone(), module: module.clone(), source: source.clone() };
            let mut tool = Tool::new(spec, handler)?.cancel_grace(CANCEL_GRACE);
            tool.sequential = field("executionMode") == Some(&json!("sequential"));
            tool.idempotent = field("idempotent") == Some(&json!(true));
            tools.push(tool);
        }
    }
    // A program that embeds the node keeps its own tool of the same name.
    tools.retain(|tool| agent.tools.iter().all(|own| own.name() != tool.name()));
    agent.tools.extend(tools);
    Ok(())
}

pub(super) fn spec(export: &Export) -> Option<ToolSpec> {
    let mut parameters = export.tool.as_ref()?.get("parameters")?.clone();
    // Several providers refuse it.
    parameters.as_object_mut().map(|schema| schema.shift_remove("$schema"));
    Some(ToolSpec { name: export.name.clone(), description: export.jsdoc.clone().unwrap_or_default(), parameters })
}

fn describe_typescript(kit: &Kit, modules: &Modules, permissions: &Permissions) -> String {
    let mut parts = vec![TYPESCRIPT.to_owned()];
    parts.extend(permissions.offers_commands().then(|| PROCESS.to_owned()));
    parts.extend(kit.session.capsules.options.hosts.values().filter_map(|host| host.describe(permissions)));
    let has_servers = kit.folder.config.mcp.keys().any(|name| permissions.offers_module(name));
    parts.extend(has_servers.then(|| servers::DESCRIPTION.to_owned()));
    let comment = |doc: &Option<String>| doc.as_ref().map(|doc| format!("/** {doc} */\n")).unwrap_or_default();
    for (name, (_, manifest)) in modules {
        let mut part = format!("{}namespace {name} {{ // a global; await every call\n", comment(&manifest.description));
        for export in &manifest.exports {
            let _ = writeln!(part, "{}{}", comment(&export.jsdoc), export.declaration);
        }
        parts.push(part + "}");
    }
    parts.join("\n")
}

struct CodeTool {
    kit: Kit,
    lang: Lang,
}

impl CodeTool {
    fn command<'a>(&self, arguments: &'a Value, call: &ToolContext) -> Result<(Arc<Command>, &'a str), BoxError> {
        let code = arguments["code"].as_str().ok_or("`code` must be a string")?;
        Ok((Command::new(&self.kit, &call.invocation, Some(call), self.lang, code), code))
    }
}

#[async_trait]
impl ToolHandler for CodeTool {
    async fn prepare(&self, arguments: &Value, call: &ToolContext) -> Result<(), BoxError> {
        let (command, code) = self.command(arguments, call)?;
        if self.lang == Lang::Shell {
            command.admit(Action::Proc(code), ["process", "shell"], &[json!(code)]).await?;
        }
        Ok(())
    }

    async fn run(&self, arguments: Value, call: ToolContext) -> Result<ToolOutput, BoxError> {
        let (command, code) = self.command(&arguments, &call)?;
        let (live, notice) = command.enter_for_model().await?;
        let (running, code, lang) = (command.clone(), code.to_owned(), self.lang);
        let work = async move {
            match lang {
                Lang::Shell => running.run_shell(&live, &code).await,
                Lang::Ts => running.run_typescript(&live, code).await,
            }
        };
        let result = command.perform(work).await;
        let mut content = command.recorder.lock().excerpt();
        let (Ok(ending) | Err(ending)) = &result;
        if !ending.is_empty() && !content.is_empty() && !content.ends_with('\n') {
            content.push('\n');
        }
        content += &clip(command.mask(ending), self.kit.folder.config.capsule.result_bytes);
        let content = format!("{notice}{}", if content.is_empty() { "[no output]" } else { &content });
        Ok(ToolOutput { content, is_error: result.is_err(), ..ToolOutput::default() })
    }
}

impl Command {
    /// The capsule, and what the model must know of it. If the workspace was lost, the model hears that instead.
    async fn enter_for_model(&self) -> Result<(InUse, &'static str), String> {
        let live = match self.kit.enter(self.invocation()).await {
            Ok(live) => live,
            Err(error) => return Err(self.fail(error).await),
        };
        let session = &self.kit.session;
        let mut record = session.record().await.map_err(text)?;
        let is_fresh = session.is_fresh.swap(false, Ordering::Relaxed);
        let had_run_commands = std::mem::replace(&mut record.has_run_commands, true);
        if !had_run_commands {
            session.thread.write(record.note()).await.map_err(text)?;
        }
        drop(record);
        session.tell_of_loss().await?;
        Ok((live, if is_fresh && had_run_commands { RESTARTED } else { "" }))
    }

    /// Either way, the text is what follows the output in the tool's result.
    async fn run_shell(&self, live: &Live, code: &str) -> Result<String, String> {
        let mut shell = live.shell.lock().await;
        self.begin(shell.cwd(&live.capsule.config().workspace).to_owned()).await?;
        let mut process = match live.start_shell(&mut shell, code).await {
            Ok(process) => process,
            Err(error) => return Err(self.fail(error).await),
        };
        let (mut limit, mut cut) = (pin!(self.cut()), None);
        let exit = loop {
            tokio::select! {
                event = process.next() => match event {
                    ProcessEvent::Output(stream, text) => {
                        let logged_bytes = self.print(stream, &text).await;
                        let pace = self.recorder.lock().pace(logged_bytes);
                        pace.await;
                    }
                    ProcessEvent::Exit(exit) => break exit,
                },
                why = &mut limit, if cut.is_none() => {
                    cut = Some(why);
                    process.kill();
                }
            }
        };
        shell.finish();
        match (cut, exit.reason) {
            (Some(cut), _) => Err(format!("[{}]", self.explain(cut).await)),
            (None, Some(reason)) => Err(format!("[{}]", self.fail(format!("the command was killed: {reason}")).await)),
            (None, None) if exit.code == 0 => Ok(String::new()),
            (None, None) => Err(format!("[exit code {}]", exit.code)),
        }
    }

    async fn run_typescript(self: &Arc<Self>, live: &Arc<Live>, code: String) -> Result<String, String> {
        let cwd = live.cwd().await;
        self.begin(cwd.clone()).await?;
        let functions = |exports: Vec<Export>| exports.into_iter().filter(|e| e.callable).map(|e| e.name).collect();
        let modules = self.kit.modules().await.map_err(text)?.into_iter();
        let modules = modules.map(|(name, (_, manifest))| (name, functions(manifest.exports))).collect();
        match self.run_job(live, Role::Model, Job::Command { code, modules }, &cwd).await {
            Ok(Value::String(value)) => Ok(value),
            Ok(_) => Ok(String::new()),
            Err(error) => {
                // An error belongs to the output, as it would in a terminal.
                let start = if self.recorder.lock().excerpt().ends_with(|last| last != '\n') { "\n" } else { "" };
                self.print(Stream::Stderr, &format!("{start}{error}\n")).await;
                Err(String::new())
            }
        }
    }
}

struct ExportTool {
    kit: Kit,
    module: String,
    source: String,
}

impl ExportTool {
    fn command(&self, arguments: &Value, call: &ToolContext) -> Arc<Command> {
        let code = format!("await {}.{}({arguments})", self.module, call.tool);
        Command::new(&self.kit, &call.invocation, Some(call), Lang::Ts, &code)
    }
}

#[async_trait]
impl ToolHandler for ExportTool {
    async fn prepare(&self, arguments: &Value, call: &ToolContext) -> Result<(), BoxError> {
        let (module, function, args) = (self.module.as_str(), call.tool.as_str(), std::slice::from_ref(arguments));
        self.kit.find_function(module, function, args).await?;
        Ok(self.command(arguments, call).admit(Action::Tool { module, function }, [module, function], args).await?)
    }

    async fn run(&self, arguments: Value, call: ToolContext) -> Result<ToolOutput, BoxError> {
        let command = self.command(&arguments, &call);
        let (live, notice) = command.enter_for_model().await?;
        let (running, module, args) = (command.clone(), self.module.clone(), vec![arguments]);
        let job = Job::Call { source: self.source.clone(), export: call.tool.clone(), args: args.clone() };
        let work = async move {
            let cwd = live.cwd().await;
            running.begin(cwd.clone()).await?;
            running.trace([&module, &call.tool], &args, running.run_job(&live, Role::Author, job, &cwd)).await
        };
        let mut output = super::author::tool_output(command.secrets.mask_json(&command.perform(work).await?));
        output.content.insert_str(0, notice);
        Ok(output)
    }
}
