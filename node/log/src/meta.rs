//! This node's copy of the metadata group: a small map that is read without waiting.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::RwLock;
use tokio::sync::watch;

/// One change to the metadata. The changes of a write commit together or not at all.
#[derive(Clone, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct MetaChange {
    pub key: String,
    /// `None` removes the key.
    pub value: Option<Bytes>,
    /// What the key must hold before the write. `Some(None)` asks that it be absent.
    pub expect: Option<Option<Bytes>>,
}

#[derive(Default)]
pub(crate) struct Meta {
    values: RwLock<BTreeMap<String, Bytes>>,
    /// The log index of the last change.
    version: watch::Sender<u64>,
    other_voters: AtomicBool,
}

impl Meta {
    pub fn get(&self, key: &str) -> Option<Bytes> {
        self.values.read().get(key).cloned()
    }

    pub fn scan(&self, prefix: &str) -> Vec<(String, Bytes)> {
        let values = self.values.read();
        let from = values.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.take_while(|(key, _)| key.starts_with(prefix)).map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    pub fn changes(&self) -> watch::Receiver<u64> {
        self.version.subscribe()
    }

    pub fn change(&self, index: u64, change: impl FnOnce(&mut BTreeMap<String, Bytes>)) {
        change(&mut self.values.write());
        self.version.send_replace(index);
    }

    /// Whether the cluster can go on without this node.
    pub fn has_other_voters(&self) -> bool {
        self.other_voters.load(Relaxed)
    }

    pub fn set_other_voters(&self, any: bool) {
        self.other_voters.store(any, Relaxed);
    }
}
