use std::fs::File;
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use clap::Args;
use fascicle_wire::api::BackupBegun;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::target::Target;
use super::terminal;

/// Writes everything that a node or its cluster has stored to one file, while it goes on serving
#[derive(Args)]
pub struct Backup {
    /// Where to write it. An earlier backup there is replaced only once the new one is whole
    file: PathBuf,

    /// Read only this node's replicas, when its cluster has lost its majority for good. The last writes may be missing
    #[arg(long)]
    this_node: bool,

    #[command(flatten)]
    target: Target,
}

/// Turns a backup into a data folder, for `fascicle serve`
#[derive(Args)]
pub struct Restore {
    /// What `fascicle backup` wrote
    file: PathBuf,

    /// The folder to fill. It must be empty, or not exist
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
}

impl Backup {
    pub async fn run(self) -> anyhow::Result<()> {
        let cannot_write = || format!("cannot write {}", self.file.display());
        if self.file.metadata().is_ok_and(|found| !found.is_file()) {
            bail!("{} is not a regular file; name the file to write", self.file.display());
        }
        let dir = self.file.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        // Its mode is 0600.
        let mut draft = tempfile::NamedTempFile::new_in(dir).with_context(cannot_write)?;
        let client = self.target.connect().await?;
        let BackupBegun { id, estimated_bytes } =
            client.post("/v1/backups", &json!({"thisNode": self.this_node})).await?;
        let bar = progress(estimated_bytes)?;
        for number in 0.. {
            let path = format!("/v1/backups/{id}/{number}");
            let piece = tokio::select! {
                piece = client.call_raw("GET", &path, Vec::new(), None) => piece?,
                // Returning deletes the draft, which has secrets in it.
                _ = tokio::signal::ctrl_c() => bail!("interrupted; no backup was written"),
            };
            if piece.is_empty() {
                break;
            }
            draft.write_all(&piece).with_context(cannot_write)?;
            bar.inc(piece.len() as u64);
            bar.set_length(estimated_bytes.max(bar.position()));
        }
        draft.as_file().sync_all().with_context(cannot_write)?;
        let size = HumanBytes(draft.persist(&self.file).with_context(cannot_write)?.metadata()?.len());
        File::open(dir).and_then(|dir| dir.sync_all()).with_context(cannot_write)?;
        drop(bar);
        terminal::note(format_args!(
            "Wrote {} ({size}). It holds secrets: the root token, the cluster's key and the agents' .env files.",
            self.file.display()
        ));
        Ok(())
    }
}

impl Restore {
    pub async fn run(self) -> anyhow::Result<()> {
        let (file, data) = (self.file.display().to_string(), self.data.display().to_string());
        let backup = File::open(&self.file).with_context(|| format!("cannot read {file}"))?;
        let backup = BufReader::new(progress(backup.metadata()?.len())?.wrap_read(backup));
        let restored = tokio::task::spawn_blocking(move || fascicle_log::restore(backup, &self.data)).await?;
        restored.with_context(|| file.clone())?;
        terminal::note(format_args!("Restored {file}. Start it with: fascicle serve --data {data}"));
        Ok(())
    }
}

/// Drawn only on a terminal.
fn progress(bytes: u64) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left")?;
    Ok(ProgressBar::new(bytes).with_style(style).with_finish(ProgressFinish::AndClear))
}
