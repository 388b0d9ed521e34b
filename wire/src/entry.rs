//! Entries as owned values, and their JSON form.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::payload::Billing;
use crate::{Fault, Kind, Payload};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventTime {
    /// Wall-clock milliseconds since the Unix epoch.
    pub ms: u64,
    /// The entry's place in its thread: from 1, without gaps.
    pub seq: u64,
}

/// An entry of a thread's log.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// Deltas share the id of their final entry.
    pub id: String,
    pub time: EventTime,
    pub thread_id: String,
    pub invocation_id: Option<String>,
    pub payload: Payload,
    pub billing: Option<Box<Billing>>,
}

/// An entry that has no place in a log yet.
#[derive(Clone, Debug, PartialEq)]
pub struct NewEntry {
    /// Without one, the entry's id is `seq-N`.
    pub id: Option<String>,
    pub invocation_id: Option<String>,
    pub payload: Payload,
    pub billing: Option<Box<Billing>>,
}

impl Entry {
    pub fn kind(&self) -> Kind {
        self.payload.kind()
    }
}

impl NewEntry {
    pub fn new(payload: Payload) -> Self {
        Self { id: None, invocation_id: None, payload, billing: None }
    }

    pub fn with_id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    pub fn in_invocation(self, invocation_id: impl Into<String>) -> Self {
        Self { invocation_id: Some(invocation_id.into()), ..self }
    }
}

impl From<Payload> for NewEntry {
    fn from(payload: Payload) -> Self {
        Self::new(payload)
    }
}

/// The JSON envelope, on its way out.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Envelope<'a, P> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    time: Option<EventTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    thread_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    invocation_id: Option<&'a str>,
    r#type: Kind,
    payload: P,
    #[serde(skip_serializing_if = "Option::is_none")]
    billing: Option<&'a Billing>,
}

/// The JSON envelope, on its way in. The payload waits as text until its type is known.
#[derive(Deserialize)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    expecting = "an entry, such as {\"type\": ..., \"payload\": ...}"
)]
struct Unparsed {
    id: Option<String>,
    time: Option<EventTime>,
    thread_id: Option<String>,
    invocation_id: Option<String>,
    r#type: Kind,
    payload: Box<RawValue>,
    billing: Option<Box<Billing>>,
}

impl Unparsed {
    fn parse(self) -> Result<NewEntry, Fault> {
        let payload = Payload::from_json(self.r#type, self.payload.get())?;
        Ok(NewEntry { id: self.id, invocation_id: self.invocation_id, payload, billing: self.billing })
    }
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Envelope {
            id: Some(&self.id),
            time: Some(self.time),
            thread_id: Some(&self.thread_id),
            invocation_id: self.invocation_id.as_deref(),
            r#type: self.kind(),
            payload: &self.payload,
            billing: self.billing.as_deref(),
        }
        .serialize(serializer)
    }
}

impl Serialize for NewEntry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Envelope {
            id: self.id.as_deref(),
            time: None,
            thread_id: None,
            invocation_id: self.invocation_id.as_deref(),
            r#type: self.payload.kind(),
            payload: &self.payload,
            billing: self.billing.as_deref(),
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut unparsed = Unparsed::deserialize(deserializer)?;
        let time = unparsed.time.ok_or_else(|| D::Error::missing_field("time"))?;
        let thread_id = unparsed.thread_id.take().ok_or_else(|| D::Error::missing_field("threadId"))?;
        let NewEntry { id, invocation_id, payload, billing } = unparsed.parse().map_err(D::Error::custom)?;
        let id = id.ok_or_else(|| D::Error::missing_field("id"))?;
        Ok(Self { id, time, thread_id, invocation_id, payload, billing })
    }
}

/// Takes a whole [`Entry`] too, so that one thread's entries can be appended to another. The log sets `time` anew.
impl<'de> Deserialize<'de> for NewEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Unparsed::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}
