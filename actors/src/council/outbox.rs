//! Letters that commit with their cause, and are then delivered in order, however many tries and owners that takes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use fascicle_wire::journal::{Note, Table};
use fascicle_wire::{Code, Fault};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::courier::{self, Errand, Letter};
use super::group::Group;
use super::index::{Id, parse_id};
use crate::thread::Desk;
use crate::{Awake, Thread, notes};

const LANE_LETTERS: usize = 1024;
const MAX_LETTERS: usize = 1 << 16;
const BATCH_LETTERS: usize = 64;
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(500);

pub(super) struct Outbox {
    thread: Thread,
    /// Taken under the thread's lock, never the other way round.
    lanes: Mutex<Lanes>,
    waiting: watch::Sender<usize>,
}

#[derive(Default)]
struct Lanes {
    last: u64,
    /// One for each addressee, so that one who cannot be reached delays no other.
    by_addressee: HashMap<String, Lane>,
}

struct Lane {
    letters: VecDeque<(u64, Letter)>,
    _busy: Awake,
}

/// A letter for a thread that is being created.
pub(super) fn first_note(to: String, letter: Letter) -> Note {
    notes::put(Table::Outbox, Id(0).to_string(), &(to, letter))
}

impl Outbox {
    pub fn new(thread: &Thread) -> Arc<Self> {
        Arc::new(Self { thread: thread.clone(), lanes: Mutex::default(), waiting: watch::Sender::new(0) })
    }

    /// Takes up what an earlier actor left. Says whether that holds the thread's first letter.
    pub async fn resume(self: &Arc<Self>) -> Result<bool, Fault> {
        let mut is_new = false;
        for (key, (to, letter)) in self.thread.notes(Table::Outbox).all::<(String, Letter)>("").await? {
            let number = parse_id(&key)?;
            is_new |= number == 0;
            self.queue(number, &to, letter);
        }
        Ok(is_new)
    }

    /// Refuses more letters for an addressee that is far behind.
    pub fn check_room(&self, to: &str) -> Result<(), Fault> {
        let behind = self.lanes.lock().by_addressee.get(to).map_or(0, |lane| lane.letters.len());
        if behind >= LANE_LETTERS || *self.waiting.borrow() >= MAX_LETTERS {
            return Err(Fault::new(
                Code::Busy,
                format_args!("too many pings wait for {to}; it is held or out of reach"),
            ));
        }
        Ok(())
    }

    pub fn post(self: &Arc<Self>, desk: &mut Desk<'_>, to: &str, letter: Letter) {
        let number = self.lanes.lock().last + 1;
        desk.note(notes::put(Table::Outbox, Id(number).to_string(), &(to, &letter)));
        self.queue(number, to, letter);
    }

    fn queue(self: &Arc<Self>, number: u64, to: &str, letter: Letter) {
        let mut lanes = self.lanes.lock();
        lanes.last = number;
        let lane = lanes.by_addressee.entry(to.to_owned()).or_insert_with(|| {
            let (outbox, to) = (self.clone(), to.to_owned());
            self.thread.spawn_task(async move {
                if let Err(fault) = outbox.drain(&to).await {
                    tracing::debug!(to, %fault, "the thread stopped with letters to send");
                    // Its lane would keep a closed thread awake.
                    outbox.lanes.lock().by_addressee.remove(&to);
                }
            });
            Lane { letters: VecDeque::new(), _busy: self.thread.keep_busy() }
        });
        lane.letters.push_back((number, letter));
        self.waiting.send_modify(|waiting| *waiting += 1);
    }

    /// Resolves once every letter has been delivered.
    pub async fn emptied(&self) {
        let _ = self.waiting.subscribe().wait_for(|waiting| *waiting == 0).await;
    }

    async fn drain(&self, to: &str) -> Result<(), Fault> {
        loop {
            let first =
                |lane: &Lane| lane.letters.iter().take(BATCH_LETTERS).map(|(_, letter)| letter.clone()).collect();
            let letters: Vec<_> = self.lanes.lock().by_addressee.get(to).map(first).unwrap_or_default();
            let count = letters.len();
            self.thread.committed().await?;
            self.deliver(to, letters).await?;
            let is_empty = self.thread.atomically(|desk| {
                let mut lanes = self.lanes.lock();
                let lane = lanes.by_addressee.get_mut(to).expect("only this task removes it");
                for (number, _) in lane.letters.drain(..count) {
                    desk.note(notes::remove(Table::Outbox, Id(number).to_string()));
                }
                Ok(lane.letters.is_empty() && lanes.by_addressee.remove(to).is_some())
            })?;
            self.waiting.send_modify(|waiting| *waiting -= count);
            if is_empty {
                return Ok(());
            }
        }
    }

    async fn deliver(&self, to: &str, letters: Vec<Letter>) -> Result<(), Fault> {
        let errand = Errand::Mail { from: self.thread.id().to_owned(), letters };
        loop {
            let sent = courier::send(&self.thread.actors()?, to, &errand, PATIENCE).await;
            match sent {
                Ok(_) => return Ok(()),
                // The addressee is closed or deleted.
                Err(Fault { code: Code::NotFound | Code::Gone | Code::Conflict, .. }) => {
                    return self.thread.extension::<Group>().map_or(Ok(()), |group| group.dismiss(to));
                }
                Err(fault) => tracing::debug!(to, %fault, "letters wait for their addressee"),
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}
