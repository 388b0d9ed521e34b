//! The one process that enters the sandbox, and the parent of every command. Commands share its namespaces and its
//! Landlock domain, so one can reach the server that another started, and none can reach the supervisor.

use std::{
    fs, io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    process::Command,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, Resource, Rlimit, WaitOptions, getegid, geteuid, getpid, set_child_subreaper, setrlimit, waitpid},
};
use serde::{Deserialize, Serialize};

use super::{broker::Broker, confine, grants, kernel, namespaces, reap};
use crate::{
    Config, Sandbox, Tier,
    channel::{self, Launch},
    shell::STATE_FD,
};

/// Linux allows one argument 128 KiB.
const MAX_ARGUMENT_BYTES: usize = 100 * 1024;

/// `RLIMIT_NPROC` counts threads.
const THREADS_PER_PROCESS: u64 = 16;

#[derive(Serialize, Deserialize)]
pub enum Report {
    Started { id: u64, pid: i32 },
    Failed { id: u64, reason: String },
    Exited { pid: i32, code: i32 },
}

/// The supervisor's handle. It sends an id with the descriptors of a spawn, and receives [`Report`]s.
pub struct Launcher {
    pub pid: Pid,
    pub tier: Tier,
    pub socket: OwnedFd,
    pub broker: Option<Broker>,
}

impl Launcher {
    /// Tries the tiers from the strongest down. Only trying tells: some hosts grant a namespace and refuse its use.
    pub fn start(config: &Config) -> Result<Self, String> {
        let plain = namespaces::flags(config);
        let mut attempts = vec![];
        if config.sandbox == Sandbox::Auto {
            attempts.extend(geteuid().is_root().then_some((Tier::Namespaces, plain)));
            attempts.push((Tier::Namespaces, plain | libc::CLONE_NEWUSER));
        }
        attempts.push((if config.sandbox == Sandbox::Off { Tier::Off } else { Tier::Landlock }, 0));
        let mut causes = vec![];
        for (tier, flags) in attempts {
            match Self::attempt(config, tier, flags) {
                Ok(launcher) => return Ok(launcher),
                Err(error) => causes.push(format!("{tier}: {error}")),
            }
        }
        Err(format!(
            "this host offers no sandbox ({}): enable user namespaces or Landlock, or start the node with `--sandbox off`",
            causes.join("; ")
        ))
    }

    fn attempt(config: &Config, tier: Tier, flags: i32) -> io::Result<Self> {
        let (socket, far_end) = channel::pair()?;
        let (uid, gid) = (geteuid(), getegid());
        let pid = kernel::fork(flags, far_end.as_fd(), |supervisor| {
            let entered = (|| {
                if flags & libc::CLONE_NEWUSER != 0 {
                    namespaces::map_user(uid, gid)?;
                    // Here the kernel counts this capsule alone, which stops a fork bomb between two censuses.
                    let most = Some(config.limits.processes as u64 * THREADS_PER_PROCESS);
                    let _ = setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most });
                }
                enter(config, tier)
            })();
            let listener = entered.as_ref().ok().and_then(Option::as_ref).map(AsFd::as_fd);
            channel::send(&supervisor, &entered.as_ref().err().map(io::Error::to_string), listener.as_slice())?;
            drop(entered?);
            serve(supervisor)
        })?;
        drop(far_end);
        match channel::receive::<Option<String>>(&socket) {
            Ok((None, mut fds)) => {
                rustix::io::ioctl_fionbio(&socket, true)?;
                Ok(Self { pid, tier, socket, broker: fds.pop().map(|fd| Broker::new(fd, pid, config.writable())) })
            }
            failed => {
                waitpid(Some(pid), WaitOptions::empty())?;
                Err(io::Error::other(failed?.0.unwrap_or_default()))
            }
        }
    }
}

fn enter(config: &Config, tier: Tier) -> io::Result<Option<OwnedFd>> {
    // When the machine runs out of memory, the kernel should take a command before the node.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    set_child_subreaper(Some(getpid()))?;
    if tier == Tier::Off {
        return Ok(None);
    }
    let grants = grants::for_commands(config);
    if tier == Tier::Namespaces {
        namespaces::furnish(config, &grants)?;
    }
    confine::commands(config, tier, grants)
}

fn serve(supervisor: OwnedFd) -> io::Result<()> {
    let exits = kernel::child_exits()?;
    // Taken, so that the pipe on which a failed `exec` is reported never has the number that a shell's state gets.
    let _reserved = rustix::io::fcntl_dupfd_cloexec(&exits, STATE_FD)?;
    loop {
        let mut ready = [PollFd::new(&supervisor, PollFlags::IN), PollFd::new(&exits, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut ready, None))?;
        if !ready[0].revents().is_empty() {
            let (id, fds) = channel::receive(&supervisor)?;
            let report = match launch(fds) {
                Ok(pid) => Report::Started { id, pid },
                Err(error) => Report::Failed { id, reason: error.to_string().chars().take(500).collect() },
            };
            channel::send(&supervisor, &report, &[])?;
        }
        if !ready[1].revents().is_empty() {
            for (pid, code) in reap(&exits) {
                channel::send(&supervisor, &Report::Exited { pid: pid.as_raw_pid(), code }, &[])?;
            }
        }
    }
}

fn launch(fds: Vec<OwnedFd>) -> io::Result<i32> {
    let mut fds = fds.into_iter();
    let mut next = || fds.next().ok_or_else(|| io::Error::other("too many open files"));
    let Launch { script, cwd, env } = channel::unpack(next()?)?;
    if !cwd.is_dir() {
        return Err(io::Error::other(format!("the working folder {} does not exist", cwd.display())));
    }
    let mut command = Command::new("/bin/sh");
    command.args(arguments(&script)).current_dir(cwd).env_clear().envs(env);
    command.stdin(next()?).stdout(next()?).stderr(next()?);
    let state = next().ok();
    kernel::isolate(&mut command, state.as_ref().map(|fd| (fd.as_raw_fd(), STATE_FD)));
    let child = command.spawn().map_err(|error| io::Error::other(format!("the command could not start: {error}")))?;
    Ok(child.id() as i32)
}

/// A script too long for one argument goes in several, which the shell joins again.
fn arguments(mut script: &str) -> Vec<String> {
    let mut arguments = vec!["-c".to_owned(), "--".to_owned()];
    if script.len() <= MAX_ARGUMENT_BYTES {
        arguments.extend([script.to_owned(), "sh".to_owned()]);
        return arguments;
    }
    let mut pieces = vec![];
    while !script.is_empty() {
        pieces.push(script[..script.floor_char_boundary(MAX_ARGUMENT_BYTES)].to_owned());
        script = &script[script.floor_char_boundary(MAX_ARGUMENT_BYTES)..];
    }
    let joined: String = (1..=pieces.len()).map(|number| format!("${{{number}}}")).collect();
    arguments.extend([format!("eval \"set --; {joined}\""), "sh".to_owned()]);
    arguments.extend(pieces);
    arguments
}
