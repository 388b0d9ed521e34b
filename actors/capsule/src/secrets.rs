//! Replaces secret values with `[secret:KEY]`.

use std::{cmp::Reverse, sync::Arc};

use serde_json::Value;

/// Shorter values are mostly plain words and numbers, and masking them would garble ordinary output.
const MIN_SECRET_BYTES: usize = 8;

/// Each secret text with the mask that replaces it.
#[derive(Clone, Default, PartialEq)]
pub struct Secrets(Arc<[(String, String)]>);

impl Secrets {
    pub fn new<'a>(variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut secrets = Vec::new();
        for (key, value) in variables.into_iter().filter(|(_, value)| value.len() >= MIN_SECRET_BYTES) {
            // A value with quotes or newlines looks different once it has been printed as part of an object.
            let json = Value::from(value).to_string();
            secrets.extend([value, &json[1..json.len() - 1]].map(|text| (text.to_owned(), format!("[secret:{key}]"))));
        }
        secrets.dedup();
        Self(secrets.into())
    }

    pub fn masker(&self) -> Masker {
        Masker { secrets: self.clone(), held: String::new() }
    }

    pub fn mask(&self, text: &str) -> String {
        self.mask_before(text, text.len()).0
    }

    pub fn mask_json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.mask(text).into(),
            Value::Array(items) => items.iter().map(|item| self.mask_json(item)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, field)| (self.mask(key), self.mask_json(field))).collect()
            }
            other => match self.mask(&other.to_string()) {
                masked if masked.contains('[') => masked.into(),
                _ => other.clone(),
            },
        }
    }

    /// Masks the secrets that start before `end`. Returns the result and how much of `text` it stands for.
    fn mask_before(&self, text: &str, end: usize) -> (String, usize) {
        let mut found = Vec::new();
        for (secret, mask) in self.0.iter() {
            let starts = text.match_indices(secret.as_str()).map(|(start, _)| start).take_while(|start| *start < end);
            found.extend(starts.map(|start| (start, Reverse(start + secret.len()), mask)));
        }
        found.sort_unstable();
        let (mut masked, mut done) = (String::new(), 0);
        for (start, Reverse(stop), mask) in found {
            if start >= done {
                masked.extend([&text[done..start], mask]);
                done = stop;
            }
        }
        masked.push_str(&text[done..end.max(done)]);
        (masked, end.max(done))
    }

    /// Where the longest end of `text` begins that more text could turn into a secret.
    fn undecided_from(&self, text: &str) -> usize {
        let bytes = text.as_bytes();
        let starts = self.0.iter().filter_map(|(secret, _)| {
            let first = bytes.len().saturating_sub(secret.len() - 1);
            (first..bytes.len()).find(|start| secret.as_bytes().starts_with(&bytes[*start..]))
        });
        starts.min().unwrap_or(text.len())
    }
}

/// Masks one stream of text. It holds back only what could be the beginning of a secret.
pub struct Masker {
    secrets: Secrets,
    held: String,
}

impl Masker {
    pub fn push(&mut self, text: &str) -> String {
        self.held.push_str(text);
        let (masked, done) = self.secrets.mask_before(&self.held, self.secrets.undecided_from(&self.held));
        self.held = self.held.split_off(done);
        masked
    }

    pub fn finish(&mut self) -> String {
        self.secrets.mask(&std::mem::take(&mut self.held))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn secrets() -> Secrets {
        let variables =
            [("A", "sécret-1"), ("B", "sécret-1-longer"), ("C", "two\nlines\n"), ("N", "12345678"), ("S", "s")];
        Secrets::new(variables)
    }

    #[test]
    fn masking_does_not_depend_on_where_the_text_is_split() {
        let text: Vec<char> =
            "ssécret-1 sécret-1-longer sécret-1-lo two\nlines\n two\\nlines\\n sécr".chars().collect();
        for size in 1..=text.len() {
            let mut masker = secrets().masker();
            let masked: String = text.chunks(size).map(|chunk| masker.push(&String::from_iter(chunk))).collect();
            assert_eq!(masked + &masker.finish(), "s[secret:A] [secret:B] [secret:A]-lo [secret:C] [secret:C] sécr");
        }
    }

    #[test]
    fn text_that_cannot_become_a_secret_is_not_held_back() {
        assert_eq!(secrets().masker().push("ready\n"), "ready\n");
    }

    #[test]
    fn json_is_masked_in_keys_strings_and_numbers() {
        let masked = secrets().mask_json(&json!({"sécret-1": ["x sécret-1", 12345678, 7, null]}));
        assert_eq!(masked, json!({"[secret:A]": ["x [secret:A]", "[secret:N]", 7, null]}));
    }
}
