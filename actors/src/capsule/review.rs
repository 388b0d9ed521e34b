//! Compares the names in a policy with what the agent has. A mistyped name would otherwise deny, or fail to, without a word.

use fascicle_capsule::policy::{Lists, Permissions, Rule};

use super::code::Code;
use super::team::COUNCIL_FUNCTIONS;
use crate::Folder;

/// Gives warnings, or else the first error.
pub(super) fn review(folder: &Folder, code: &Code) -> Result<Vec<String>, String> {
    let (config, mut warnings) = (&folder.config, Vec::new());
    let permissions = Permissions::from(config.policy.clone());
    for server in config.mcp.keys() {
        if code.modules.contains_key(server) {
            return Err(folder.error_at(&["mcp", server], "has the name of a module in tools/; rename one"));
        }
        if !permissions.offers_module(server) {
            warnings.push(folder.error_at(&["mcp", server], "is never used, since policy.tools does not allow it"));
        }
    }
    if let Some(Rule::Table(lists)) = &config.policy.council {
        for name in plain_names(lists).filter(|name| !COUNCIL_FUNCTIONS.contains(&name.as_str())) {
            let problem = format!("names {name:?}, which is none of {}", COUNCIL_FUNCTIONS.join(", "));
            warnings.push(folder.error_at(&["policy", "council"], &problem));
        }
    }
    let Some(Rule::Table(rules)) = &config.policy.tools else { return Ok(warnings) };
    let has_packages = folder.bundle.files.keys().any(|path| path.starts_with("node_modules/"));
    for (module, rule) in rules.iter().filter(|(name, _)| !config.mcp.contains_key(*name)) {
        let at = |problem: String| folder.error_at(&["policy", "tools", module], &problem);
        match (code.modules.get(module), rule) {
            (Some((_, manifest)), Rule::Table(lists)) => {
                let is_unknown = |name: &&String| manifest.exports.iter().all(|export| export.name != **name);
                let unknown = plain_names(lists).filter(is_unknown);
                warnings.extend(unknown.map(|name| at(format!("names {name:?}, which the module does not export"))));
            }
            (Some(_), _) => {}
            (None, _) if has_packages => {
                warnings.push(at("has no effect until a package is installed on a thread under that name".into()));
            }
            (None, _) => {
                let known: Vec<_> = code.modules.keys().chain(config.mcp.keys()).map(String::as_str).collect();
                let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
                return Err(at(format!(
                    "is neither a module in tools/ nor a server under [mcp]; the agent has {known}"
                )));
            }
        }
    }
    Ok(warnings)
}

fn plain_names(lists: &Lists) -> impl Iterator<Item = &String> {
    lists.allow.iter().chain(&lists.escalate).chain(&lists.deny).filter(|pattern| !pattern.contains('*'))
}

/// Refuses a `deny` or `escalate` that nearly names one of a server's `tools`, since that tool would run unchecked.
pub(super) fn check_restrictions<'a>(
    folder: &Folder,
    server: &str,
    tools: impl Iterator<Item = &'a String> + Clone,
) -> Result<(), String> {
    let Some(Rule::Table(rules)) = &folder.config.policy.tools else { return Ok(()) };
    let Some(Rule::Table(lists)) = rules.get(server) else { return Ok(()) };
    let names = lists.deny.iter().chain(&lists.escalate).filter(|pattern| !pattern.contains('*'));
    for name in names.filter(|name| tools.clone().all(|tool| tool != *name)) {
        let is_near = |tool: &&String| strsim::damerau_levenshtein(&tool.to_lowercase(), &name.to_lowercase()) <= 2;
        if let Some(tool) = tools.clone().find(is_near) {
            let problem = format!("names {name:?}, which the server lacks; it has {tool:?}");
            return Err(folder.error_at(&["policy", "tools", server], &problem));
        }
    }
    Ok(())
}
