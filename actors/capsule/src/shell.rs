//! Carries the working folder and the variables from one shell command to the next.
//!
//! Each command has a `sh` of its own, so none can leave the next one hanging. As that shell exits, it writes its state
//! to a file in memory, and the next one starts by reading it in.

use std::{
    fs::File,
    io::Seek,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use rustix::fs::{SealFlags, fcntl_add_seals};

use crate::{
    Capsule, Error, Process,
    channel::{self, Launch},
};

/// The descriptor of that file in the shell.
pub(crate) const STATE_FD: i32 = 9;

/// The state travels in one environment variable, and Linux allows each of those 128 KiB.
const MAX_STATE_BYTES: u64 = 120 * 1024;

/// On the command's own first line, so that the line numbers in its errors are right.
const PREAMBLE: &str = r#"eval "${FASCICLE_STATE-}"; unset FASCICLE_STATE; trap '{ set +eux; printf "%s\0" "$PWD"; set; export -p; printf "\0"; } 2>/dev/null >&9' EXIT; "#;

/// Variables that a shell keeps for itself, besides those that start with `BASH`.
const SHELLS_OWN: &[&str] = &[
    "_",
    "DIRSTACK",
    "EUID",
    "FUNCNAME",
    "GROUPS",
    "IFS",
    "LINENO",
    "OPTIND",
    "PIPESTATUS",
    "PPID",
    "PWD",
    "RANDOM",
    "SECONDS",
    "SHELLOPTS",
    "SHLVL",
    "UID",
];

#[derive(Default)]
pub struct Shell {
    cwd: Option<PathBuf>,
    variables: Option<String>,
    state: Option<File>,
}

impl Shell {
    /// The folder that the next command starts in: the workspace, at first and when the last one has been removed.
    pub fn cwd<'a>(&'a self, workspace: &'a Path) -> &'a Path {
        self.cwd.as_deref().filter(|cwd| cwd.is_dir()).unwrap_or(workspace)
    }

    pub fn set_cwd(&mut self, cwd: PathBuf) {
        self.cwd = Some(cwd);
    }

    /// Starts a command with no input. Call [`finish`](Self::finish) after its exit.
    pub async fn start(&mut self, capsule: &Capsule, code: &str) -> Result<Process, Error> {
        let state = channel::memory_file()?;
        state.set_len(MAX_STATE_BYTES)?;
        fcntl_add_seals(&state, SealFlags::GROW).map_err(std::io::Error::from)?;
        let env = match &self.variables {
            Some(variables) => [("FASCICLE_STATE".to_owned(), variables.clone())].into(),
            None => capsule.config().environment(),
        };
        let cwd = self.cwd(&capsule.config().workspace).to_owned();
        let mut process =
            capsule.launch(Launch { script: format!("{PREAMBLE}{code}"), cwd, env }, Some(&state)).await?;
        drop(process.take_stdin());
        self.state = Some(state);
        Ok(process)
    }

    /// Takes over what the command left. A command that was killed, or left too much, changes nothing.
    pub fn finish(&mut self) {
        let Some(mut state) = self.state.take() else { return };
        let mut bytes = vec![0; state.stream_position().unwrap_or(0).min(MAX_STATE_BYTES) as usize];
        if state.read_exact_at(&mut bytes, 0).is_err() {
            return;
        }
        let text = String::from_utf8_lossy(&bytes);
        let mut fields = text.split('\0');
        if let Some(cwd) = fields.next().filter(|cwd| cwd.starts_with('/')) {
            self.cwd = Some(cwd.into());
        }
        if let (Some(variables), Some("")) = (fields.next(), fields.next()) {
            self.variables = Some(statements(variables).filter(|statement| is_users(statement)).collect());
        }
    }
}

fn is_users(statement: &str) -> bool {
    let name = statement.strip_prefix("export ").unwrap_or(statement).split(['=', '\n']).next().unwrap_or_default();
    !name.starts_with("BASH") && !SHELLS_OWN.contains(&name)
}

/// Splits a shell's listing of its variables after each newline that is outside quotes.
fn statements(listing: &str) -> impl Iterator<Item = &str> {
    let (mut quote, mut escapes, mut escaped, mut previous) = (None, true, false, ' ');
    listing.split_inclusive(move |c| {
        match (quote, c) {
            _ if escaped => escaped = false,
            (_, '\\') if escapes => escaped = true,
            (None, '\'' | '"') => (quote, escapes) = (Some(c), c == '"' || previous == '$'),
            (Some(open), _) if open == c => (quote, escapes) = (None, true),
            _ => {}
        }
        previous = c;
        c == '\n' && quote.is_none()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listings_of_dash_and_bash_split_into_their_variables() {
        let listing = ["A='x\ny'\"'\"'\\'\n", "export B=\"q\\\"\nr\"\n", "C=$'it\\'s'\n", "D='a'\\''b'\n"];
        assert_eq!(statements(&listing.concat()).collect::<Vec<_>>(), listing);
    }
}
