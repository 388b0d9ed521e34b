//! A server's tools, as a model can be offered them.

use std::collections::BTreeMap;
use std::time::Instant;

use fascicle_engine::ToolSpec;
use serde_json::{Value, json};

use super::Server;
use crate::capsule::ServerTool;
use crate::{Tool, clip, digest};

/// The most that OpenAI and Anthropic both allow.
const NAME_BYTES: usize = 64;
const DESCRIPTION_BYTES: usize = 16 << 10;
const MAX_TOOLS: usize = 1000;
const MAX_BYTES: usize = 4 << 20;

pub struct Catalog {
    /// By the server's own name for each.
    pub tools: BTreeMap<String, Tool>,
    pub(super) listed: Instant,
}

impl Catalog {
    pub(super) fn new(server: &Server, listed: Vec<rmcp::model::Tool>) -> Result<Self, String> {
        if listed.len() > MAX_TOOLS || json!(listed).to_string().len() > MAX_BYTES {
            return Err(format!("its list of tools is past the limit of {MAX_TOOLS}, or of {} MiB", MAX_BYTES >> 20));
        }
        let mut tools = BTreeMap::new();
        for tool in listed {
            let mut schema = (*tool.input_schema).clone();
            // Several providers refuse the first, and need the other two.
            schema.shift_remove("$schema");
            schema.entry("type").or_insert("object".into());
            schema.entry("properties").or_insert(json!({}));
            let description = tool.description.as_deref().or(tool.title.as_deref()).unwrap_or_default();
            let spec = ToolSpec {
                name: offered_name(&server.name, &tool.name),
                description: clip(server.secrets.mask(description), DESCRIPTION_BYTES),
                parameters: server.secrets.mask_json(&Value::Object(schema)),
            };
            match Tool::new(spec, ServerTool { server: server.name.clone(), tool: tool.name.to_string() }) {
                Ok(offered) => drop(tools.insert(tool.name.into_owned(), offered)),
                // A provider would refuse every request that offers it.
                Err(fault) => tracing::warn!(server = server.name, %fault, "an MCP tool is left out"),
            }
        }
        Ok(Self { tools, listed: Instant::now() })
    }
}

/// `SERVER__TOOL`. A name that has to be changed ends in a hash, so it is unique whatever else the server lists.
fn offered_name(server: &str, tool: &str) -> String {
    let whole = format!("{server}__{tool}");
    let plain = whole.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    if plain == whole && whole.len() <= NAME_BYTES {
        return whole;
    }
    format!("{plain:.*}_{:08x}", NAME_BYTES - 9, digest(whole.as_bytes()) as u32)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn offered_names_are_valid_and_distinct() {
        let long = "x".repeat(100);
        let tools = ["a_b", "a.b", "a/b", "a b", "é", "è", "", &long, &format!("{long}y")];
        let names: HashSet<_> = tools.iter().map(|tool| offered_name("my-server", tool)).collect();
        assert!(names.len() == tools.len() && names.contains("my-server__a_b"), "{names:?}");
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        assert!(names.iter().all(|name| name.len() <= NAME_BYTES && name.bytes().all(is_allowed)), "{names:?}");
    }
}
