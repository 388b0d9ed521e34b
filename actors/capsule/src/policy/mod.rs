//! What an agent may do. Rules state intent; the sandbox is the boundary.

mod command;
mod lexer;
mod pattern;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, value::MapAccessDeserializer},
};

/// The `[policy]` table. What an agent's own policy does not name is denied. What a narrowing does not name is unchanged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Patterns match command lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proc: Option<Rule>,
    /// Patterns match the hosts that `fetch` names. Commands have a network only where this is `true`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Rule>,
    /// A rule for each module or MCP server, whose patterns match the names of its functions or tools.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<Rule<BTreeMap<String, Rule>>>,
    /// Patterns match agents' names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subagents: Option<Rule>,
    /// Patterns match the names of Council's functions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub council: Option<Rule>,
}

/// `true`, `false`, `"escalate"` or a table.
#[derive(Clone, Debug, PartialEq)]
pub enum Rule<Table = Lists> {
    Allow,
    Deny,
    Escalate,
    Table(Table),
}

/// Read in the order deny, escalate, allow. What matches none is denied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lists {
    pub allow: Vec<String>,
    pub escalate: Vec<String>,
    pub deny: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub enum Action<'a> {
    /// A line of `sh`.
    Proc(&'a str),
    /// A host's name, in lower case.
    Network(&'a str),
    Tool {
        module: &'a str,
        function: &'a str,
    },
    Subagent(&'a str),
    Council(&'a str),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allow,
    Escalate { rule: String },
    Deny { reason: String },
}

impl Verdict {
    /// The stricter of the two, or the first of equals.
    fn and(self, other: Self) -> Self {
        match (&self, &other) {
            (Self::Deny { .. }, _) | (_, Self::Allow) | (Self::Escalate { .. }, Self::Escalate { .. }) => self,
            _ => other,
        }
    }
}

/// An agent's policy with the narrowings that requests and parents have laid over it. The strictest verdict wins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Permissions(Vec<Policy>);

impl From<Policy> for Permissions {
    fn from(mut policy: Policy) -> Self {
        for rule in [&mut policy.proc, &mut policy.network, &mut policy.subagents, &mut policy.council] {
            rule.get_or_insert(Rule::Deny);
        }
        policy.tools.get_or_insert(Rule::Deny);
        Self(vec![policy])
    }
}

impl Permissions {
    pub fn narrowed(mut self, by: impl IntoIterator<Item = Policy>) -> Self {
        self.0.extend(by);
        self
    }

    /// These narrow another agent's permissions to at most the present ones.
    pub fn layers(&self) -> &[Policy] {
        &self.0
    }

    pub fn judge(&self, action: Action<'_>) -> Verdict {
        self.0.iter().filter_map(|policy| policy.judge(action)).fold(Verdict::Allow, Verdict::and)
    }

    /// False where no command at all could be allowed.
    pub fn offers_commands(&self) -> bool {
        self.0.iter().all(|policy| policy.proc != Some(Rule::Deny))
    }

    /// False where none of the module's functions could be allowed.
    pub fn offers_module(&self, module: &str) -> bool {
        self.0.iter().all(|policy| match &policy.tools {
            Some(Rule::Table(modules)) => modules.get(module).is_some_and(|rule| *rule != Rule::Deny),
            rule => *rule != Some(Rule::Deny),
        })
    }

    pub fn commands_have_network(&self) -> bool {
        self.0.iter().all(|policy| matches!(policy.network, None | Some(Rule::Allow)))
    }
}

impl Policy {
    fn judge(&self, action: Action<'_>) -> Option<Verdict> {
        let by_name = |rule: &Rule, key: &str, name| rule.judge(key, |lists| lists.judge_name(key, name));
        Some(match action {
            Action::Proc(line) => self.proc.as_ref()?.judge("proc", |lists| command::judge(lists, line)),
            Action::Network(host) => by_name(self.network.as_ref()?, "network", host),
            Action::Subagent(agent) => by_name(self.subagents.as_ref()?, "subagents", agent),
            Action::Council(function) => by_name(self.council.as_ref()?, "council", function),
            Action::Tool { module, function } => self.tools.as_ref()?.judge("tools", |modules| {
                by_name(modules.get(module).unwrap_or(&Rule::Deny), &format!("tools.{module}"), function)
            }),
        })
    }
}

impl<Table> Rule<Table> {
    fn judge(&self, key: &str, by_table: impl FnOnce(&Table) -> Verdict) -> Verdict {
        match self {
            Self::Allow => Verdict::Allow,
            Self::Deny => Verdict::Deny { reason: format!("policy.{key} does not allow it") },
            Self::Escalate => Verdict::Escalate { rule: format!("policy.{key}") },
            Self::Table(table) => by_table(table),
        }
    }
}

impl Lists {
    fn judge_name(&self, key: &str, name: &str) -> Verdict {
        // Host names have no case.
        let fold = |pattern: &String| if key == "network" { pattern.to_ascii_lowercase() } else { pattern.clone() };
        let find =
            |patterns: &[String]| patterns.iter().find(|pattern| pattern::must_match(&fold(pattern), name)).cloned();
        match (find(&self.deny), find(&self.escalate), find(&self.allow)) {
            (Some(rule), ..) => Verdict::Deny { reason: format!("`{name}` matches `{rule}` in policy.{key}.deny") },
            (_, Some(rule), _) => Verdict::Escalate { rule },
            (.., Some(_)) => Verdict::Allow,
            _ => Verdict::Deny { reason: format!("`{name}` matches nothing in policy.{key}.allow") },
        }
    }
}

impl<Table: Serialize> Serialize for Rule<Table> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Allow => serializer.serialize_bool(true),
            Self::Deny => serializer.serialize_bool(false),
            Self::Escalate => serializer.serialize_str("escalate"),
            Self::Table(table) => table.serialize(serializer),
        }
    }
}

// By hand, because an untagged enum would lose the name and the line of a mistyped key.
impl<'de, Table: Deserialize<'de>> Deserialize<'de> for Rule<Table> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<Table>(PhantomData<Table>);

        impl<'de, Table: Deserialize<'de>> de::Visitor<'de> for Visitor<Table> {
            type Value = Rule<Table>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("true, false, \"escalate\" or a table")
            }

            fn visit_bool<E>(self, allow: bool) -> Result<Self::Value, E> {
                Ok(if allow { Rule::Allow } else { Rule::Deny })
            }

            fn visit_str<E: de::Error>(self, word: &str) -> Result<Self::Value, E> {
                let known = word.eq_ignore_ascii_case("escalate").then_some(Rule::Escalate);
                known.ok_or_else(|| E::invalid_value(de::Unexpected::Str(word), &self))
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                Table::deserialize(MapAccessDeserializer::new(map)).map(Rule::Table)
            }
        }

        deserializer.deserialize_any(Visitor(PhantomData))
    }
}
