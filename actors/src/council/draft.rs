//! A publication as its author words it, and the checks that need nothing but its words.

use std::collections::HashSet;

use fascicle_wire::journal::RequestId;
use fascicle_wire::payload::{AuthorKind, CouncilKind};
use fascicle_wire::{Code, Fault, Json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::shorten;

const CONTENT_BYTES: usize = 64 << 10;
pub(super) const TITLE_BYTES: usize = 256;
const KEY_BYTES: usize = 256;
const SOURCE_BYTES: usize = 1024;
pub(super) const MAX_RECIPIENTS: usize = 256;
const DEFAULT_REPLY_WITHIN_S: u32 = 3600;

/// What `publish` takes. It has no author: the runtime knows who calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Draft {
    pub content: String,
    /// Required.
    pub kind: Option<CouncilKind>,
    /// A continuation ignores it, whatever it is.
    pub title: Option<Value>,
    pub thread_id: Option<u64>,
    pub reply_to: Option<u64>,
    pub ping: Option<Audience>,
    pub reply_required: Option<bool>,
    /// When a required reply that has not come is given up. The default is an hour.
    pub reply_within_s: Option<u32>,
    pub idempotency_key: Option<String>,
    /// A person's own reference. A member's is set by the runtime.
    pub source_ref: Option<Json>,
    /// If it is given, it must be the caller's group.
    pub group_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum Audience {
    /// The other members that have running or queued work.
    All,
    Members(Vec<String>),
}

impl TryFrom<Value> for Audience {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        if value == "all" {
            return Ok(Self::All);
        }
        serde_json::from_value(value).map(Self::Members).map_err(|_| "ping is a list of session ids, or \"all\"")
    }
}

