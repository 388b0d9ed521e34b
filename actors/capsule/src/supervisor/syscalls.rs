//! seccomp filters, for what neither namespaces nor Landlock govern.

use std::{collections::BTreeMap, io, os::fd::OwnedFd, sync::LazyLock};

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::kernel;
use crate::Tier;

/// Ways into the kernel that no build or test needs.
const FORBIDDEN: &[c_long] = &[
    SYS_add_key,
    SYS_bpf,
    SYS_keyctl,
    SYS_open_by_handle_at,
    SYS_perf_event_open,
    SYS_request_key,
    SYS_setns,
    SYS_syslog,
    SYS_unshare,
    SYS_userfaultfd,
];

/// Calls whose arguments a filter cannot read. Programs fall back on older ones when told that these do not exist.
/// 452 is `fchmodat2`; 463, 466 and 469 are `setxattrat`, `removexattrat` and `file_setattr`.
const ABSENT: &[c_long] = &[SYS_clone3, SYS_io_uring_setup, 452, 463, 466, 469];

/// Without namespaces these reach the host's own objects, and Landlock does not look at them.
const HOSTS: &[c_long] = &[
    SYS_fchown,
    SYS_fchownat,
    SYS_mq_open,
    SYS_mq_unlink,
    SYS_msgctl,
    SYS_msgget,
    SYS_msgrcv,
    SYS_msgsnd,
    SYS_semctl,
    SYS_semget,
    SYS_semop,
    SYS_semtimedop,
    SYS_shmat,
    SYS_shmctl,
    SYS_shmget,
];

const ATTRIBUTES: &[c_long] =
    &[SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr];

/// Each takes the target's id first.
pub const SIGNALS: &[c_long] = &[SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo];

/// All that a worker needs to compute, talk to the node and open the files that Landlock leaves it.
const WORKERS: &[c_long] = &[
    SYS_brk,
    SYS_clock_gettime,
    SYS_close,
    SYS_exit,
    SYS_exit_group,
    SYS_faccessat,
    SYS_faccessat2,
    SYS_fcntl,
    SYS_fstat,
    SYS_futex,
    SYS_getcwd,
    SYS_getdents64,
    SYS_getpid,
    SYS_getrandom,
    SYS_gettimeofday,
    SYS_lseek,
    SYS_madvise,
    SYS_mkdirat,
    SYS_mmap,
    SYS_mprotect,
    SYS_mremap,
    SYS_munmap,
    SYS_newfstatat,
    SYS_openat,
    SYS_ppoll,
    SYS_read,
    SYS_readlinkat,
    SYS_recvfrom,
    SYS_restart_syscall,
    SYS_rt_sigaction,
    SYS_rt_sigprocmask,
    SYS_rt_sigreturn,
    SYS_sched_yield,
    SYS_sendto,
    SYS_statx,
    SYS_write,
];

/// The calls from before the `at` family, which newer architectures never had.
#[cfg(target_arch = "x86_64")]
pub mod old {
    use libc::*;
    pub const CHMOD: &[c_long] = &[SYS_chmod];
    pub const CHOWN: &[c_long] = &[SYS_chown, SYS_lchown];
    pub const WORKERS: &[c_long] = &[SYS_lstat, SYS_mkdir, SYS_open, SYS_poll, SYS_readlink, SYS_stat];
}

#[cfg(not(target_arch = "x86_64"))]
pub mod old {
    pub const CHMOD: &[libc::c_long] = &[];
    pub const CHOWN: &[libc::c_long] = &[];
    pub const WORKERS: &[libc::c_long] = &[];
}

type Condition = (u8, SeccompCmpOp, c_int);

#[derive(Default)]
struct Calls(BTreeMap<c_long, Vec<Vec<Condition>>>);

impl Calls {
    fn of(lists: &[&[c_long]]) -> Self {
        Self(lists.concat().into_iter().map(|call| (call, Vec::new())).collect())
    }

    fn when(&mut self, call: c_long, conditions: impl IntoIterator<Item = Condition>) {
        self.0.entry(call).or_default().push(conditions.into_iter().collect());
    }

