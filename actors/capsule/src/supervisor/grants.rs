//! The one list of what commands may reach. Both the mount namespace and the Landlock rules are built from it.

use std::{fs, path::PathBuf};

use crate::Config;

const SYSTEM: &[&str] = &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/sys/devices/system/cpu"];

/// Not the whole of `/etc`: to a node that runs as root, its password hashes and private keys are readable.
const SETTINGS: &[&str] = &[
    "alternatives",
    "ca-certificates",
    "crypto-policies",
    "fonts",
    "gai.conf",
    "gitconfig",
    "group",
    "hosts",
    "ld.so.cache",
    "localtime",
    "mime.types",
    "nsswitch.conf",
    "os-release",
    "passwd",
    "perl",
    "pki/ca-trust",
    "pki/tls/certs",
    "pki/tls/openssl.cnf",
    "protocols",
    "resolv.conf",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
];

/// Folders in `/etc` that carry a version in their name.
const VERSIONED_SETTINGS: &[&str] = &["java", "python"];

const DEVICES: &[&str] = &["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Device,
    Write,
}

/// Paths that exist, each before those inside it.
pub fn for_commands(config: &Config) -> Vec<(PathBuf, Access)> {
    let versioned = fs::read_dir("/etc").into_iter().flatten().flatten().filter(|entry| {
        VERSIONED_SETTINGS.iter().any(|prefix| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()))
    });
    let readable = (SYSTEM.iter().map(PathBuf::from))
        .chain(SETTINGS.iter().map(|name| PathBuf::from("/etc").join(name)))
        .chain(versioned.map(|entry| entry.path()))
        .chain(config.readable.iter().cloned());
    let mut grants = Vec::new();
    readable.for_each(|path| grant_around(path, &config.hidden, &mut grants));
    grants.extend(config.code.clone().filter(|_| config.commands_read_code).map(|code| (code, Access::Read)));
    grants.extend(DEVICES.iter().map(|path| (path.into(), Access::Device)));
    grants.extend(config.writable().map(|path| (path, Access::Write)));
    grants.sort_by(|a, b| a.0.cmp(&b.0));
    grants
}

/// A folder that holds something hidden is granted piece by piece, since a grant cannot have exceptions.
fn grant_around(path: PathBuf, hidden: &[PathBuf], grants: &mut Vec<(PathBuf, Access)>) {
    let Ok(real) = path.canonicalize() else { return };
    if hidden.iter().any(|hidden| real.starts_with(hidden)) {
        return;
    }
    if !hidden.iter().any(|hidden| hidden.starts_with(&real)) {
        return grants.push((path, Access::Read));
    }
    for entry in fs::read_dir(&path).into_iter().flatten().flatten() {
        // A link could lead out of the folder that was granted.
        if entry.path().canonicalize().is_ok_and(|target| target.starts_with(&real) && target != real) {
            grant_around(entry.path(), hidden, grants);
        }
    }
}
