//! Unanswered appends: sent in order, repeated in order, and each stored once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use fascicle_wire::frame::{Append, Head};
use fascicle_wire::{Batch, Code, Fault};
use foldhash::HashMap;
use tokio::sync::oneshot;

/// More, counted from the oldest unanswered one, are refused as busy.
const MAX_PENDING: usize = 1 << 16;
const MAX_PENDING_BYTES: usize = 256 << 20;
/// How many may be sent from the oldest unanswered one on. The node remembers that many answers.
const WINDOW: u64 = 4096;

pub(crate) type Reply = oneshot::Sender<Result<u64, Fault>>;

/// An append's number among this client's appends. Ids have gaps, since calls share them.
type Place = u64;

struct Slot {
    id: u64,
    /// An earlier append to the same thread. All between the two are answered.
    earlier: Option<Place>,
    /// `None` once it is answered.
    pending: Option<Pending>,
}

struct Pending {
    thread: Arc<str>,
    batch: Batch,
    reply: Reply,
    /// It waits for the next retry.
    held: bool,
    failing_since: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Appends {
    /// From the oldest unanswered append on, whose place is `first`.
    slots: VecDeque<Slot>,
    first: Place,
    pending_bytes: usize,
    /// The latest append to each thread that was used lately.
    latest: HashMap<Arc<str>, (Arc<str>, Place)>,
    unsent: VecDeque<Place>,
    held: Vec<Place>,
}

impl Appends {
    pub fn push(&mut self, id: u64, thread: &str, batch: Batch, reply: Reply) {
        if self.slots.len() >= MAX_PENDING || self.pending_bytes >= MAX_PENDING_BYTES {
            let _ = reply.send(Err(Fault::new(Code::Busy, "too many appends are unanswered; await some, then retry")));
            return;
        }
        let place = self.first + self.slots.len() as u64;
        let (thread, earlier) = match self.latest.get_mut(thread) {
            Some((thread, latest)) => (thread.clone(), Some(std::mem::replace(latest, place))),
            None => {
                if self.latest.len() > 2 * self.slots.len() + WINDOW as usize {
                    self.latest.retain(|_, (_, latest)| *latest >= self.first);
                }
                let thread = Arc::<str>::from(thread);
                self.latest.insert(thread.clone(), (thread.clone(), place));
                (thread, None)
            }
        };
        self.pending_bytes += batch.bytes().len();
        let pending = Some(Pending { thread, batch, reply, held: false, failing_since: None });
        self.slots.push_back(Slot { id, earlier, pending });
        self.unsent.push_back(place);
    }

    /// Writes frames until `out` is `room` long.
    pub fn write(&mut self, out: &mut Vec<u8>, room: usize) {
        let Some(floor) = self.slots.front().map(|slot| slot.id) else { return self.unsent.clear() };
        let mut head = Append { id: 0, follows: 0, floor, thread: String::new() };
        while out.len() < room
            && let Some(place) = self.unsent.pop_front_if(|place| *place < self.first + WINDOW)
        {
            let follows = self.unanswered_before(place);
            if follows.and_then(|follows| self.pending(follows)).is_some_and(|earlier| earlier.held) {
                self.hold_at(place);
            } else if let Some(Slot { id, pending: Some(pending), .. }) = self.slot(place) {
                (head.id, head.follows) = (*id, follows.and_then(|place| self.slot(place)).map_or(0, |slot| slot.id));
                head.thread.clear();
                head.thread.push_str(&pending.thread);
                head.write(out, pending.batch.bytes());
            }
        }
    }

    pub fn answer(&mut self, id: u64, result: Result<u64, Fault>) {
        if let Some(place) = self.place_of(id) {
            self.answer_at(place, result);
        }
    }

    /// Keeps an append that failed for a passing reason until [`Self::retry`]. False if `id` is no append's.
    pub fn hold(&mut self, id: u64) -> bool {
        self.place_of(id).map(|place| self.hold_at(place)).is_some()
    }

    pub fn hold_all(&mut self) {
        self.unsent.clear();
        (self.first..self.first + self.slots.len() as u64).for_each(|place| self.hold_at(place));
    }

    /// Queues the held appends again, but fails those for which `give_up`, given when they began to fail, has a fault.
    pub fn retry(&mut self, give_up: impl Fn(Instant) -> Option<Fault>) {
        for place in std::mem::take(&mut self.held) {
            let Some(pending) = self.pending(place) else { continue };
            pending.held = false;
            match pending.failing_since.and_then(&give_up) {
                Some(fault) => self.answer_at(place, Err(fault)),
                None => self.unsent.push_back(place),
            }
        }
        self.unsent.make_contiguous().sort_unstable();
    }

