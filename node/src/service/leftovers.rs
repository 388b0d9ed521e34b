//! Removes the workspaces of deleted threads that their deletion did not reach, and the code of removed agents.
//!
//! An owner removes its own copy at once. Other nodes can hold copies that were set aside after a failover, and a crash
//! can come between a deletion and the removal.

use std::time::Duration;

use fascicle_actors::capsule::Workspaces;
use fascicle_wire::Code;
use tokio::time::sleep;

use super::Service;

const FIRST_AFTER: Duration = Duration::from_secs(30);
const AT_LEAST_EVERY: Duration = Duration::from_secs(3600);

impl Service {
    pub(super) async fn remove_leftover_workspaces(self) {
        let every = self.settings().erase_every.min(AT_LEAST_EVERY);
        sleep(every.min(FIRST_AFTER)).await;
        loop {
            self.capsules().forget_unused_code();
            let workspaces = self.capsules().workspaces().clone();
            for (thread, folder) in tokio::task::spawn_blocking(move || workspaces.folders()).await.unwrap_or_default()
            {
                if self.log().thread(&thread).await.is_err_and(|fault| fault.code == Code::Gone) {
                    Workspaces::remove_folder(folder).await;
                }
            }
            sleep(every).await;
        }
    }
}
