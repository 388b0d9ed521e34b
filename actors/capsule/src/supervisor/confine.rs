//! Takes rights away from the calling process and all that it starts, for good.

use std::{
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use landlock::{
    ABI, Access as _, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
    path_beneath_rules,
};
use rustix::{
    process::{DumpableBehavior, set_dumpable_behavior},
    thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs},
};

use super::{grants::Access, kernel, namespaces::MEMORY_FOLDERS, syscalls};
use crate::{Config, Role, Tier};

/// The newest version whose rights are granted below. An older kernel enforces those that it knows.
const LANDLOCK: ABI = ABI::V9;

/// The rest of the host's `/proc` shows the command lines of the node and of other capsules.
const HOST_PROC: [&str; 5] = ["/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/filesystems", "/proc/sys/vm"];

/// Returns the descriptor for the [broker](super::broker), in the tier that needs one.
pub fn commands(config: &Config, tier: Tier, mut grants: Vec<(PathBuf, Access)>) -> io::Result<Option<OwnedFd>> {
    if tier == Tier::Namespaces {
        grants.push(("/".into(), Access::Read));
        grants.extend(MEMORY_FOLDERS.map(|path| (path.into(), Access::Write)));
    } else if kernel::landlock_version() == 0 {
        return Err(io::Error::other("the kernel has no Landlock"));
    } else {
        grants.extend(HOST_PROC.map(|path| (path.into(), Access::Read)));
    }
    let forbid_tcp = tier == Tier::Landlock && !config.network;
    drop_privileges()?;
    restrict_files(&grants, forbid_tcp).map_err(io::Error::other)?;
    syscalls::for_commands(tier, config.network)
}

pub fn worker(config: &Config, role: Role) -> io::Result<()> {
    let mut grants = vec![(Path::new("/etc/localtime").to_owned(), Access::Read)];
    grants.extend(config.code.clone().map(|code| (code, Access::Read)));
    if role == Role::Author {
        grants.push((config.workspace.clone(), Access::Write));
    }
    drop_privileges()?;
    restrict_files(&grants, true).map_err(io::Error::other)?;
    syscalls::for_worker()
}

fn drop_privileges() -> io::Result<()> {
    // With this, not even root regains a capability by starting a program.
    set_no_new_privs(true)?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

fn restrict_files(grants: &[(PathBuf, Access)], forbid_tcp: bool) -> Result<(), RulesetError> {
    let mut ruleset =
        Ruleset::default().handle_access(AccessFs::from_all(LANDLOCK))?.scope(Scope::from_all(LANDLOCK))?;
    if forbid_tcp {
        ruleset = ruleset.handle_access(AccessNet::ConnectTcp)?;
    }
    let mut ruleset = ruleset.create()?;
    for (path, access) in grants {
        let rights = match access {
            Access::Read => AccessFs::from_read(LANDLOCK),
            Access::Device => AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev,
            Access::Write => AccessFs::from_all(LANDLOCK),
        };
        ruleset = ruleset.add_rules(path_beneath_rules([path], rights))?;
    }
    ruleset.restrict_self().map(drop)
}