    fn answer_at(&mut self, place: Place, result: Result<u64, Fault>) {
        let Some(pending) = self.slot_mut(place).and_then(|slot| slot.pending.take()) else { return };
        self.pending_bytes -= pending.batch.bytes().len();
        while self.slots.pop_front_if(|slot| slot.pending.is_none()).is_some() {
            self.first += 1;
        }
        let _ = pending.reply.send(result);
    }

    fn hold_at(&mut self, place: Place) {
        if let Some(pending) = self.pending(place).filter(|pending| !pending.held) {
            pending.held = true;
            pending.failing_since.get_or_insert_with(Instant::now);
            self.held.push(place);
        }
    }

    /// The latest unanswered append to the same thread.
    fn unanswered_before(&mut self, place: Place) -> Option<Place> {
        let mut earlier = self.slot(place)?.earlier;
        while let Some(Slot { pending: None, earlier: next, .. }) = earlier.and_then(|place| self.slot(place)) {
            earlier = *next;
        }
        let earlier = earlier.filter(|place| *place >= self.first);
        self.slot_mut(place)?.earlier = earlier;
        earlier
    }

    fn place_of(&self, id: u64) -> Option<Place> {
        let without_gaps = id.checked_sub(self.slots.front()?.id)? as usize;
        let index = match self.slots.get(without_gaps) {
            Some(slot) if slot.id == id => without_gaps,
            _ => self.slots.binary_search_by_key(&id, |slot| slot.id).ok()?,
        };
        Some(self.first + index as u64)
    }

    fn slot(&self, place: Place) -> Option<&Slot> {
        self.slots.get(place.checked_sub(self.first)? as usize)
    }

    fn slot_mut(&mut self, place: Place) -> Option<&mut Slot> {
        self.slots.get_mut(place.checked_sub(self.first)? as usize)
    }

    fn pending(&mut self, place: Place) -> Option<&mut Pending> {
        self.slot_mut(place)?.pending.as_mut()
    }
}

#[cfg(test)]
mod tests {
    use fascicle_wire::frame::{Decoder, PREAMBLE, ToNode};

    use super::*;

    fn appends(threads: impl IntoIterator<Item = (u64, &'static str)>) -> Appends {
        let mut appends = Appends::default();
        threads.into_iter().for_each(|(id, thread)| appends.push(id, thread, Batch::default(), oneshot::channel().0));
        appends
    }

    /// The id, `follows` and floor of each frame.
    fn sent(appends: &mut Appends) -> Vec<[u64; 3]> {
        let (mut out, mut decoder) = (PREAMBLE.to_vec(), Decoder::default());
        appends.write(&mut out, usize::MAX);
        decoder.feed(&[out.into()]);
        let heads = std::iter::from_fn(|| match ToNode::decode(&decoder.next(1024).unwrap()?).unwrap() {
            ToNode::Append(head) => Some([head.id, head.follows, head.floor]),
            other => panic!("{other:?}"),
        });
        heads.collect()
    }

    #[test]
    fn a_repeat_follows_the_latest_append_to_its_thread_that_is_still_unanswered() {
        let mut appends = appends([(1, "b"), (2, "a"), (5, "a"), (6, "b"), (9, "a")]);
        assert_eq!(sent(&mut appends), [[1, 0, 1], [2, 0, 1], [5, 2, 1], [6, 1, 1], [9, 5, 1]]);
        appends.answer(1, Ok(2));
        appends.answer(5, Err(Fault::bad_request("refused")));
        assert_eq!([appends.hold(9), appends.hold(7)], [true, false]);
        appends.hold_all();
        appends.retry(|_| None);
        assert_eq!(sent(&mut appends), [[2, 0, 2], [6, 0, 2], [9, 2, 2]]);
    }

    #[test]
    fn an_append_waits_behind_one_that_is_held_and_behind_a_full_window() {
        let mut appends = appends((1..=WINDOW + 2).map(|id| (id, "a")));
        assert_eq!(sent(&mut appends).len() as u64, WINDOW);
        appends.answer(1, Ok(2));
        assert_eq!(sent(&mut appends), [[WINDOW + 1, WINDOW, 2]]);
        appends.hold(WINDOW + 1);
        appends.answer(2, Ok(3));
        assert!(sent(&mut appends).is_empty());
        appends.retry(|_| None);
        assert_eq!(sent(&mut appends), [[WINDOW + 1, WINDOW, 3], [WINDOW + 2, WINDOW + 1, 3]]);
    }
}
