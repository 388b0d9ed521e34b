use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use fascicle_capsule::{Capsule, Config, Exit, Process, ProcessEvent, Sandbox, Spawn};
use tempfile::TempDir;

pub const PROGRAM: &str = "CAPSULE_PROGRAM";
pub const DEADLINE: Duration = Duration::from_secs(60);

pub fn program() -> PathBuf {
    std::env::var_os(PROGRAM).unwrap_or(env!("CARGO_BIN_EXE_fascicle-capsule").into()).into()
}

pub struct Rig {
    pub folder: TempDir,
    pub config: Config,
}

impl Rig {
    pub fn new(sandbox: Sandbox) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (workspace, scratch) = (folder.path().join("workspace"), folder.path().join("scratch"));
        Self { config: Config { program: Some(program()), sandbox, workspace, scratch, ..Config::default() }, folder }
    }

    pub fn tiers() -> [Self; 2] {
        [Sandbox::Auto, Sandbox::Landlock].map(Self::new)
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    pub fn start(&self) -> Capsule {
        Capsule::start(self.config.clone(), None).unwrap()
    }

    /// The states of the processes whose working folder is the workspace.
    pub fn processes(&self) -> Vec<char> {
        let state = |path: &Path| fs::read_to_string(path.join("stat")).ok()?.rsplit(") ").next()?.chars().next();
        let all = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        let ours = all.filter(|path| fs::read_link(path.join("cwd")).is_ok_and(|cwd| cwd == self.config.workspace));
        ours.filter_map(|path| state(&path)).collect()
    }
}

pub async fn spawn(capsule: &Capsule, command: &str) -> Process {
    capsule.spawn(Spawn { command: command.to_owned(), ..Spawn::default() }).await.unwrap()
}

pub async fn finish(mut process: Process) -> (String, Exit) {
    drop(process.take_stdin());
    let mut output = String::new();
    loop {
        match tokio::time::timeout(DEADLINE, process.next()).await.expect("the command should end") {
            ProcessEvent::Output(_, text) => output.push_str(&text),
            ProcessEvent::Exit(exit) => return (output, exit),
        }
    }
}

pub async fn sh(capsule: &Capsule, command: &str) -> String {
    finish(spawn(capsule, command).await).await.0
}

pub async fn until(what: &str, holds: impl Fn() -> bool) {
    let waiting = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(DEADLINE, waiting).await.unwrap_or_else(|_| panic!("waited in vain until {what}"));
}
