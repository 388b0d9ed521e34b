//! Keeps a watched thread's tail fed on a node that has no current replica of it.
//!
//! There is one feed for each such thread, from its owner, however many subscribers it has here. A feed may overlap with
//! a replica that is arriving or leaving, since a tail ignores what it has already seen.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fascicle_wire::journal::Read;
use fascicle_wire::{Batch, Code, Fault, Filter, Run};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::Cluster;
use super::request::Request;
use super::route::OWNER_WITHIN;
use crate::group::Group;
use crate::ids;
use crate::peer::{Exchange, Lane};
use crate::query::{Answer, Query};
use crate::raft::ShardId;
use crate::tail::{Position, Tail};

const MESSAGE_BYTES: usize = 256 << 10;
const RETRY_AFTER: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
enum News {
    /// The body is the entries.
    Entries {
        first: u64,
        count: u32,
    },
    Ended {
        head: u64,
    },
}

#[derive(Default)]
pub(super) struct Feeds {
    running: Mutex<HashMap<Arc<str>, Feed>>,
    /// The shards whose watched threads all have feeds.
    fed: Mutex<Vec<ShardId>>,
}

struct Feed {
    shard: ShardId,
    tail: Weak<Tail>,
    _task: tokio_util::task::AbortOnDropHandle<Option<()>>,
}

impl Feeds {
    pub fn count(&self) -> usize {
        self.running.lock().len()
    }

    pub fn clear(&self) {
        self.running.lock().clear();
    }
}

impl Cluster {
    /// Feeds a tail that has just been watched, unless this node's replica does.
    pub fn keep_fed(self: &Arc<Self>, tail: &Arc<Tail>) {
        let shard = ids::shard_of(tail.thread(), self.shards);
        // Held until the feed runs, so that `review_feeds` sees either the feed or the tail.
        let fed = self.feeds.fed.lock();
        if fed.contains(&shard) || self.lacks_replica(shard) == Some(true) {
            self.start_feed(shard, tail);
        }
    }

    /// Starts feeds where a replica has left or fallen behind, and ends those that nobody needs.
    pub(super) fn review_feeds(self: &Arc<Self>) {
        let mut fed = self.feeds.fed.lock();
        let lacking = |shard: &ShardId| self.lacks_replica(*shard).unwrap_or_else(|| fed.contains(shard));
        let now: Vec<_> = (0..self.shards).filter(lacking).collect();
        self.feeds.running.lock().retain(|_, feed| feed.tail.strong_count() > 0 && now.contains(&feed.shard));
        if now.iter().any(|shard| !fed.contains(shard)) {
            for tail in self.local.storage.tails.all() {
                let shard = ids::shard_of(tail.thread(), self.shards);
                if now.contains(&shard) {
                    self.start_feed(shard, &tail);
                }
            }
        }
        *fed = now;
    }

    /// Tells a shard's subscribers of what came in a snapshot, which publishes nothing.
    pub(super) async fn advance_tails(&self, replica: &Group) {
        let tails = self.local.tails().all().into_iter();
        for tail in tails.filter(|tail| ids::shard_of(tail.thread(), self.shards) == replica.id) {
            match replica.query(Query::Thread(tail.thread().to_string())).await {
                Ok(Answer::Thread(info)) => tail.advance(info.seq, info.closed),
                Err(fault) if fault.code == Code::Gone => tail.fail(fault),
                _ => {}
            }
        }
    }

    /// Unknown while the shard has no owner.
    fn lacks_replica(&self, shard: ShardId) -> Option<bool> {
        if self.local.queue(shard).is_open() {
            return Some(false);
        }
        let placement = self.led(shard)?.placement;
        Some(!placement.holds(self.me) || placement.behind.contains(&self.me))
    }

    fn start_feed(self: &Arc<Self>, shard: ShardId, tail: &Arc<Tail>) {
        let (mut running, weak) = (self.feeds.running.lock(), Arc::downgrade(tail));
        if running.get(tail.thread()).is_none_or(|feed| !feed.tail.ptr_eq(&weak)) {
            let task = self.spawn(|cluster| cluster.follow(shard, weak.clone()));
            let _task = tokio_util::task::AbortOnDropHandle::new(task);
            running.insert(tail.thread().clone(), Feed { shard, tail: weak, _task });
        }
    }

    async fn follow(self: Arc<Self>, shard: ShardId, tail: Weak<Tail>) {
        loop {
            let following = async {
                let owner = self.await_owner(shard, Instant::now() + OWNER_WITHIN).await?;
                self.unless_replaced(shard, owner, self.follow_from(owner, &tail)).await
            };
            match following.await {
                Ok(()) => return,
                Err(fault) if fault.code == Code::Gone => {
                    return tail.upgrade().into_iter().for_each(|it| it.fail(fault.clone()));
                }
                Err(_) => sleep(RETRY_AFTER).await,
            }
        }
    }

    async fn follow_from(&self, owner: u64, tail: &Weak<Tail>) -> Result<(), Fault> {
        if owner == self.me {
            return Err(Fault::unavailable("the replica here feeds it"));
        }
        let Some((thread, after)) = tail.upgrade().map(|tail| (tail.thread().to_string(), tail.head())) else {
            return Ok(());
        };
        if after == 0 {
            return Err(Fault::unavailable("the tail does not know its head yet, and would be sent all of history"));
        }
        let mut exchange = self.peers.open(owner, Lane::Requests).await?;
        exchange.send_last(&Request::Feed { thread, after }, &[]).await?;
        loop {
            let (news, body) = exchange.reply().await?;
            let Some(tail) = tail.upgrade() else { return Ok(()) };
            match news {
                News::Entries { first, count } => tail.publish(first, &Batch::from_parts(body, count)),
                News::Ended { head } => tail.advance(head, true),
            }
        }
    }

    /// The owner's side. It ends with a fault, or when the other node lets go.
    pub(super) async fn supply(&self, thread: &str, mut cursor: u64, exchange: &mut Exchange) -> Result<(), Fault> {
        let watch = self.local.storage.tails.watch(thread);
        let shard = ids::shard_of(thread, self.shards);
        let Answer::Thread(info) = self.ask(shard, Query::Thread(thread.into())).await? else { return Ok(()) };
        watch.tail().advance(info.seq, info.closed);
        loop {
            let (segments, position) = watch.next(cursor, MESSAGE_BYTES).await;
            let mut runs: Vec<Run> = segments.iter().map(|segment| segment.run.clone()).collect();
            if position == Position::Behind {
                let (max_entries, max_bytes) = (u32::MAX, MESSAGE_BYTES as u32);
                let read =
                    Read { thread: thread.into(), after: cursor, filter: Filter::default(), max_entries, max_bytes };
                let Answer::Slice(slice) = self.ask(shard, Query::Read(read)).await? else { return Ok(()) };
                runs = slice.runs;
            }
            for run in runs {
                cursor = run.last();
                let news = News::Entries { first: run.first, count: run.batch.count() };
                exchange.send(&Ok::<_, Fault>(news), std::slice::from_ref(run.batch.bytes())).await?;
            }
            match position {
                Position::Failed(fault) => return Err(fault),
                Position::Ended => {
                    exchange.send(&Ok::<_, Fault>(News::Ended { head: cursor }), &[]).await?;
                    // A closed thread can still be deleted, but its subscribers have ended by then.
                    return std::future::pending().await;
                }
                _ => {}
            }
        }
    }
}
