//! The tools of an agent's MCP servers, for the model and for TypeScript. The policy takes each server for a module.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fascicle_capsule::Config;
use fascicle_capsule::policy::{Action, Verdict};
use fascicle_wire::payload::{AgentError, Lang};
use fascicle_wire::{Json, Payload};
use futures_util::future::join_all;
use serde_json::{Map, Value, json};

use super::review;
use super::session::Kit;
use super::{Command, Session, arguments, text};
use crate::mcp::{Catalog, Link, Progress, Server};
use crate::{BoxError, Definition, Halt, Invocation, Tool, ToolContext, ToolHandler, ToolOutput};

pub(super) const DESCRIPTION: &str = "\
await mcp.call(server, tool, args) calls the tool SERVER__TOOL, and gives { content, structured? } or throws.";

/// Where programs can be run from anyway.
const SYSTEM: [&str; 4] = ["/usr", "/bin", "/sbin", "/nix/store"];

pub(super) async fn equip(kit: &Kit, invocation: &Invocation, agent: &mut Definition) -> Result<(), Halt> {
    if kit.folder.config.mcp.is_empty() {
        return Ok(());
    }
    let error = |message| AgentError::Capsule { message, command_id: None };
    for missing in invocation.unless_cancelled(add_tools(kit, agent)).await?.map_err(error)? {
        invocation.write(Payload::AgentError(error(missing))).await?;
    }
    Ok(())
}

/// Gives the errors of the optional servers that it went without.
pub(super) async fn add_tools(kit: &Kit, agent: &mut Definition) -> Result<Vec<String>, String> {
    let (permissions, mut missing) = (agent.permissions(), Vec::new());
    let servers: Vec<_> = kit.folder.config.mcp.iter().filter(|(name, _)| permissions.offers_module(name)).collect();
    let catalogs = join_all(servers.iter().map(|(name, _)| kit.catalog(name))).await;
    for ((module, settings), catalog) in servers.into_iter().zip(catalogs) {
        match catalog {
            Ok(catalog) => {
                review::check_restrictions(&kit.folder, module, catalog.tools.keys())?;
                let is_offered = |(function, tool): &(&String, &Tool)| {
                    !matches!(permissions.judge(Action::Tool { module, function }), Verdict::Deny { .. })
                        && agent.tools.iter().all(|own| own.name() != tool.name())
                };
                let tools: Vec<_> = catalog.tools.iter().filter(is_offered).map(|(_, tool)| tool.clone()).collect();
                agent.tools.extend(tools);
            }
            Err(error) if settings.optional => missing.push(error),
            Err(error) => return Err(error),
        }
    }
    Ok(missing)
}

impl Kit {
    async fn of(invocation: &Invocation) -> Result<Self, String> {
        let session = invocation.thread().extension::<Session>().zip(invocation.agent().folder.clone());
        let (session, folder) = session.ok_or("the thread has stopped")?;
        Ok(Self { code: session.capsules.code(&folder).await?, session, folder })
    }

    /// As the node runs it for no thread in particular.
    fn server(&self, name: &str) -> Result<Server, String> {
        let Self { session, folder, code } = self;
        let (capsule, code) = (&folder.config.capsule, code.dir.as_ref().map(|dir| dir.0.as_path()));
        let (settings, uses_code) = folder.server(name, code)?;
        let base = session.capsules.config(folder);
        let mut readable = [base.readable.clone(), settings.read.clone()].concat();
        let is_granted = |program: &Path| {
            SYSTEM.iter().any(|path| program.starts_with(path)) || readable.iter().any(|path| program.starts_with(path))
        };
        let program = settings.command.as_ref().map(PathBuf::from);
        let program = program.filter(|program| program.is_absolute() && !is_granted(program));
        readable.extend(program);
        let workspace = capsule.workspace.clone().filter(|_| settings.workspace);
        Ok(Server {
            name: name.to_owned(),
            is_workspace_named: workspace.is_some(),
            sandbox: Config {
                workspace: workspace.unwrap_or_default(),
                code: code.filter(|_| uses_code).map(Path::to_owned),
                commands_read_code: true,
                readable,
                env: folder.config.env.set.clone().into_iter().chain(settings.env.clone()).collect(),
                network: settings.network,
                ..base
            },
            secrets: folder.secrets(),
            idle: Duration::from_secs_f64(capsule.idle_s),
            call_time: settings.time_s.map_or_else(|| self.command_time(), Duration::from_secs_f64),
            settings,
        })
    }

