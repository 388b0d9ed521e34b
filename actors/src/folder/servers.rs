//! The variables that `[mcp]` names.

use std::collections::BTreeSet;
use std::path::Path;

use super::{CONFIG_FILE, Folder, FolderError, config};
use crate::mcp::{AGENT_FOLDER, ServerConfig, name_problem};

impl Folder {
    /// It also runs where `deploy` does, which has neither the node's variables nor its folders.
    pub(super) fn check_servers(&self, source: &str) -> Result<(), FolderError> {
        for (name, server) in &self.config.mcp {
            if let Some(problem) = name_problem(name) {
                return Err(config::error_at(source, &["mcp", name], &problem));
            }
            let at = |(key, problem): (&str, String)| config::error_at(source, &["mcp", name, key], &problem);
            server.check(self.config.capsule.workspace.is_some()).map_err(at)?;
            let mut is_partial = false;
            let filled = server.filled(|variable| {
                let is_passed = self.config.env.pass.iter().any(|name| name == variable);
                let is_the_nodes = variable == AGENT_FOLDER || (is_passed && self.dotenv.get(variable).is_none());
                is_partial |= is_the_nodes;
                if is_the_nodes { Some(String::new()) } else { self.variable(variable) }
            });
            let filled = filled.map_err(at)?;
            if filled.url.is_some() && !is_partial {
                filled.endpoint().map_err(at)?;
            }
        }
        Ok(())
    }

    /// A server's settings filled in, and whether they name `files`, the folder of the agent's files.
    pub(crate) fn server(&self, name: &str, files: Option<&Path>) -> Result<(ServerConfig, bool), String> {
        let server = self.config.mcp.get(name).ok_or_else(|| format!("{CONFIG_FILE} has no MCP server {name:?}"))?;
        let mut names_files = false;
        let filled = server.filled(|variable| {
            if variable != AGENT_FOLDER {
                return self.variable(variable);
            }
            names_files = true;
            Some(files?.canonicalize().ok()?.display().to_string())
        });
        Ok((filled.map_err(|(key, problem)| self.error_at(&["mcp", name, key], &problem))?, names_files))
    }

    /// The names in `.env` that servers use. With them, a command could go round the policy on a server's tools.
    pub(crate) fn server_secrets(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for server in self.config.mcp.values() {
            server.for_each_variable(|name| names.extend(self.dotenv.get(name).map(|_| name.to_owned())));
        }
        names
    }

    /// In the order of a command's environment.
    fn variable(&self, name: &str) -> Option<String> {
        let env = &self.config.env;
        let passed = || std::env::var(env.pass.iter().find(|passed| *passed == name)?).ok();
        self.dotenv.get(name).map(str::to_owned).or_else(passed).or_else(|| env.set.get(name).cloned())
    }
}
