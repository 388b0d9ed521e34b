//! The readers at the head of a tail, by their ids. Most threads have one, which is kept inline.

use std::task::Waker;

use foldhash::HashMap;

#[derive(Default)]
pub(super) struct Waiting {
    first: Option<(u64, Waker)>,
    others: HashMap<u64, Waker>,
}

impl Waiting {
    pub fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.others.len()
    }

    pub fn insert(&mut self, id: u64, waker: &Waker) {
        match &self.first {
            Some((first, _)) if *first != id => _ = self.others.insert(id, waker.clone()),
            _ => self.first = Some((id, waker.clone())),
        }
    }

    pub fn remove(&mut self, id: u64) {
        // `first` is refilled, or a reader among the others could be entered twice.
        match self.first.take_if(|(first, _)| *first == id) {
            Some(_) => self.first = self.others.extract_if(|_, _| true).next(),
            None => _ = self.others.remove(&id),
        }
    }

    pub fn wake(&mut self) {
        self.first.take().into_iter().for_each(|(_, waker)| waker.wake());
        if !self.others.is_empty() {
            self.others.drain().for_each(|(_, waker)| waker.wake());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_is_counted_once_whoever_leaves() {
        let mut waiting = Waiting::default();
        [1, 2, 1, 2].into_iter().for_each(|id| waiting.insert(id, Waker::noop()));
        assert_eq!(waiting.len(), 2);
        waiting.remove(1);
        waiting.insert(2, Waker::noop());
        assert_eq!(waiting.len(), 1);
    }
}
