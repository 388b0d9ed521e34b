//! Capsules on real processes, in each tier. Guards are tried only on files and servers that the test itself made.

mod rig;
mod sandbox;
mod typescript;

use std::{
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::Command,
};

/// Runs the other tests again without privileges, from a copy that an ordinary user can read.
#[test]
fn everything_also_holds_for_an_ordinary_user() {
    if !rustix::process::geteuid().is_root() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
    let (tests, program) = (folder.path().join("tests"), folder.path().join("program"));
    for (from, to) in [(std::env::current_exe().unwrap(), &tests), (rig::program(), &program)] {
        // By another process: a file that this one held open for writing could not be started by its other threads.
        assert!(Command::new("cp").arg(from).arg(to).status().unwrap().success());
    }
    let mut again = Command::new(tests);
    let output = again.env_clear().env(rig::PROGRAM, program).current_dir("/").uid(65534).gid(65534).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}
