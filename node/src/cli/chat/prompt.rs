//! Reading a line, with editing and history.

use std::io::{self, IsTerminal};

use anyhow::Context;
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};

use crate::cli::terminal;

pub const MARK: &str = "> ";

pub enum Typed {
    Line(String),
    Interrupt,
    End,
}

pub struct Prompt(DefaultEditor);

impl Prompt {
    pub fn new() -> anyhow::Result<Self> {
        let config = Config::builder().auto_add_history(true).build();
        DefaultEditor::with_config(config).map(Self).context("cannot use the terminal")
    }

    /// Otherwise each line of the input is a message.
    pub fn is_interactive(&self) -> bool {
        io::stdin().is_terminal()
    }

    /// The editor shows a recalled line as it is, and anyone who can send to the thread may have written this one.
    pub fn remember(&mut self, line: &str) -> anyhow::Result<()> {
        Ok(self.0.add_history_entry(terminal::safe(line)).map(drop)?)
    }

    pub fn read(&mut self) -> anyhow::Result<Typed> {
        match tokio::task::block_in_place(|| self.0.readline(MARK)) {
            Ok(line) => Ok(Typed::Line(line.trim_start_matches('\u{feff}').to_owned())),
            Err(ReadlineError::Interrupted) => Ok(Typed::Interrupt),
            Err(ReadlineError::Eof) => Ok(Typed::End),
            Err(error) => Err(error).context("cannot read the input"),
        }
    }
}
