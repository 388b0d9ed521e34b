//! The process that stands between the node and the sandbox. It stays outside, where no command can signal it, and
//! enforces the lease and the limits even while the node is frozen. When its lifeline closes it kills all below it.

mod broker;
mod confine;
mod grants;
mod kernel;
mod launcher;
mod namespaces;
mod syscalls;
mod tree;

use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::LazyLock,
    time::{Duration, Instant},
};

pub use kernel::{fill_random, since_boot};
use launcher::{Launcher, Report};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{
        Pid, PidfdFlags, Resource, Rlimit, Signal, WaitOptions, chdir, getpid, pidfd_open, pidfd_send_signal,
        set_child_subreaper, set_parent_process_death_signal, setrlimit, setsid, wait,
    },
};

use crate::{
    Config, Exit, Lease, Role, Sandbox, Tier,
    channel::{self, Request, Status, Terminate},
    lease::Standing,
    worker::Engine,
};

/// The time between two censuses doubles while the number of processes stays the same.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(320);

/// What commands may still write on a disk that is past its reserve, so that they can tidy up.
const DISK_GRACE_MIB: u64 = 16;

const TERMINATION_GRACE: Duration = Duration::from_secs(2);

/// Forks a supervisor for each lifeline that the node sends.
pub fn origin() -> ! {
    // Out of the node's session, Ctrl-C in its terminal cannot end a supervisor before its commands.
    let ready = kernel::close_inherited().and_then(|()| Ok(setsid().and_then(|_| chdir("/"))?));
    let engine = ready.and_then(|()| Engine::new());
    LazyLock::force(&syscalls::WORKER_FILTER);
    kernel::forget_children();
    while let (Ok(engine), Ok(((), lifelines))) = (&engine, channel::receive(io::stdin())) {
        for lifeline in lifelines {
            // If it fails, the node sees the lifeline close.
            let _ = kernel::fork(0, lifeline.as_fd(), |_stdin| supervise(engine));
        }
    }
    std::process::exit(i32::from(engine.is_err()))
}

fn supervise(engine: &Engine) -> ! {
    let result = Supervisor::new(engine).and_then(Supervisor::serve);
    // Orphans come to this process, so it is done when it has no child left.
    loop {
        tree::signal(&tree::freeze(|| tree::children(getpid())), Signal::KILL);
        if wait(WaitOptions::empty()).is_err() {
            std::process::exit(i32::from(result.is_err()));
        }
    }
}

/// The children that have exited, each with its code.
fn reap(exits: &OwnedFd) -> impl Iterator<Item = (Pid, i32)> + use<> {
    let _ = rustix::io::read(exits, &mut [0; size_of::<libc::signalfd_siginfo>()]);
    std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok()?)
        .map(|(pid, status)| (pid, status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0))))
}

/// A process that the node asked for.
struct Ward {
    status: OwnedFd,
    place: Place,
    /// The node has closed its side of the status socket.
    abandoned: bool,
    reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Launching,
    /// A command, by its id inside the sandbox.
    Inside(i32),
    Worker(Pid),
}

impl Ward {
    fn tell(&self, status: Status) {
        // The node may have lost interest.
        let _ = channel::send(&self.status, &status, &[]);
    }
}

#[derive(Clone, Copy)]
enum Source {
    Lifeline,
    Exits,
    Launcher,
    Broker,
    Ward(u64),
}

struct Supervisor<'a> {
    engine: &'a Engine,
    config: Config,
    lease: Option<Lease>,
    exits: OwnedFd,
    launcher: Option<Launcher>,
    wards: BTreeMap<u64, Ward>,
    next_id: u64,
    /// When to count processes and memory again. `None` while no command runs, so an idle capsule never wakes.
    census_at: Option<Instant>,
    pause: Duration,
    population: usize,
    /// The free space when the present commands began.
    free_mib: u64,
    frozen: bool,
    /// Processes that were sent SIGTERM, each with its deadline and a descriptor that tells whether its id is still its own.
    terminated: Vec<(Instant, Pid, OwnedFd)>,
}