impl From<Audience> for Value {
    fn from(audience: Audience) -> Self {
        match audience {
            Audience::All => "all".into(),
            Audience::Members(ids) => ids.into(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Author {
    pub kind: AuthorKind,
    pub name: String,
    /// How many wakes led to the invocation that publishes.
    pub hops: u32,
    /// The token that pays for the work which its pings start.
    pub account: Option<String>,
    pub source_ref: Option<Json>,
}

impl Author {
    pub fn person(name: &str) -> Self {
        Self { kind: AuthorKind::Person, name: name.to_owned(), hops: 0, account: None, source_ref: None }
    }

    /// A token can have any name, so a name alone says nothing.
    pub fn member(&self) -> Option<&str> {
        (self.kind == AuthorKind::Member).then_some(&self.name)
    }
}

impl Draft {
    pub fn new(content: impl Into<String>, kind: CouncilKind) -> Self {
        Self { content: content.into(), kind: Some(kind), ..Self::default() }
    }

    pub(super) fn is_continuation(&self) -> bool {
        self.thread_id.is_some() || self.reply_to.is_some()
    }

    pub(super) fn requires_reply(&self) -> bool {
        self.reply_required == Some(true)
    }

    pub(super) fn reply_within_ms(&self) -> u64 {
        u64::from(self.reply_within_s.unwrap_or(DEFAULT_REPLY_WITHIN_S)) * 1000
    }

    /// The title of the Council thread that it starts.
    pub(super) fn new_title(&self) -> String {
        let first_line = || self.content.lines().map(str::trim).find(|line| !line.is_empty());
        shorten(self.title.as_ref().and_then(Value::as_str).or_else(first_line).unwrap_or_default(), TITLE_BYTES).0
    }

    /// Gives the draft in the one form that all its spellings share, with a key even if it came without.
    pub(super) fn checked(mut self, author: &Author, group: &str) -> Result<Self, Fault> {
        super::pages::check_own_group(self.group_id.take().as_deref(), group)?;
        if self.is_continuation() {
            self.title = None;
        }
        self.reply_required = self.requires_reply().then_some(true);
        self.ping = match self.ping {
            Some(Audience::Members(mut ids)) => {
                let mut seen = HashSet::new();
                ids.retain(|id| seen.insert(id.clone()));
                (!ids.is_empty()).then_some(Audience::Members(ids))
            }
            other => other,
        };
        // Lets the runtime repeat a call whose answer a failover lost.
        self.idempotency_key.get_or_insert_with(|| format!("{:032x}", fastrand::u128(..)));
        self.check(author).map(|()| self)
    }

    fn check(&self, author: &Author) -> Result<(), Fault> {
        let title = self.title.as_ref().map(|title| title.as_str().unwrap_or_default());
        let ids = if let Some(Audience::Members(ids)) = &self.ping { &ids[..] } else { &[] };
        let sizes = [
            ("content", self.content.len(), CONTENT_BYTES, "bytes"),
            ("title", title.map_or(0, str::len), TITLE_BYTES, "bytes"),
            ("idempotency_key", self.idempotency_key.as_ref().map_or(0, String::len), KEY_BYTES, "bytes"),
            ("source_ref", self.source_ref.as_ref().map_or(0, |source| source.as_str().len()), SOURCE_BYTES, "bytes"),
            ("ping", ids.len(), MAX_RECIPIENTS, "recipients"),
        ];
        if let Some((name, size, limit, unit)) = sizes.into_iter().find(|(_, size, limit, _)| size > limit) {
            return Err(Fault::new(
                Code::TooLarge,
                format_args!("{name} has {size} {unit}, past the limit of {limit}"),
            ));
        }
        let problems = [
            (self.kind.is_none(), "kind is required: coordination, informational or complain"),
            (self.content.trim().is_empty(), "content must not be blank"),
            (title.is_some_and(|title| title.trim().is_empty()), "title must be text that is not blank"),
            (self.idempotency_key.as_deref() == Some(""), "idempotency_key must not be empty"),
            (self.thread_id == Some(0), "thread_id must be a positive entry_id"),
            (self.reply_to == Some(0), "reply_to must be a positive entry_id"),
            (self.reply_within_s == Some(0), "reply_within_s is at least 1"),
            (self.reply_within_s.is_some() && !self.requires_reply(), "reply_within_s needs reply_required"),
            (self.requires_reply() && self.ping.is_none() && !self.is_continuation(), NO_RECIPIENT),
            (ids.iter().any(|id| Some(id.as_str()) == author.member()), "a member cannot ping itself"),
            (self.source_ref.is_some() && author.member().is_some(), "the runtime sets a member's source_ref"),
        ];
        problems.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, problem)| Err(Fault::bad_request(problem)))
    }

    /// A key is its author's own. `also` is whatever else makes the request what it is.
    pub(super) fn request(&self, author: &Author, also: &impl Serialize) -> (String, RequestId) {
        let digest = |json: serde_json::Result<Vec<u8>>| crate::digest(&json.expect("it is plain data"));
        let key = format!("{:032x}", digest(serde_json::to_vec(&(author.kind, &author.name, &self.idempotency_key))));
        (key.clone(), RequestId::Key { key, hash: digest(serde_json::to_vec(&(self, also))) })
    }
}

pub(super) const NO_RECIPIENT: &str =
    "reply_required needs a recipient: ping a member by its id, since \"all\" takes only those with work";

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn member() -> Author {
        Author { kind: AuthorKind::Member, ..Author::person("me") }
    }

    fn checked(mut fields: Value) -> Result<Draft, Fault> {
        for (key, value) in [("content", "text"), ("kind", "coordination")] {
            fields.as_object_mut().unwrap().entry(key).or_insert(value.into());
        }
        Json::of(&fields)?.decode::<Draft>()?.checked(&member(), "g")
    }

    #[test]
    fn a_bad_draft_is_refused_with_a_code_and_the_reason() {
        let many: Vec<_> = (0..257).map(|n| n.to_string()).collect();
        for (fields, code, reason) in [
            (json!({"kind": null}), Code::BadRequest, "kind is required"),
            (json!({"kind": "gossip"}), Code::BadRequest, "unknown variant `gossip`"),
            (json!({"content": " \n\t"}), Code::BadRequest, "blank"),
            (json!({"content": "é".repeat(32769)}), Code::TooLarge, "content has 65538 bytes"),
            (json!({"title": "t".repeat(257)}), Code::TooLarge, "title has 257 bytes"),
            (json!({"title": 7}), Code::BadRequest, "title must be text"),
            (json!({"idempotency_key": "k".repeat(257)}), Code::TooLarge, "idempotency_key has 257"),
            (json!({"ping": many}), Code::TooLarge, "ping has 257 recipients"),
            (json!({"ping": "everyone"}), Code::BadRequest, "a list of session ids"),
            (json!({"ping": ["peer", "me"]}), Code::BadRequest, "itself"),
            (json!({"reply_required": true, "ping": []}), Code::BadRequest, "needs a recipient"),
            (json!({"thread_id": 0}), Code::BadRequest, "positive"),
            (json!({"reply_to": -1}), Code::BadRequest, "-1"),
            (json!({"author": "another"}), Code::BadRequest, "unknown field `author`"),
            (json!({"goal": "a new field"}), Code::BadRequest, "unknown field `goal`"),
            (json!({"source_ref": "elsewhere"}), Code::BadRequest, "the runtime sets"),
            (json!({"group_id": "other"}), Code::Forbidden, "\"other\""),
        ] {
            let fault = checked(fields).unwrap_err();
            assert!(fault.code == code && fault.message.contains(reason), "{fault:?} should say {reason}");
        }
    }

    #[test]
    fn a_draft_at_every_limit_passes() {
        let ping: Vec<_> = (0..512).map(|n| (n % 256).to_string()).collect();
        let (title, key) = ("t".repeat(256), "k".repeat(256));
        let draft =
            checked(json!({"content": "c".repeat(65536), "title": title, "idempotency_key": key, "ping": ping}));
        assert!(matches!(draft.unwrap().ping, Some(Audience::Members(ids)) if ids.len() == 256));
    }

    #[test]
    fn the_default_title_is_the_first_line_that_has_words() {
        assert_eq!(checked(json!({"content": "\r\n Plan \r\nmore"})).unwrap().new_title(), "Plan");
        let title = checked(json!({"content": "é".repeat(200)})).unwrap().new_title();
        assert_eq!(title, "é".repeat(126) + "…");
    }

    #[test]
    fn a_continuation_is_checked_and_recognised_without_its_title() {
        for field in ["thread_id", "reply_to"] {
            let request = |title: Value| {
                checked(json!({field: 2, "idempotency_key": "k", "title": title})).unwrap().request(&member(), &())
            };
            assert_eq!(request("t".repeat(999).into()), request(Value::Null));
            assert_eq!(request(json!({"not": "text"})), request(Value::Null));
        }
    }
}
