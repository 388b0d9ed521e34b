//! openraft's own tests of a store.

use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};

use super::Disk;
use crate::machine::Machine;
use crate::raft::{LogStore, StateMachine, TypeConfig};
use crate::storage::Storage;

struct Fresh;

impl StoreBuilder<TypeConfig, LogStore, StateMachine, Disk> for Fresh {
    async fn build(&self) -> Result<(Disk, LogStore, StateMachine), StorageError<TypeConfig>> {
        let disk = Disk::new();
        let storage = Storage::open(&disk.options).unwrap();
        Ok((disk, LogStore::new(0, storage.clone()), StateMachine(Machine::open(0, storage).unwrap())))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_suite() {
    Suite::test_all(Fresh).await.unwrap();
}
