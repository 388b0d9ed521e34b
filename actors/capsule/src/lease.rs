//! The right to run commands, which lapses by itself when the node stops renewing it.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::FileExt,
    },
    time::Duration,
};

use crate::{channel, supervisor::since_boot as now};

/// Two deadlines in memory that the node shares with any number of supervisors, so that a renewal is one write however
/// many capsules run under it. Past the first their commands are frozen, and past the second they are killed.
#[derive(Debug)]
pub struct Lease(File);

#[derive(Debug, PartialEq)]
pub(crate) enum Standing {
    Valid(Duration),
    Lapsed,
    Lost,
}

impl Lease {
    /// A lease that holds until it is first renewed.
    pub fn new() -> io::Result<Self> {
        let lease = Self(channel::memory_file()?);
        lease.renew(Duration::MAX, Duration::MAX)?;
        Ok(lease)
    }

    pub fn renew(&self, freeze_after: Duration, kill_after: Duration) -> io::Result<()> {
        let deadline = |after| u64::try_from(now().saturating_add(after).as_micros()).unwrap_or(u64::MAX).to_le_bytes();
        let deadlines = [deadline(freeze_after), deadline(kill_after)];
        // Twice, because a read may overlap a write: a reader trusts only copies that agree.
        self.0.write_all_at([deadlines, deadlines].as_flattened().as_flattened(), 0)
    }

    pub(crate) fn standing(&self) -> Standing {
        let mut copies = [[[0; 8]; 2]; 2];
        if self.0.read_exact_at(copies.as_flattened_mut().as_flattened_mut(), 0).is_err() {
            return Standing::Lost;
        }
        let [freeze_at, kill_at] = copies[0].map(|bytes| Duration::from_micros(u64::from_le_bytes(bytes)));
        match now() {
            _ if copies[0] != copies[1] => Standing::Lapsed,
            now if now < freeze_at => Standing::Valid(freeze_at - now),
            now if now < kill_at => Standing::Lapsed,
            _ => Standing::Lost,
        }
    }

    pub(crate) fn share(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub(crate) fn shared(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}
