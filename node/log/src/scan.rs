//! Looks for damage in stored history before a reader needs it, while the other replicas are still whole.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::health::is_damage;
use crate::local::Local;
use crate::machine::Machine;
use crate::throttle::Throttle;

/// The rest of the node's start comes first.
const FIRST_AFTER: Duration = Duration::from_secs(1);

pub(crate) async fn run(local: Arc<Local>, every: Duration) {
    sleep(FIRST_AFTER).await;
    loop {
        let mut machines: Vec<_> = local.groups().iter().map(|group| group.machine.clone()).collect();
        // A node that restarts more often than a scan takes must not always leave out the same files.
        fastrand::shuffle(&mut machines);
        for machine in machines {
            spawn_blocking(move || scan(&machine)).await.ok();
        }
        sleep(every).await;
    }
}

/// Gives how many files were found whole.
pub(crate) fn scan(machine: &Machine) -> usize {
    // Nothing is held meanwhile, which would keep files on the disk that a merge or an erasure has replaced.
    let listed = || machine.space().map(|space| space.files()).unwrap_or_default();
    let (mut files, mut throttle, mut whole) = (listed(), Throttle::new(&machine.storage.health), 0);
    fastrand::shuffle(&mut files);
    for file in files {
        match file.verify(&mut throttle) {
            Ok(()) => whole += 1,
            Err(_) if machine.storage.health.is_stopping() => break,
            Err(_) if !listed().contains(&file) => {}
            Err(error) if is_damage(&error) => machine.storage.report(&error),
            Err(error) => tracing::warn!("cannot scan for damage: {error}"),
        }
    }
    whole
}
