//! `agent.toml`.

use std::collections::BTreeMap;

use fascicle_capsule::policy::Policy;
use fascicle_engine::EngineConfig;
use serde::Deserialize;
use toml::de::{DeTable, DeValue};

use super::{CONFIG_FILE, FolderError};
use crate::capsule::CapsuleConfig;
use crate::{DEFAULT_ENGINE, Limits, LoopOptions, ServerConfig};

const NAME_BYTES: usize = 64;
/// Serde's messages speak of Rust's types.
const PLAIN_WORDS: [(&str, &str); 6] = [
    ("missing field", "missing key"),
    ("expected u32", "expected a whole number"),
    ("expected u64", "expected a whole number"),
    ("expected usize", "expected a whole number"),
    ("expected f64", "expected a number"),
    ("\n", "; "),
];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentConfig {
    pub name: String,
    pub description: Option<String>,
    pub engine: EngineConfig,
    #[serde(default)]
    pub engines: BTreeMap<String, EngineConfig>,
    #[serde(default, rename = "loop")]
    pub options: LoopOptions,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub env: EnvConfig,
    #[serde(default)]
    pub policy: Policy,
    #[serde(default)]
    pub capsule: CapsuleConfig,
    #[serde(default)]
    pub mcp: BTreeMap<String, ServerConfig>,
}

/// `[env]`: what commands get besides `.env`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EnvConfig {
    /// The variables that the agent cannot work without.
    pub needs: Vec<String>,
    /// Taken from the node's own environment.
    pub pass: Vec<String>,
    pub set: BTreeMap<String, String>,
}

impl AgentConfig {
    pub(super) fn parse(source: &str) -> Result<Self, FolderError> {
        let config: Self = toml::from_str(source).map_err(|error| {
            let problem = FolderError::new(CONFIG_FILE, explain(error.message()));
            // An empty span is the whole file's.
            match error.span().filter(|span| span.end > 0) {
                Some(span) => problem.at(source.as_bytes(), span.start),
                None => problem,
            }
        })?;
        match config.problem().or_else(|| config.capsule.problem()) {
            Some((keys, problem)) => Err(error_at(source, keys, problem)),
            None => Ok(config),
        }
    }

    fn problem(&self) -> Option<(&'static [&'static str], &'static str)> {
        let Self { name, limits, .. } = self;
        let is_name = (1..=NAME_BYTES).contains(&name.len())
            && name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        let is_positive = |value: Option<f64>| value.is_none_or(|value| value.is_finite() && value > 0.0);
        let rules: [(bool, &[&str], &str); 7] = [
            (is_name, &["name"], "must be 1 to 64 ASCII letters, digits, `-`, `_` or `.`, since it is part of URLs"),
            (
                !self.engines.contains_key(DEFAULT_ENGINE),
                &["engines", DEFAULT_ENGINE],
                "is the name of [engine]; choose another",
            ),
            (limits.attempts > 0, &["limits", "attempts"], "must be at least 1"),
            (limits.turns > 0, &["limits", "turns"], "must be at least 1"),
            (limits.tool_result_bytes > 0, &["limits", "tool_result_bytes"], "must be at least 1"),
            (is_positive(limits.time_s), &["limits", "time_s"], "must be more than 0"),
            (is_positive(limits.cost_usd), &["limits", "cost_usd"], "must be more than 0"),
        ];
        rules.into_iter().find(|(holds, ..)| !holds).map(|(_, keys, problem)| (keys, problem))
    }

    /// `[engine]`, then each of `[engines]`.
    pub fn all_engines(&self) -> impl Iterator<Item = (&str, &EngineConfig)> {
        [(DEFAULT_ENGINE, &self.engine)]
            .into_iter()
            .chain(self.engines.iter().map(|(name, engine)| (name.as_str(), engine)))
    }
}

/// An error on the line of the value at `keys`, or of the nearest table above it.
pub(super) fn error_at(source: &str, keys: &[&str], problem: &str) -> FolderError {
    let error = FolderError::new(CONFIG_FILE, format_args!("{} {problem}", keys.join(".")));
    let Ok(root) = DeTable::parse(source) else { return error };
    let (mut table, mut offset) = (Some(root.get_ref()), 0);
    for key in keys {
        let Some(value) = table.and_then(|table| table.get(*key)) else { break };
        offset = value.span().start;
        table = if let DeValue::Table(inner) = value.get_ref() { Some(inner) } else { None };
    }
    error.at(source.as_bytes(), offset)
}

/// Turns serde's list of all that it expected into the one that was probably meant.
fn explain(message: &str) -> String {
    let message = message.trim();
    let what = match message {
        _ if message.starts_with("unknown field") => "key",
        _ if message.starts_with("unknown variant") => "value",
        _ => return PLAIN_WORDS.iter().fold(message.to_owned(), |message, (from, to)| message.replace(from, to)),
    };
    let mut quoted = message.split('`').skip(1).step_by(2);
    let found = quoted.next().unwrap_or_default();
    let known: Vec<_> = quoted.collect();
    let likeness = |known: &str| strsim::jaro_winkler(&found.to_lowercase(), &known.to_lowercase());
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => {
            format!("unknown {what} {found:?}; the nearest is `{nearest}` (known here: {})", known.join(", "))
        }
        None => message.to_owned(),
    }
}