    fn node_link(&self, server: Server) -> Arc<Link> {
        self.session.capsules.servers.get(format!("{}/{}", self.folder.config.name, server.name), server)
    }

    fn thread_link(&self, mut server: Server) -> Arc<Link> {
        if server.settings.workspace {
            server.sandbox.workspace = self.workspace();
        }
        self.session.servers.get(server.name.clone(), server)
    }

    /// A thread starts a server of its own only to call it. Until then it has the node's list.
    async fn catalog(&self, name: &str) -> Result<Arc<Catalog>, String> {
        let server = self.server(name)?;
        match self.thread_link(server.clone()).live() {
            Some(connection) => Ok(connection.catalog().await),
            None => self.node_link(server).catalog(&self.session.capsules, self.code.clone()).await,
        }
    }

    async fn call_server<F: Future<Output = ()>>(
        &self,
        [server, tool]: [&str; 2],
        arguments: Map<String, Value>,
        report: impl Fn(Progress) -> F,
    ) -> Result<ToolOutput, String> {
        let (session, server) = (&self.session, self.server(server)?);
        if server.settings.workspace {
            session.claim_workspace(server.is_workspace_named).await.map_err(text)?;
            session.tell_of_loss().await?;
        }
        let thread = (!server.settings.shared).then_some(&session.thread);
        let link = if thread.is_some() { self.thread_link(server) } else { self.node_link(server) };
        let connection = link.connect(&session.capsules, thread, self.code.clone()).await?;
        connection.call(tool, arguments, report).await
    }
}

/// It holds no thread, so that all threads can share one list of tools.
pub(crate) struct ServerTool {
    pub server: String,
    pub tool: String,
}

#[async_trait]
impl ToolHandler for ServerTool {
    async fn prepare(&self, arguments: &Value, call: &ToolContext) -> Result<(), BoxError> {
        let (module, function, args) = (self.server.as_str(), self.tool.as_str(), std::slice::from_ref(arguments));
        let code = format!("await mcp.call({}, {}, {arguments})", json!(module), json!(function));
        let command = Command::new(&Kit::of(&call.invocation).await?, &call.invocation, Some(call), Lang::Ts, &code);
        Ok(command.admit(Action::Tool { module, function }, [module, function], args).await?)
    }

    async fn run(&self, arguments: Value, call: ToolContext) -> Result<ToolOutput, BoxError> {
        let (kit, arguments) = (Kit::of(&call.invocation).await?, serde_json::from_value(arguments)?);
        let report = |progress: Progress| {
            let details = Json::of(&progress).ok();
            let content = progress.message.unwrap_or_else(|| match progress.total {
                Some(total) => format!("{} of {total}", progress.progress),
                None => progress.progress.to_string(),
            });
            call.update(content, details)
        };
        let calling = kit.call_server([&self.server, &self.tool], arguments, report);
        let mut output = call.invocation.unless_cancelled(calling).await.map_err(|_| "the call was cancelled")??;
        output.details.take_if(|details| details.as_str().len() > call.invocation.agent().limits.tool_result_bytes);
        Ok(output)
    }
}

/// `mcp.call`.
pub(super) async fn call(command: &Command, args: Vec<Value>) -> Result<Value, String> {
    let (server, tool, given): (String, String, Map<String, Value>) = arguments(args)?;
    let (call, args) = ([server.as_str(), tool.as_str()], [Value::Object(given.clone())]);
    let work = async {
        // First, so that nobody is asked to approve a call to no server.
        command.kit.server(&server)?;
        command.permit(Action::Tool { module: &server, function: &tool }, call, &args).await?;
        let output = command.kit.call_server(call, given, |_| std::future::ready(())).await?;
        if output.is_error {
            return Err(output.content);
        }
        let mut result = json!({ "content": output.content });
        if let Some(structured) = output.details {
            result["structured"] = json!(structured);
        }
        if !output.attachments.is_empty() {
            result["images"] = json!(output.attachments);
        }
        Ok(result)
    };
    command.trace(call, &args, work).await
}
