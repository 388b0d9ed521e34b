//! The machine: its cores, a scratch folder on a real disk, and server processes that cannot outlive the harness.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Usage;

/// How long a server may take to start.
const START_WITHIN: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, clap::Args)]
#[group(id = "host")]
pub struct Options {
    /// Where to make the temporary data folder [default: the first of $TMPDIR, /var/tmp and . that is on a disk]
    #[arg(long, value_name = "DIR", global = true)]
    pub scratch: Option<PathBuf>,
}

/// Where servers run.
#[derive(Clone)]
pub struct Host {
    scratch: PathBuf,
    /// The cores of the servers and of the generator.
    cores: Option<[CpuSet; 2]>,
}

impl Host {
    /// With `pin`, servers get one core and the generator another.
    pub fn new(options: &Options, pin: bool) -> Result<Self> {
        // Peers need a descriptor for each connection, and inherit the limit.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let scratch = match &options.scratch {
            Some(folder) => folder.clone(),
            None => [std::env::temp_dir(), "/var/tmp".into(), ".".into()]
                .into_iter()
                .find(|folder| is_on_a_disk(folder))
                .context("no temporary folder is on a disk, and a sync to memory measures nothing; pass --scratch")?,
        };
        // Some servers change their working folder.
        Ok(Self { scratch: std::path::absolute(scratch)?, cores: pin.then(two_cores).transpose()? })
    }

    /// The same place, with every core for everyone.
    pub fn unpinned(&self) -> Self {
        Self { cores: None, ..self.clone() }
    }

    /// The room that is left for servers' data.
    pub fn free_bytes(&self) -> Result<u64> {
        let disk = rustix::fs::statvfs(&self.scratch)?;
        Ok(disk.f_bavail * disk.f_frsize)
    }

    /// Runs the generator, on a thread of its own that is its whole runtime.
    pub fn generate<T: Send>(&self, work: impl AsyncFnOnce() -> Result<T> + Send) -> Result<T> {
        let generate = || {
            if let Some([_, generator]) = &self.cores {
                sched_setaffinity(None, generator)?;
            }
            // One queue for sockets and subscribers. In a `LocalSet`, subscribers and the sender would starve behind the
            // sockets, and that wait would count as the system's latency.
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default())?;
            runtime.block_on(work())
        };
        std::thread::scope(|scope| scope.spawn(generate).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn site(&self) -> Result<Rc<Site>> {
        let folder = tempfile::Builder::new().prefix("fascicle-loadtest-").tempdir_in(&self.scratch);
        let folder = folder.with_context(|| format!("cannot make a folder in {}", self.scratch.display()))?;
        let waiter = |script: &str| {
            let mut command = Command::new("/bin/sh");
            command.args(["-c", script, "sh"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            command.process_group(0);
            command
        };
        let leader = waiter("read _").spawn()?;
        let janitor = waiter(r#"read _; kill -s KILL -- "-$1"; rm -rf "$2" || { sleep 1; rm -rf "$2"; }"#)
            .arg(leader.id().to_string())
            .arg(folder.path())
            .spawn()?;
        Ok(Rc::new(Site { folder: folder.keep(), leader, janitor, cores: self.cores }))
    }
}

fn is_on_a_disk(folder: &Path) -> bool {
    const TMPFS_AND_RAMFS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok()
        && rustix::fs::statfs(folder).is_ok_and(|stat| !TMPFS_AND_RAMFS.contains(&(stat.f_type as u32)))
}

fn two_cores() -> Result<[CpuSet; 2]> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).map(|core| {
        let mut set = CpuSet::new();
        set.set(core);
        set
    });
    let (first, last) = cores.next().zip(cores.next_back()).context("pinning needs two cores, and there is one")?;
    Ok([first, last])
}

/// A temporary folder and a process group for servers.
///
/// A janitor process waits on a pipe from the harness. However the harness ends, the pipe closes, and the janitor kills
/// the group and removes the folder.
pub struct Site {
    folder: PathBuf,
    /// It only gives the group its id.
    leader: Child,
    janitor: Child,
    cores: Option<[CpuSet; 2]>,
}

impl Site {
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Starts a server, whose output goes to a file.
    pub fn spawn(self: &Rc<Self>, name: &str, command: &mut Command) -> Result<Server> {
        let log = self.path(&format!("{name}.log"));
        let output = File::create(&log)?;
        command.process_group(self.leader.id() as i32).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        // A child inherits the cores of the thread that starts it, so it sizes its pools for the one that it has.
        let pin = |which: usize| self.cores.map_or(Ok(()), |cores| sched_setaffinity(None, &cores[which]));
        pin(0)?;
        let child = command.spawn();
        pin(1)?;
        let child = child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Server { name: name.to_owned(), child, log, _site: self.clone() })
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // Waiting closes a child's standard input first.
        let _ = self.janitor.wait();
        let _ = self.leader.wait();
    }
}

/// A server's process. Dropping it is SIGKILL.
pub struct Server {
    name: String,
    child: Child,
    log: PathBuf,
    _site: Rc<Site>,
}

impl Server {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn usage(&self) -> Usage {
        usage(self.pid())
    }

    /// Fails, with its last words, if the server has exited.
    pub fn check(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("{} ended ({status}): {}", self.name, self.last_words()),
            None => Ok(()),
        }
    }

    /// Tries `ready` until it gives something.
    pub async fn started<T>(&mut self, mut ready: impl AsyncFnMut() -> Option<T>) -> Result<T> {
        let deadline = Instant::now() + START_WITHIN;
        while Instant::now() < deadline {
            self.check()?;
            match ready().await {
                Some(ready) => return Ok(ready),
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
        bail!("{} was not ready after {START_WITHIN:?}: {}", self.name, self.last_words())
    }

    fn last_words(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().filter(|line| !line.trim().is_empty()).collect();
        lines[lines.len().saturating_sub(3)..].join(" | ")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Nothing, for a process that is gone.
pub fn usage(pid: u32) -> Usage {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    // proc_pid_stat(5) counts fields from 1. The second is the name, which may hold anything.
    let fields: Vec<_> = stat.rsplit(") ").next().unwrap_or_default().split(' ').collect();
    let field = |number: usize| fields.get(number - 3).and_then(|field| field.parse::<u64>().ok()).unwrap_or(0);
    Usage {
        cpu: Duration::from_millis((field(14) + field(15)) * 1000 / rustix::param::clock_ticks_per_second()),
        resident_bytes: field(24) * rustix::param::page_size() as u64,
    }
}

/// The most memory that a process has had resident since the last call.
pub fn take_peak_bytes(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    // See proc_pid_clear_refs(5). If it fails, the peak is that of the process's whole life.
    let _ = fs::write(format!("/proc/{pid}/clear_refs"), "5");
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse().ok());
    kib.unwrap_or(0u64) << 10
}
