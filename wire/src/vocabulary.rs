//! Every entry type, once: its stored tag, its JSON name and its payload.

use rkyv::Archived;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::payload::*;
use crate::{Fault, archive};

macro_rules! vocabulary {
    ($($tag:literal $name:literal $variant:ident($payload:ty))*) => {
        /// An entry's `type`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(u8)]
        pub enum Kind { $(#[doc = concat!("`", $name, "`")] $variant = $tag,)* }

        /// An entry's type with its payload. Its JSON form is that of the payload alone.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(untagged)]
        pub enum Payload { $(#[doc = concat!("`", $name, "`")] $variant($payload),)* }

        /// A payload, checked and read in place.
        #[derive(Clone, Copy, Debug)]
        pub enum PayloadRef<'a> { $($variant(&'a Archived<$payload>),)* }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn from_name(name: &str) -> Result<Self, Fault> {
                match name {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(Fault::bad_request(format_args!("unknown entry type {name:?}; use \"custom\" for your own"))),
                }
            }

            #[inline]
            pub(crate) fn from_tag(tag: u8) -> Option<Self> {
                match tag { $($tag => Some(Self::$variant),)* _ => None }
            }
        }

        impl Payload {
            pub fn kind(&self) -> Kind {
                match self { $(Self::$variant(_) => Kind::$variant,)* }
            }

            pub fn from_json(kind: Kind, json: &str) -> Result<Self, Fault> {
                match kind { $(Kind::$variant => serde_json::from_str(json).map(Self::$variant),)* }
                    .map_err(|error| Fault::bad_request(format_args!("the payload of {}: {error}", kind.name())))
            }

            pub(crate) fn append_archive(&self, out: &mut Vec<u8>) {
                match self { $(Self::$variant(payload) => archive::append(out, payload),)* }
            }

            pub(crate) fn from_archive(kind: Kind, bytes: &[u8]) -> Result<Self, Fault> {
                match kind { $(Kind::$variant => archive::decode(bytes).map(Self::$variant),)* }
            }
        }

        impl<'a> PayloadRef<'a> {
            pub(crate) fn from_archive(kind: Kind, bytes: &'a [u8]) -> Result<Self, Fault> {
                match kind { $(Kind::$variant => archive::access(bytes).map(Self::$variant),)* }
            }
        }
    };
}

// A tag is stored, so it is never reused or changed. Tags stay below 128: the top bit marks billing.
vocabulary! {
    1 "thread:start" ThreadStart(ThreadStart)
    2 "thread:end" ThreadEnd(ThreadEnd)
    3 "user:message" UserMessage(UserMessage)
    4 "axon:agent:message" AgentMessage(AgentMessage)
    5 "axon:agent:message:delta" MessageDelta(Text)
    6 "axon:agent:thinking" Thinking(Text)
    7 "axon:agent:thinking:delta" ThinkingDelta(Text)
    8 "pathway:start" PathwayStart(PathwayStart)
    9 "pathway:complete" PathwayComplete(PathwayComplete)
    10 "pathway:abort" PathwayAbort(PathwayAbort)
    11 "pathway:error" PathwayError(PathwayError)
    12 "engine:retry" EngineRetry(EngineRetry)
    13 "capsule:stdin" CapsuleStdin(CapsuleStdin)
    14 "capsule:stdout" CapsuleStdout(CapsuleOutput)
    15 "capsule:stderr" CapsuleStderr(CapsuleOutput)
    16 "capsule:calls" CapsuleCalls(CapsuleCalls)
    17 "capsule:escalating" CapsuleEscalating(CapsuleEscalating)
    18 "capsule:denied" CapsuleDenied(CapsuleDenied)
    19 "capsule:manifest" CapsuleManifest(CapsuleManifest)
    20 "capsule:module:installed" ModuleInstalled(CapsuleModule)
    21 "capsule:module:removed" ModuleRemoved(CapsuleModule)
    22 "capsule:proc:spawned" ProcSpawned(ProcSpawned)
    23 "capsule:proc:stdout" ProcStdout(ProcOutput)
    24 "capsule:proc:stderr" ProcStderr(ProcOutput)
    25 "capsule:proc:exit" ProcExit(ProcExit)
    26 "capsule:proc:denied" ProcDenied(ProcDenied)
    27 "subagent:start" SubagentStart(SubagentStart)
    28 "subagent:entry" SubagentEntry(SubagentEntry)
    29 "subagent:complete" SubagentComplete(SubagentComplete)
    30 "subagent:error" SubagentError(SubagentError)
    31 "axon:agent:error" AgentError(AgentError)
    32 "input:queued" InputQueued(InputQueued)
    33 "input:withdrawn" InputWithdrawn(InputWithdrawn)
    34 "turn:start" TurnStart(TurnStart)
    35 "turn:end" TurnEnd(TurnEnd)
    36 "model:start" ModelStart(ModelStart)
    37 "model:end" ModelEnd(ModelEnd)
    38 "model:raw" ModelRaw(ModelRaw)
    39 "tool:call" ToolCall(ToolCall)
    40 "tool:update" ToolUpdate(ToolUpdate)
    41 "tool:result" ToolResult(ToolResult)
    42 "capsule:escalation:resolved" EscalationResolved(EscalationResolved)
    43 "context:compacted" ContextCompacted(ContextCompacted)
    44 "context:reset" ContextReset(ContextReset)
    45 "thread:settings" ThreadSettings(ThreadSettings)
    46 "workspace:moved" WorkspaceMoved(WorkspaceMoved)
    47 "council:entry" CouncilEntry(CouncilEntry)
    48 "council:ping" CouncilPing(CouncilPing)
    49 "custom" Custom(Custom)
}

impl Kind {
    /// A piece of text that its final entry repeats whole.
    #[inline]
    pub fn is_delta(self) -> bool {
        matches!(self, Self::MessageDelta | Self::ThinkingDelta)
    }

    /// The last entry of an invocation.
    pub fn is_ending(self) -> bool {
        matches!(self, Self::PathwayComplete | Self::PathwayAbort | Self::PathwayError)
    }
}

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Kind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_name(&String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
