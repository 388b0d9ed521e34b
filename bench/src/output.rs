//! Where results go: the terminal, and a folder.

use std::fs;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use serde::Serialize;

pub struct Output {
    folder: PathBuf,
    json: bool,
}

impl Output {
    pub fn new(folder: PathBuf, json: bool) -> Result<Self> {
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        Ok(Self { folder, json })
    }

    /// Where JSON has stdout, text goes to stderr.
    pub fn show(&self, progress: &ProgressBar, text: &str) -> Result<()> {
        let out: &mut dyn Write = if self.json { &mut std::io::stderr() } else { &mut stdout() };
        Ok(progress.suspend(|| writeln!(out, "{}\n", text.trim_end()))?)
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.folder.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Writes a plot, unless it is empty, and gives the Markdown that shows it.
    pub fn plot(&self, name: &str, svg: &str) -> Result<String> {
        if svg.is_empty() {
            return Ok(String::new());
        }
        self.write(&format!("{name}.svg"), svg)?;
        Ok(format!("\n![{name}]({name}.svg)\n"))
    }

    /// What an earlier run wrote.
    pub fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.folder.join(name)).ok()
    }

    pub fn finish(&self, progress: &ProgressBar, report: &str, results: &impl Serialize) -> Result<()> {
        progress.finish_and_clear();
        eprintln!("The report is {}", self.folder.join(report).display());
        if self.json {
            writeln!(stdout(), "{}", serde_json::to_string(results)?)?;
        }
        Ok(())
    }
}