impl<'a> Supervisor<'a> {
    fn new(engine: &'a Engine) -> io::Result<Self> {
        // It must outlive the node and the origin, to kill what is below it.
        set_parent_process_death_signal(None)?;
        set_child_subreaper(Some(getpid()))?;
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        let mut fds = channel::receive::<Request>(io::stdin())?.1.into_iter();
        Ok(Self {
            engine,
            config: channel::unpack(fds.next().ok_or(io::ErrorKind::InvalidInput)?)?,
            lease: fds.next().map(Lease::shared),
            exits: kernel::child_exits()?,
            launcher: None,
            wards: BTreeMap::new(),
            next_id: 0,
            census_at: None,
            pause: SHORTEST_PAUSE,
            population: 0,
            free_mib: 0,
            frozen: false,
            terminated: Vec::new(),
        })
    }

    fn serve(mut self) -> io::Result<()> {
        loop {
            let Some(timeout) = self.keep_watch() else { return Ok(()) };
            for source in self.wait(timeout)? {
                match source {
                    Source::Lifeline => match channel::receive(io::stdin()) {
                        Ok((request, fds)) => self.accept(request, fds),
                        Err(_) => return Ok(()),
                    },
                    Source::Exits => self.bury_children(),
                    Source::Launcher => self.hear_launcher(),
                    Source::Broker => self.launcher.iter_mut().flat_map(|l| &mut l.broker).for_each(|b| b.serve_one()),
                    Source::Ward(id) => self.hear_node(id),
                }
            }
        }
    }

    fn wait(&self, timeout: Duration) -> io::Result<Vec<Source>> {
        let lifeline = io::stdin();
        let mut sources = vec![(Source::Lifeline, lifeline.as_fd())];
        if let Some(launcher) = &self.launcher {
            // A listener whose processes have all gone is ready for ever, and receiving from it would block.
            sources.extend(launcher.broker.as_ref().map(|broker| (Source::Broker, broker.listener.as_fd())));
            sources.push((Source::Launcher, launcher.socket.as_fd()));
        }
        sources.push((Source::Exits, self.exits.as_fd()));
        let heard = self.wards.iter().filter(|(_, ward)| !ward.abandoned && ward.place != Place::Launching);
        sources.extend(heard.map(|(id, ward)| (Source::Ward(*id), ward.status.as_fd())));
        let mut fds: Vec<_> = sources.iter().map(|(_, fd)| PollFd::new(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut fds, Timespec::try_from(timeout).ok().as_ref()))?;
        let ready = sources.iter().zip(&fds).filter(|((source, _), fd)| match source {
            Source::Broker => fd.revents().contains(PollFlags::IN),
            _ => !fd.revents().is_empty(),
        });
        Ok(ready.map(|((source, _), _)| *source).collect())
    }

    fn accept(&mut self, request: Request, fds: Vec<OwnedFd>) {
        let mut fds = fds.into_iter();
        let Some(status) = fds.next() else { return };
        let mut ward = Ward { status, place: Place::Launching, abandoned: false, reason: None };
        self.next_id += 1;
        let has_lease = self.lease.as_ref().is_none_or(|lease| matches!(lease.standing(), Standing::Valid(_)));
        let started = match (request, fds.as_slice()) {
            (Request::Spawn, _) if !has_lease => return ward.tell(Status::Lapsed),
            (Request::Spawn, fds) => self.launch(self.next_id, fds),
            (Request::Worker(role), [socket]) => self.fork_worker(role, socket, &mut ward),
            _ => Err("too many open files".to_owned()),
        };
        match started {
            Ok(()) => drop(self.wards.insert(self.next_id, ward)),
            Err(reason) => ward.tell(Status::Failed(reason)),
        }
    }

    fn launch(&mut self, id: u64, fds: &[OwnedFd]) -> Result<(), String> {
        let launcher = match &mut self.launcher {
            Some(launcher) => launcher,
            none => none.insert(Launcher::start(&self.config)?),
        };
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        channel::send(&launcher.socket, &id, &fds).map_err(|error| format!("the sandbox takes no command: {error}"))?;
        self.pause = SHORTEST_PAUSE;
        let soon = Instant::now() + self.pause;
        if self.census_at.is_none() {
            self.free_mib = free_mib(&self.config);
        }
        self.census_at = Some(self.census_at.map_or(soon, |planned| planned.min(soon)));
        Ok(())
    }

