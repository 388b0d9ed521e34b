//! Every entry type, once: its stored tag, its JSON name, its payload and what it records.

use rkyv::Archived;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::payload::*;
use crate::{Fault, archive};

macro_rules! vocabulary {
    ($($tag:literal $name:literal $variant:ident($payload:ty): $doc:literal)*) => {
        /// An entry's `type`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(u8)]
        pub enum Kind { $(#[doc = concat!("`", $name, "`: ", $doc)] $variant = $tag,)* }

        /// An entry's type with its payload. Its JSON form is that of the payload alone.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(untagged)]
        pub enum Payload { $(#[doc = concat!("`", $name, "`: ", $doc)] $variant($payload),)* }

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

            /// What it records, and the name of its payload.
            #[cfg(test)]
            pub(crate) fn declare(self, types: &mut crate::declarations::Types) -> (&'static str, String) {
                match self { $(Self::$variant => ($doc, <$payload as crate::declarations::Declare>::declare(types)),)* }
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
    1 "thread:start" ThreadStart(ThreadStart): "The first entry of a thread."
    2 "thread:end" ThreadEnd(ThreadEnd): "The last entry of a closed thread."
    3 "user:message" UserMessage(UserMessage): "A message enters the conversation."
    4 "axon:agent:message" AgentMessage(AgentMessage): "The whole text of an answer."
    5 "axon:agent:message:delta" MessageDelta(Text): "A piece of an answer."
    6 "axon:agent:thinking" Thinking(Text): "The whole of a model's reasoning."
    7 "axon:agent:thinking:delta" ThinkingDelta(Text): "A piece of reasoning."
    8 "pathway:start" PathwayStart(PathwayStart): "An invocation starts."
    9 "pathway:complete" PathwayComplete(PathwayComplete): "An invocation ends well."
    10 "pathway:abort" PathwayAbort(PathwayAbort): "An invocation is cancelled."
    11 "pathway:error" PathwayError(PathwayError): "An invocation fails."
    12 "engine:retry" EngineRetry(EngineRetry): "A model call is about to be tried again."
    13 "capsule:stdin" CapsuleStdin(CapsuleStdin): "A command starts."
    14 "capsule:stdout" CapsuleStdout(CapsuleOutput): "A command's output."
    15 "capsule:stderr" CapsuleStderr(CapsuleOutput): "A command's error output."
    16 "capsule:calls" CapsuleCalls(CapsuleCalls): "The calls that a command made to modules."
    17 "capsule:escalating" CapsuleEscalating(CapsuleEscalating): "A call waits for a person's approval."
    18 "capsule:denied" CapsuleDenied(CapsuleDenied): "Policy refused a call."
    19 "capsule:manifest" CapsuleManifest(CapsuleManifest): "What a module exports."
    20 "capsule:module:installed" ModuleInstalled(CapsuleModule): "A module is added."
    21 "capsule:module:removed" ModuleRemoved(CapsuleModule): "A module is removed."
    22 "capsule:proc:spawned" ProcSpawned(ProcSpawned): "A subprocess starts."
    23 "capsule:proc:stdout" ProcStdout(ProcOutput): "A subprocess's output."
    24 "capsule:proc:stderr" ProcStderr(ProcOutput): "A subprocess's error output."
    25 "capsule:proc:exit" ProcExit(ProcExit): "A subprocess ends."
    26 "capsule:proc:denied" ProcDenied(ProcDenied): "Policy refused a command line."
    27 "subagent:start" SubagentStart(SubagentStart): "A subagent starts."
    28 "subagent:entry" SubagentEntry(SubagentEntry): "An entry of a subagent's thread."
    29 "subagent:complete" SubagentComplete(SubagentComplete): "A subagent has answered."
    30 "subagent:error" SubagentError(SubagentError): "A subagent has failed."
    31 "axon:agent:error" AgentError(AgentError): "A runtime error."
    32 "input:queued" InputQueued(InputQueued): "A message is accepted."
    33 "input:withdrawn" InputWithdrawn(InputWithdrawn): "A queued message is taken back."
    34 "turn:start" TurnStart(TurnStart): "A model call and its tools start."
    35 "turn:end" TurnEnd(TurnEnd): "A turn ends."
    36 "model:start" ModelStart(ModelStart): "An attempt at a model call starts."
    37 "model:end" ModelEnd(ModelEnd): "An attempt ends."
    38 "model:raw" ModelRaw(ModelRaw): "An event as the provider sent it, if the agent asks for those."
    39 "tool:call" ToolCall(ToolCall): "A tool call is taken up."
    40 "tool:update" ToolUpdate(ToolUpdate): "A tool's progress."
    41 "tool:result" ToolResult(ToolResult): "The one result of a tool call."
    42 "capsule:escalation:resolved" EscalationResolved(EscalationResolved): "An escalation is settled."
    43 "context:compacted" ContextCompacted(ContextCompacted): "A summary replaces the earlier conversation."
    44 "context:reset" ContextReset(ContextReset): "The model's context is emptied, or its end is cut off."
    45 "thread:settings" ThreadSettings(ThreadSettings): "Settings change. It holds only those that did."
    46 "workspace:moved" WorkspaceMoved(WorkspaceMoved): "The workspace is on another node."
    47 "council:entry" CouncilEntry(CouncilEntry): "A publication, in a Council group's log."
    48 "council:ping" CouncilPing(CouncilPing): "A ping, in a member's log. In a group's, a notice that a reply will not come."
    49 "custom" Custom(Custom): "Your own data."
    50 "subagent:spawn" SubagentSpawn(SubagentSpawn): "`council.publish_spawn` has made a child that outlives its command."
    51 "subagent:cost" SubagentCost(SubagentCost): "What an invocation of such a child spent, in the log of its tree's root."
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
