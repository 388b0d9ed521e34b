//! The commands that are timed in a capsule. No log is involved.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fascicle_capsule::{Capsule, Config, Job, ProcessEvent, Role, RunEvent, Shell, Stream, Worker};

pub const SHELL_LINE: &str = "echo 42";

/// `program` is the running one by default.
pub fn start(program: Option<PathBuf>, folder: &Path) -> Result<Capsule> {
    let workspace = folder.join("workspace");
    Ok(Capsule::start(Config { program, workspace, scratch: folder.to_owned(), ..Config::default() }, None)?)
}

pub async fn shell(capsule: &Capsule, shell: &mut Shell) -> Result<()> {
    let mut process = shell.start(capsule, SHELL_LINE).await?;
    let output = process.next().await;
    ensure!(output == ProcessEvent::Output(Stream::Stdout, "42\n".into()), "the command gave {output:?}");
    ensure!(matches!(process.next().await, ProcessEvent::Exit(exit) if exit.code == 0), "the command failed");
    shell.finish();
    Ok(())
}

pub async fn typescript(worker: &Worker) -> Result<()> {
    let job = Job::Command { code: "const n: number = 41; n + 1".into(), modules: Default::default() };
    let done = worker.run(job, Path::new("/")).await.next().await;
    ensure!(matches!(done, RunEvent::Done(Ok(value)) if value == "42"), "the command did not give 42");
    Ok(())
}

pub async fn first_typescript(capsule: &Capsule) -> Result<Worker> {
    let worker = capsule.worker(Role::Model).await?;
    typescript(&worker).await?;
    Ok(worker)
}