    fn fork_worker(&self, role: Role, socket: &OwnedFd, ward: &mut Ward) -> Result<(), String> {
        let confined = self.config.sandbox != Sandbox::Off;
        let work = |socket: OwnedFd| {
            if confined {
                confine::worker(&self.config, role)?;
            }
            self.engine.work(&self.config, role, socket.into())
        };
        let pid =
            kernel::fork(0, socket.as_fd(), work).map_err(|error| format!("the worker could not start: {error}"))?;
        ward.place = Place::Worker(pid);
        ward.tell(Status::Started { pid: pid.as_raw_pid(), tier: if confined { Tier::Landlock } else { Tier::Off } });
        Ok(())
    }

    fn hear_launcher(&mut self) {
        let Some(launcher) = &self.launcher else { return };
        match channel::receive(&launcher.socket).map(|(report, _)| report) {
            Ok(Report::Started { id, pid }) => {
                if let Some(ward) = self.wards.get_mut(&id) {
                    ward.place = Place::Inside(pid);
                    ward.tell(Status::Started { pid, tier: launcher.tier });
                }
            }
            Ok(Report::Failed { id, reason }) => {
                if let Some(ward) = self.wards.remove(&id) {
                    ward.tell(Status::Failed(reason));
                }
            }
            Ok(Report::Exited { pid, code }) => self.bury(Place::Inside(pid), code),
            Err(_) => self.abandon_sandbox(),
        }
    }

    /// The launcher has died. Its commands go with it, and the next command gets a new sandbox.
    fn abandon_sandbox(&mut self) {
        self.launcher = None;
        let is_worker = |pid: &Pid| self.wards.values().any(|ward| ward.place == Place::Worker(*pid));
        let strays = || tree::children(getpid()).into_iter().filter(|pid| !is_worker(pid)).collect();
        tree::signal(&tree::freeze(strays), Signal::KILL);
        for (_, ward) in self.wards.extract_if(.., |_, ward| !matches!(ward.place, Place::Worker(_))) {
            ward.tell(Status::Exited(Exit::killed("the sandbox stopped")));
        }
    }

    fn bury_children(&mut self) {
        for (pid, code) in reap(&self.exits) {
            self.bury(Place::Worker(pid), code);
            if self.launcher.as_ref().is_some_and(|launcher| launcher.pid == pid) {
                self.abandon_sandbox();
            }
        }
    }

    fn bury(&mut self, place: Place, code: i32) {
        for (_, mut ward) in self.wards.extract_if(.., |_, ward| ward.place == place) {
            let reason = ward.reason.take();
            ward.tell(Status::Exited(Exit { code, reason }));
        }
    }

    fn hear_node(&mut self, id: u64) {
        let Some(ward) = self.wards.get_mut(&id) else { return };
        ward.abandoned = channel::receive::<Terminate>(&ward.status).is_err();
        let (place, abandoned) = (ward.place, ward.abandoned);
        let root = match place {
            Place::Worker(pid) => Some(pid),
            _ => self.commands().into_iter().find(|pid| place_of(*pid) == Some(place)),
        };
        match root {
            Some(root) if abandoned => tree::kill(root),
            Some(root) => self.terminate(root),
            None => {}
        }
    }

    fn terminate(&mut self, root: Pid) {
        let (pids, deadline) = (tree::freeze(|| vec![root]), Instant::now() + TERMINATION_GRACE);
        let pinned = pids.iter().filter_map(|pid| Some((deadline, *pid, pidfd_open(*pid, PidfdFlags::empty()).ok()?)));
        self.terminated.extend(pinned);
        tree::signal(&pids, Signal::TERM);
        if !self.frozen {
            tree::signal(&pids, Signal::CONT);
        }
    }

