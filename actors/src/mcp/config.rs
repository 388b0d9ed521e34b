//! `[mcp.NAME]` in `agent.toml`.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};
use serde::Deserialize;

/// `${agent}` is the folder of the agent's published files.
pub const AGENT_FOLDER: &str = "agent";
/// Half of what providers allow for a tool's name.
const NAME_BYTES: usize = 32;

/// A key, and what is wrong with its value.
pub type Problem = (&'static str, String);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerConfig {
    pub command: Option<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// What the program may read and execute besides `capsule.read`.
    pub read: Vec<PathBuf>,
    /// Whether the program has the host's network.
    pub network: bool,
    /// Whether the program works in the thread's workspace, and not in an empty folder.
    pub workspace: bool,
    pub url: Option<String>,
    pub headers: BTreeMap<String, String>,
    /// One program or session for all the agent's threads on a node, in place of one for each.
    pub shared: bool,
    /// Whether an invocation goes on without the server's tools if they cannot be listed.
    pub optional: bool,
    /// The time limit of one call. By default, that of a command.
    pub time_s: Option<f64>,
    /// The time limit for starting the server and listing its tools.
    pub start_s: f64,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            command: None,
            args: Vec::new(),
            env: BTreeMap::new(),
            read: Vec::new(),
            network: false,
            workspace: false,
            url: None,
            headers: BTreeMap::new(),
            shared: false,
            optional: false,
            time_s: None,
            start_s: 60.0,
        }
    }
}

/// With these rules, `SERVER__TOOL` can be read in only one way.
pub fn name_problem(name: &str) -> Option<String> {
    let is_name = name.len() <= NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        && !name.contains("__")
        && !name.ends_with('_');
    (!is_name).then(|| {
        format!(
            "starts its tools' names, so it is a letter and then letters, digits, `-` or a single `_` between them, \
             {NAME_BYTES} at most"
        )
    })
}

impl ServerConfig {
    pub(crate) fn check(&self, has_named_workspace: bool) -> Result<(), Problem> {
        let is_time = |seconds: f64| seconds > 0.0 && seconds <= 1e9;
        let (is_program, time) = (self.command.is_some(), "must be more than 0 and at most 1e9");
        let (of_program, of_service) = ("goes with `command`, not with `url`", "goes with `url`, not with `command`");
        let is_one_word = |command: &str| command.starts_with(['/', '$']) || !command.contains(char::is_whitespace);
        let rules = [
            (is_program || self.url.is_some(), "command", "or `url` is needed"),
            (!is_program || self.url.is_none(), "url", "cannot stand beside `command`"),
            (self.command.as_deref() != Some(""), "command", "is empty"),
            (self.command.as_deref().is_none_or(is_one_word), "command", "is one program; put the rest in `args`"),
            (is_program || self.args.is_empty(), "args", of_program),
            (is_program || self.env.is_empty(), "env", of_program),
            (is_program || self.read.is_empty(), "read", of_program),
            (is_program || !self.network, "network", of_program),
            (is_program || !self.workspace, "workspace", of_program),
            (!is_program || self.headers.is_empty(), "headers", of_service),
            (self.read.iter().all(|path| path.is_absolute()), "read", "takes only absolute paths"),
            (
                !(self.shared && self.workspace) || has_named_workspace,
                "workspace",
                "of a shared server needs `capsule.workspace`, since each thread has its own otherwise",
            ),
            (self.time_s.is_none_or(is_time), "time_s", time),
            (is_time(self.start_s), "start_s", time),
        ];
        rules.into_iter().find(|(holds, ..)| !holds).map_or(Ok(()), |(_, key, problem)| Err((key, problem.into())))
    }

    /// Replaces each `${NAME}`. `$${` is a plain `${`.
    pub(crate) fn filled(&self, mut lookup: impl FnMut(&str) -> Option<String>) -> Result<Self, Problem> {
        let mut filled = self.clone();
        let Self { command, args, env, url, headers, .. } = &mut filled;
        let texts = (command.iter_mut().map(|text| ("command", text)))
            .chain(args.iter_mut().map(|text| ("args", text)))
            .chain(env.values_mut().map(|text| ("env", text)))
            .chain(url.iter_mut().map(|text| ("url", text)))
            .chain(headers.values_mut().map(|text| ("headers", text)));
        for (key, text) in texts {
            // An argument may be a script, whose `$NAME` is its own.
            *text = fill(text, key != "args", &mut lookup).map_err(|problem| (key, problem))?;
        }
        Ok(filled)
    }

    /// Visits the name in each `${NAME}`.
    pub(crate) fn for_each_variable(&self, mut visit: impl FnMut(&str)) {
        let texts = self.command.iter().chain(&self.args).chain(self.env.values());
        for text in texts.chain(&self.url).chain(self.headers.values()) {
            // The text was checked when the folder was opened.
            let _ = fill(text, false, &mut |name| {
                visit(name);
                Some(String::new())
            });
        }
    }

    /// Of settings that are filled in. Its errors quote no value.
    pub(crate) fn endpoint(&self) -> Result<(Url, HashMap<HeaderName, HeaderValue>), Problem> {
        let url = Url::parse(self.url.as_deref().unwrap_or_default()).ok();
        let url = url.filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or(("url", "must be an address that starts with http:// or https://".to_owned()))?;
        let header = |(name, value): (&String, &String)| {
            let mut header = name.parse().ok().zip(HeaderValue::from_str(value.trim()).ok());
            header.iter_mut().for_each(|(_, value)| value.set_sensitive(true));
            header.ok_or_else(|| ("headers", format!("has {name:?}, whose name or value HTTP does not allow")))
        };
        Ok((url, self.headers.iter().map(header).collect::<Result<_, _>>()?))
    }

    /// The program and its arguments as a line of `sh`, in which each stays one word.
    pub(super) fn command_line(&self) -> String {
        let quoted = |word: &String| format!(" '{}'", word.replace('\'', r"'\''"));
        "exec".to_owned() + &self.command.iter().chain(&self.args).map(quoted).collect::<String>()
    }
}

fn fill(text: &str, is_plain: bool, lookup: &mut impl FnMut(&str) -> Option<String>) -> Result<String, String> {
    let (mut filled, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('$') {
        filled += before;
        if let Some(after) = after.strip_prefix("${") {
            (filled, rest) = (filled + "${", after);
        } else if let Some(after) = after.strip_prefix('{') {
            let name;
            (name, rest) = after.split_once('}').ok_or("has a `${` that is never closed; `$${` is a plain one")?;
            filled += &lookup(name).ok_or_else(|| match name {
                AGENT_FOLDER => "names ${agent}, but the agent has no files besides its settings".to_owned(),
                _ => format!("names ${{{name}}}, which is not set in .env, env.set or env.pass"),
            })?;
        } else {
            let name = after.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap_or_default();
            if is_plain && lookup(name).is_some() {
                return Err(format!("has ${name}; write ${{{name}}}"));
            }
            (filled, rest) = (filled + "$", after);
        }
    }
    Ok(filled + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_in_braces_are_filled_in_and_only_once() {
        let filled = |text, is_plain| fill(text, is_plain, &mut |name| (name == "A").then(|| "${B}".to_owned()));
        assert_eq!(filled("x${A}$${A} $5 $$ $", true).unwrap(), "x${B}${A} $5 $$ $");
        assert_eq!(filled("echo $A", false).unwrap(), "echo $A");
        for (text, cause) in [("${B}", "${B}, which is not set"), ("${A", "never closed"), ("x $A", "write ${A}")] {
            assert!(filled(text, true).unwrap_err().contains(cause), "{text}");
        }
    }
}
