//! This node's connections to one other, and whether that one is alive.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fascicle_wire::Fault;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use quinn::Connection;
use serde::{Deserialize, Serialize};

use crate::NodeId;

/// A node that has not been heard for this long counts as down. Several reports are due in that time.
pub(crate) const SILENCE: Duration = Duration::from_millis(1500);
/// A failed dial is the answer for this long.
const REDIAL_AFTER: Duration = Duration::from_millis(200);

/// Each lane is a connection, with its own congestion and flow control.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Lane {
    /// Heartbeats, votes and reports, which must never wait behind data.
    Control,
    /// Raft entries and snapshots.
    Replication,
    /// Forwarded requests and feeds.
    Requests,
}

impl Lane {
    /// How many exchanges the caller may have open. Each costs 40 bytes, used or not.
    pub(super) fn streams(self) -> u32 {
        match self {
            Self::Control | Self::Replication => 4096,
            Self::Requests => 65_536,
        }
    }
}

/// A connection, or when and why there is none.
pub(super) type Dial = Shared<BoxFuture<'static, Result<Connection, (Instant, Fault)>>>;

pub(super) struct Link {
    pub node: NodeId,
    state: Mutex<State>,
}

struct State {
    lanes: [Option<Dial>; 3],
    /// Starts at the link's creation, so that a node is not declared down before it has been tried.
    heard: Instant,
    ever_heard: bool,
    incarnation: Option<u64>,
    /// Where the node last said that it is.
    address: Option<String>,
}

impl Link {
    pub fn new(node: NodeId) -> Arc<Self> {
        let state = State {
            lanes: Default::default(),
            heard: Instant::now(),
            ever_heard: false,
            incarnation: None,
            address: None,
        };
        Arc::new(Self { node, state: Mutex::new(state) })
    }

    pub fn hear(&self) {
        let mut state = self.state.lock();
        (state.heard, state.ever_heard) = (Instant::now(), true);
    }

    pub fn silent_for(&self) -> Duration {
        self.state.lock().heard.elapsed()
    }

    pub fn is_live(&self) -> bool {
        let state = self.state.lock();
        state.ever_heard && state.heard.elapsed() < SILENCE
    }

    /// The node has called. If it has started anew, what was dialled before leads nowhere.
    pub fn greeted(&self, incarnation: u64, address: String) {
        let mut state = self.state.lock();
        let restarted = state.incarnation.replace(incarnation).is_some_and(|known| known != incarnation);
        let moved = state.address.replace(address.clone()) != Some(address);
        if restarted {
            state.close();
        }
        if restarted || moved {
            // A dial that is under way has backed off, or goes to the old address.
            state.lanes.iter_mut().filter(|lane| connection(lane).is_none()).for_each(|lane| *lane = None);
        }
    }

    /// The node has answered a dial.
    pub fn welcomed(&self, incarnation: u64) {
        let mut state = self.state.lock();
        if state.incarnation.replace(incarnation).is_some_and(|known| known != incarnation) {
            state.close();
        }
    }

    /// Forgets the address that the node gave, once the roster has a newer one.
    pub fn forget_address(&self) {
        self.state.lock().address = None;
    }

    /// The lane's connection. `dial` makes a new one, and is given the address that the node last named, if any.
    pub fn connect(&self, lane: Lane, dial: impl FnOnce(Option<String>) -> Dial) -> Dial {
        let mut state = self.state.lock();
        let usable = |dial: &&Dial| match (*dial).clone().now_or_never() {
            None => true,
            Some(Ok(connection)) => connection.close_reason().is_none(),
            Some(Err((at, _))) => at.elapsed() < REDIAL_AFTER,
        };
        if let Some(known) = state.lanes[lane as usize].as_ref().filter(usable) {
            return known.clone();
        }
        let fresh = dial(state.address.clone());
        state.lanes[lane as usize].insert(fresh).clone()
    }

    /// Fails every exchange that this node has open with the other.
    pub fn close(&self) {
        self.state.lock().close();
    }
}

impl State {
    fn close(&mut self) {
        self.lanes.iter().filter_map(connection).for_each(|connection| connection.close(0u32.into(), b"silent"));
    }
}

fn connection(lane: &Option<Dial>) -> Option<&Connection> {
    lane.as_ref()?.peek()?.as_ref().ok()
}
