//! Where the programs under test are.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is in a workspace")
}

/// The folder that `install-peers` fills.
pub fn peers() -> PathBuf {
    env::var_os("FASCICLE_PEERS").map_or_else(|| workspace().join("bench/peers"), PathBuf::from)
}

/// An installed peer, or else a program of that name on the path.
pub fn peer(name: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = [peers().join("bin")].into_iter().chain(env::split_paths(&path));
    let found = folders.map(|folder| folder.join(name)).find(|program| program.is_file());
    found.with_context(|| format!("{name} is not installed; run bench/install-peers, or choose others with --peers"))
}

pub fn fascicle() -> Result<PathBuf> {
    if let Some(binary) = env::var_os("FASCICLE_BINARY") {
        return Ok(binary.into());
    }
    let build = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
        .args(["build", "--release", "--package", "fascicle", "--message-format", "json-render-diagnostics"])
        .current_dir(workspace())
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo; set FASCICLE_BINARY")?;
    ensure!(build.status.success(), "cannot build fascicle");
    let messages = serde_json::Deserializer::from_slice(&build.stdout).into_iter::<Value>();
    let binary = messages.flatten().find_map(|message| Some(message["executable"].as_str()?.into()));
    binary.context("cargo built no executable")
}