    fn compile(self, listed: SeccompAction, others: SeccompAction) -> Result<BpfProgram, seccompiler::BackendError> {
        let condition = |(index, op, value)| SeccompCondition::new(index, SeccompCmpArgLen::Dword, op, value as u64);
        let rule = |all: Vec<Condition>| SeccompRule::new(all.into_iter().map(condition).collect::<Result<_, _>>()?);
        let mut rules = BTreeMap::new();
        for (call, any) in self.0 {
            rules.insert(call, any.into_iter().map(rule).collect::<Result<_, _>>()?);
        }
        let program: BpfProgram =
            SeccompFilter::new(rules, others, listed, std::env::consts::ARCH.try_into()?)?.try_into()?;
        // The x32 calls pass the check of the architecture under other numbers.
        let step = |code: u32, jf, k| seccompiler::sock_filter { code: code as u16, jt: 0, jf, k };
        let refuse_x32 = [
            step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            step(BPF_JMP | BPF_JGE | BPF_K, 1, 0x4000_0000),
            step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | ENOSYS as u32),
        ];
        Ok(refuse_x32.into_iter().chain(program).collect())
    }

    fn fail_with(self, error: c_int) -> io::Result<()> {
        let filter = self.compile(SeccompAction::Errno(error as u32), SeccompAction::Allow);
        seccompiler::apply_filter(&filter.map_err(io::Error::other)?).map_err(io::Error::other)
    }

    /// seccompiler has no action that holds a call up for a listener, so a stand-in is compiled and then replaced.
    fn hold_up(self) -> io::Result<OwnedFd> {
        let mut program = self.compile(SeccompAction::Log, SeccompAction::Allow).map_err(io::Error::other)?;
        for step in program.iter_mut().filter(|step| u32::from(step.code) == BPF_RET && step.k == SECCOMP_RET_LOG) {
            step.k = SECCOMP_RET_USER_NOTIF;
        }
        kernel::install_with_listener(&program)
    }
}

fn has(index: u8, flag: c_int) -> Condition {
    (index, SeccompCmpOp::MaskedEq(flag as u64), flag)
}

fn socket_type(kind: c_int) -> Condition {
    (1, SeccompCmpOp::MaskedEq(0xf), kind)
}

fn none_of(index: u8, values: &[c_int]) -> impl Iterator<Item = Condition> {
    values.iter().map(move |value| (index, SeccompCmpOp::Ne, *value))
}

/// Made before any fork, so that workers share it.
pub static WORKER_FILTER: LazyLock<Result<BpfProgram, String>> = LazyLock::new(|| {
    let allowed = Calls::of(&[WORKERS, old::WORKERS]);
    allowed.compile(SeccompAction::Allow, SeccompAction::Errno(EPERM as u32)).map_err(|error| error.to_string())
});

pub fn for_worker() -> io::Result<()> {
    let filter = WORKER_FILTER.as_ref().map_err(|error| io::Error::other(error.clone()))?;
    seccompiler::apply_filter(filter).map_err(io::Error::other)
}

pub fn for_commands(tier: Tier, network: bool) -> io::Result<Option<OwnedFd>> {
    Calls::of(&[ABSENT]).fail_with(ENOSYS)?;
    let mut forbidden = Calls::of(&[FORBIDDEN]);
    forbidden.when(SYS_clone, [has(0, CLONE_NEWUSER)]);
    if tier == Tier::Namespaces {
        forbidden.when(SYS_socket, none_of(0, &[AF_UNIX, AF_INET, AF_INET6, AF_NETLINK]));
        return forbidden.fail_with(EPERM).map(|()| None);
    }
    let held = without_namespaces(&mut forbidden, network, kernel::landlock_version());
    forbidden.fail_with(EPERM)?;
    Calls::of(&[ATTRIBUTES]).fail_with(EOPNOTSUPP)?;
    held.hold_up().map(Some)
}

/// Forbids what this version of Landlock leaves open, and returns the calls that the broker decides.
fn without_namespaces(forbidden: &mut Calls, network: bool, landlock: i64) -> Calls {
    let mut held = Calls::of(&[&[SYS_fchmod, SYS_fchmodat], old::CHMOD]);
    forbidden.0.extend(Calls::of(&[HOSTS, old::CHOWN]).0);
    forbidden.when(SYS_prlimit64, none_of(0, &[0]));
    if landlock < 3 {
        forbidden.0.insert(SYS_truncate, Vec::new());
    }
    if landlock < 6 {
        held.0.extend(Calls::of(&[SIGNALS]).0);
        forbidden.0.insert(SYS_pidfd_send_signal, Vec::new());
    }
    let mut families = vec![];
    if landlock >= 9 {
        families.push(AF_UNIX);
    } else {
        // Unlike a pair of streams, a pair of datagram sockets can send to any path.
        forbidden.when(SYS_socketpair, [socket_type(SOCK_DGRAM)]);
        forbidden.when(SYS_socketpair, [socket_type(SOCK_RAW)]);
    }
    if network || landlock >= 4 {
        families.extend([AF_INET, AF_INET6]);
    }
    forbidden.when(SYS_socket, none_of(0, &families).chain(none_of(0, &[AF_UNSPEC])));
    if !network {
        // Landlock governs `connect` on plain TCP and nothing else: not UDP, not MPTCP, not a send that connects.
        for kind in [SOCK_DGRAM, SOCK_RAW, SOCK_RDM, SOCK_SEQPACKET, SOCK_DCCP] {
            forbidden.when(SYS_socket, none_of(0, &[AF_UNIX]).chain([socket_type(kind)]));
        }
        forbidden.when(SYS_socket, none_of(2, &[0, IPPROTO_TCP]));
        for (call, flags) in [(SYS_sendto, 3), (SYS_sendmsg, 2), (SYS_sendmmsg, 3)] {
            forbidden.when(call, [has(flags, MSG_FASTOPEN)]);
        }
        held.0.extend(Calls::of(&[&[SYS_listen, SYS_connect]]).0);
    }
    held
}
