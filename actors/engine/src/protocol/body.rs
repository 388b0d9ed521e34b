use serde::Serialize;

use crate::EngineConfig;

/// A request's JSON, written field by field from borrowed history, with the config's additions and omissions.
pub(crate) struct Body<'a> {
    json: Vec<u8>,
    config: &'a EngineConfig,
}

impl<'a> Body<'a> {
    pub(crate) fn new(config: &'a EngineConfig) -> Self {
        Self { json: Vec::with_capacity(1024), config }
    }

    pub(crate) fn field(&mut self, name: &str, value: impl Serialize) {
        if !self.config.body.contains_key(name) && !self.config.omit.iter().any(|omitted| omitted == name) {
            self.write(name, value);
        }
    }

    /// Writes nothing for an empty list, which some servers refuse.
    pub(crate) fn list(&mut self, name: &str, items: Vec<impl Serialize>) {
        if !items.is_empty() {
            self.field(name, items);
        }
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        for (name, value) in &self.config.body {
            self.write(name, value);
        }
        self.json.push(b'}');
        self.json
    }

    fn write(&mut self, name: &str, value: impl Serialize) {
        self.json.push(if self.json.is_empty() { b'{' } else { b',' });
        serde_json::to_writer(&mut self.json, name).expect("a string has a JSON form");
        self.json.push(b':');
        serde_json::to_writer(&mut self.json, &value).expect("request types have a JSON form");
    }
}