    /// The launcher's children: running commands, and what finished ones left behind.
    fn commands(&self) -> Vec<Pid> {
        self.launcher.as_ref().map(|launcher| tree::children(launcher.pid)).unwrap_or_default()
    }

    /// Enforces the lease and the limits. Returns how long that can wait next, or `None` when the lease is lost.
    fn keep_watch(&mut self) -> Option<Duration> {
        let now = Instant::now();
        if self.census_at.is_some_and(|at| at <= now) {
            self.take_census(now);
        }
        let Some(census_at) = self.census_at else { return Some(Duration::MAX) };
        let until_census = census_at.saturating_duration_since(now);
        match self.lease.as_ref().map_or(Standing::Valid(Duration::MAX), Lease::standing) {
            Standing::Valid(left) => {
                if std::mem::take(&mut self.frozen) {
                    tree::signal(&tree::walk(self.commands(), drop), Signal::CONT);
                }
                Some(left.min(until_census))
            }
            Standing::Lapsed => {
                tree::freeze(|| self.commands());
                self.frozen = true;
                Some(SHORTEST_PAUSE)
            }
            Standing::Lost => None,
        }
    }

    fn take_census(&mut self, now: Instant) {
        for (_, pid, pinned) in self.terminated.extract_if(.., |(deadline, ..)| *deadline <= now) {
            if pidfd_send_signal(pinned, Signal::STOP).is_ok() {
                tree::kill(pid);
            }
        }
        let families: Vec<_> = self.commands().into_iter().map(|root| tree::walk(vec![root], drop)).collect();
        let population = families.iter().map(Vec::len).sum();
        let limits = self.config.limits;
        let (free_mib, reserve_mib) = (free_mib(&self.config), limits.disk_reserve_mib);
        let excess = if population > limits.processes {
            Some(format!("the capsule passed its limit of {} processes", limits.processes))
        } else if free_mib < reserve_mib.min(self.free_mib.saturating_sub(DISK_GRACE_MIB)) {
            self.free_mib = free_mib;
            Some(format!("the disk is filling up, and commands must leave {reserve_mib} MiB free; delete some files"))
        } else {
            None
        };
        if let Some(reason) = excess {
            // Killing only the largest family would leave a fork bomb's orphans to carry on.
            families.iter().for_each(|family| self.blame(family[0], &reason));
            tree::signal(&tree::freeze(|| self.commands()), Signal::KILL);
        } else {
            let weigh = |family: &Vec<Pid>| (family.iter().map(|pid| tree::memory_kib(*pid)).sum::<u64>(), family[0]);
            let weights: Vec<_> = families.iter().map(weigh).collect();
            if weights.iter().map(|(kib, _)| kib).sum::<u64>() / 1024 > limits.memory_mib
                && let Some(&(_, heaviest)) = weights.iter().max_by_key(|(kib, _)| kib)
            {
                self.blame(heaviest, &format!("the capsule passed its memory limit of {} MiB", limits.memory_mib));
                tree::kill(heaviest);
            }
        }
        self.pause = if population == self.population { LONGEST_PAUSE.min(self.pause * 2) } else { SHORTEST_PAUSE };
        // A process that moves to a new parent during a census is missed, so it takes two empty ones to stand down.
        let busy =
            population + self.population > 0 || self.wards.values().any(|w| !matches!(w.place, Place::Worker(_)));
        self.population = population;
        self.census_at = (busy || !self.terminated.is_empty()).then_some(now + self.pause);
    }

    fn blame(&mut self, root: Pid, reason: &str) {
        let place = place_of(root);
        for ward in self.wards.values_mut().filter(|ward| Some(ward.place) == place) {
            ward.reason = Some(reason.to_owned());
        }
    }
}

/// On the fuller of the disks that commands write to.
fn free_mib(config: &Config) -> u64 {
    let disks = [&config.workspace, &config.scratch].into_iter().filter_map(|dir| rustix::fs::statvfs(dir).ok());
    disks.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) >> 20).min().unwrap_or(u64::MAX)
}

fn place_of(command: Pid) -> Option<Place> {
    tree::status_field(command, "NSpid").map(Place::Inside)
}
