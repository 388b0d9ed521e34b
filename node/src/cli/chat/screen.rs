//! Entries, as a person reads them.

use std::fmt::Display;
use std::io::{self, IsTerminal};

use fascicle_wire::payload::{ToolCall, ToolResult, ToolStatus};
use fascicle_wire::{Entry, Payload};
use serde_json::Value;

use super::prompt::MARK;
use crate::cli::talk::Speech;
use crate::cli::terminal;

/// Tool activity is a glimpse. `fascicle tail` has all of it.
const GLIMPSE_LINES: usize = 6;
const GLIMPSE_CHARS: usize = 160;
const DIM: &str = "2";
const RED: &str = "31";

pub struct Screen {
    speech: Speech,
    has_styles: bool,
    /// The `seq` of the input that was typed here, and so is on the screen already.
    pub typed: Option<u64>,
    /// The invocations that have been seen and have not ended, oldest first.
    open: Vec<String>,
    is_thinking: bool,
}

impl Screen {
    pub fn new() -> Self {
        let is_set = |name, value: fn(&str) -> bool| std::env::var(name).is_ok_and(|set| value(&set));
        let is_plain = is_set("NO_COLOR", |set| !set.is_empty()) || is_set("TERM", |set| set == "dumb");
        let has_styles = io::stdout().is_terminal() && !is_plain;
        Self { speech: Speech::default(), has_styles, typed: None, open: Vec::new(), is_thinking: false }
    }

    pub fn running(&self) -> Option<&str> {
        self.open.first().map(String::as_str)
    }

    pub fn show(&mut self, entry: &Entry) -> anyhow::Result<()> {
        if let Some(id) = &entry.invocation_id {
            match self.open.iter().position(|open| open == id) {
                Some(at) if entry.kind().is_ending() => drop(self.open.remove(at)),
                None if !entry.kind().is_ending() => self.open.push(id.clone()),
                _ => {}
            }
        }
        self.speech.print(entry)?;
        match &entry.payload {
            Payload::UserMessage(message) if message.input.is_none() || message.input != self.typed => {
                self.gap()?;
                terminal::write(format!("{MARK}{}\n", terminal::safe(message.content.trim_end())))
            }
            Payload::ModelStart(start) => {
                self.is_thinking = false;
                if start.compaction.is_some() { self.aside("· shortening the conversation") } else { Ok(()) }
            }
            Payload::ThinkingDelta(_) if !std::mem::replace(&mut self.is_thinking, true) => self.aside("· thinking"),
            Payload::ToolCall(call) => self.glimpse(&format!("· {}: ", call.tool), &input(call), DIM),
            Payload::ToolUpdate(update) => self.glimpse("  ", &update.content, DIM),
            Payload::ToolResult(result) => self.result(result),
            Payload::CapsuleEscalating(asked) => {
                self.aside(format_args!("· waiting for `fascicle approve {}`", asked.escalation_id))
            }
            Payload::SubagentStart(start) => self.glimpse("· subagent: ", &start.prompt, DIM),
            Payload::EngineRetry(retry) => {
                let (next, last) = (retry.attempt + 1, retry.max_attempts);
                self.aside(format_args!("· trying the model again ({next} of {last})"))
            }
            Payload::ThreadSettings(settings) if settings.held == Some(true) => {
                self.aside("· the thread is held, and answers when it is released")
            }
            Payload::ContextReset(reset) if reset.from.is_none() => self.aside("· the model has forgotten the above"),
            Payload::PathwayAbort(_) => self.aside("· cancelled"),
            Payload::PathwayError(failure) => self.problem(&failure.error),
            _ => Ok(()),
        }
    }

    /// An empty line, before someone speaks.
    pub fn gap(&mut self) -> anyhow::Result<()> {
        self.speech.end_line()?;
        if io::stdout().is_terminal() { terminal::write("\n") } else { Ok(()) }
    }

    pub fn aside(&mut self, text: impl Display) -> anyhow::Result<()> {
        self.line(DIM, text)
    }

    pub fn problem(&mut self, text: impl Display) -> anyhow::Result<()> {
        self.line(RED, format_args!("error: {text}"))
    }

    fn result(&mut self, result: &ToolResult) -> anyhow::Result<()> {
        self.glimpse("  ", &result.content, if result.status == ToolStatus::Completed { DIM } else { RED })
    }

    fn glimpse(&mut self, lead: &str, text: &str, style: &str) -> anyhow::Result<()> {
        let mut lines = text.trim_end().lines();
        for (index, line) in lines.by_ref().take(GLIMPSE_LINES).enumerate() {
            let shown = line.char_indices().nth(GLIMPSE_CHARS).map_or(line, |(end, _)| &line[..end]);
            let (lead, cut) = (if index == 0 { lead } else { "  " }, if shown == line { "" } else { "…" });
            self.line(style, format_args!("{lead}{shown}{cut}"))?;
        }
        match lines.count() {
            0 => Ok(()),
            more => self.line(style, format_args!("  … and {more} more")),
        }
    }

    fn line(&mut self, style: &str, text: impl Display) -> anyhow::Result<()> {
        self.speech.end_line()?;
        let text = terminal::one_line(&text.to_string());
        terminal::write(if self.has_styles { format!("\x1b[{style}m{text}\x1b[0m\n") } else { text + "\n" })
    }
}

/// A call's only argument if that is text, as with `shell`, and otherwise its JSON.
fn input(call: &ToolCall) -> String {
    let arguments: Value = call.arguments.decode().unwrap_or_default();
    let only = arguments.as_object().filter(|fields| fields.len() == 1).and_then(|fields| fields.values().next());
    only.and_then(Value::as_str).filter(|text| !text.trim().is_empty()).unwrap_or(call.arguments.as_str()).to_owned()
}
