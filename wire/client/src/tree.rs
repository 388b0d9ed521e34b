//! A thread and all its subagents, read as one stream.

use std::fmt::Write;
use std::future::poll_fn;
use std::task::{Context, Poll};

use fascicle_wire::{Code, Entry, Fault, Kind, Payload};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryFutureExt};

use crate::{Client, SubscribeOptions, Subscription};

const MAX_RESUMED_BRANCHES: usize = 4096;

/// One thread's entries.
pub type Entries = BoxStream<'static, Result<Entry, Fault>>;

type Open = dyn Fn(&str, u64) -> Entries + Send + Sync;

/// Each thread's entries keep their order. A child's come after the entry that announces it, and before its
/// `subagent:complete` or `subagent:error`. `subagent:entry` is left out, since it would repeat them.
pub struct Tree {
    open: Box<Open>,
    /// The root, then each child that has been announced and has not ended.
    branches: Vec<Branch>,
    /// Where the next look starts, so that no branch starves another.
    turn: usize,
}

struct Branch {
    thread: String,
    /// The `seq` of each announcement on the way down from the root, such as `7/4`.
    path: String,
    after: u64,
    /// `None` once it has given all that it will.
    entries: Option<Entries>,
    /// The next entry, while it waits for a child's last ones.
    held: Option<Entry>,
}

impl Client {
    /// Follows `root` and its subagents from `cursor`, which is `"0"` or an earlier [`Tree::cursor`].
    pub async fn subscribe_tree(&self, root: &str, cursor: &str, options: SubscribeOptions) -> Result<Tree, Fault> {
        let client = self.clone();
        let open = move |thread: &str, after| {
            let (client, thread, options) =
                (client.clone(), thread.to_owned(), SubscribeOptions { after, ..options.clone() });
            let entries = async move {
                let subscription = client.subscribe(&thread, options).await?;
                Ok::<_, Fault>(stream::unfold(subscription, async |mut entries: Subscription| {
                    Some((entries.next().await?, entries))
                }))
            };
            entries.try_flatten_stream().boxed()
        };
        Tree::resume(root, cursor, open).await
    }
}

impl Tree {
    /// `open` gives a thread's entries after a `seq`.
    pub async fn resume(
        root: &str,
        cursor: &str,
        open: impl Fn(&str, u64) -> Entries + Send + Sync + 'static,
    ) -> Result<Self, Fault> {
        let refusal =
            || Fault::bad_request(format_args!("{cursor:?} is no cursor of this tree; use 0, or one that it gave"));
        let number = |text: &str| text.parse::<u64>().map_err(|_| refusal());
        let (mut tree, mut parts) = (Self { open: Box::new(open), branches: Vec::new(), turn: 0 }, cursor.split(','));
        tree.add(root.to_owned(), String::new(), number(parts.next().unwrap_or_default())?);
        'parts: for (index, part) in parts.enumerate() {
            let (path, after) = part.split_once(':').filter(|_| index < MAX_RESUMED_BRANCHES).ok_or_else(refusal)?;
            // A cursor names children by their announcements, so that it can reach no thread outside the tree.
            let mut thread = root.to_owned();
            for seq in path.split('/') {
                let seq = number(seq)?;
                let is_read = thread != root || seq <= tree.branches[0].after;
                let before = seq.checked_sub(1).filter(|_| is_read).ok_or_else(refusal)?;
                thread = match (tree.open)(&thread, before).next().await.ok_or_else(refusal)? {
                    Err(fault) if fault.code == Code::Gone => continue 'parts,
                    entry => announced(&entry?).ok_or_else(refusal)?.to_owned(),
                };
            }
            tree.add(thread, path.to_owned(), number(after)?);
        }
        Ok(tree)
    }

    /// Where it stands: the root's `seq`, then that of each open child.
    pub fn cursor(&self) -> String {
        let mut cursor = self.branches[0].after.to_string();
        for Branch { path, after, .. } in &self.branches[1..] {
            let _ = write!(cursor, ",{path}:{after}");
        }
        cursor
    }

    /// `None` once every thread has ended. It is cancel-safe.
    pub async fn next(&mut self) -> Option<Result<Entry, Fault>> {
        poll_fn(|context| self.poll_next(context)).await
    }

    fn add(&mut self, thread: String, path: String, after: u64) {
        let entries = Some((self.open)(&thread, after));
        self.branches.push(Branch { thread, path, after, entries, held: None });
    }

    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Entry, Fault>>> {
        let mut quiet = 0;
        while quiet < self.branches.len() {
            self.turn = (self.turn + 1) % self.branches.len();
            match self.step(self.turn, context) {
                Poll::Ready(Ok(None)) => quiet = 0,
                Poll::Ready(entry) => return Poll::Ready(entry.transpose()),
                Poll::Pending => quiet += 1,
            }
        }
        if self.branches.iter().all(|branch| branch.entries.is_none()) { Poll::Ready(None) } else { Poll::Pending }
    }

    /// Ready with `None` if the branch moved on without an entry to show.
    fn step(&mut self, at: usize, context: &mut Context<'_>) -> Poll<Result<Option<Entry>, Fault>> {
        let branch = &mut self.branches[at];
        let Some(entries) = &mut branch.entries else { return Poll::Pending };
        let next =
            branch.held.take().map_or_else(|| entries.poll_next_unpin(context), |held| Poll::Ready(Some(Ok(held))));
        let entry = match std::task::ready!(next) {
            Some(Ok(entry)) => entry,
            // A child that was refused has no thread.
            Some(Err(fault)) if at > 0 && matches!(fault.code, Code::NotFound | Code::Gone) => {
                self.branches.remove(at);
                return Poll::Ready(Ok(None));
            }
            Some(Err(fault)) => return Poll::Ready(Err(fault)),
            None => {
                branch.entries = None;
                return Poll::Ready(Ok(None));
            }
        };
        let is_unread =
            |child: &str| self.branches.iter().any(|branch| branch.thread == child && branch.entries.is_some());
        if ended(&entry).is_some_and(is_unread) {
            self.branches[at].held = Some(entry);
            return Poll::Pending;
        }
        let (branch, seq) = (&mut self.branches[at], entry.time.seq);
        branch.after = seq;
        if let Some(child) = announced(&entry) {
            let path = if at == 0 { seq.to_string() } else { format!("{}/{seq}", branch.path) };
            self.add(child.to_owned(), path, 0);
        } else if at > 0 && entry.kind() == Kind::ThreadEnd {
            self.branches.remove(at);
        }
        Poll::Ready(Ok(Some(entry).filter(|entry| entry.kind() != Kind::SubagentEntry)))
    }
}

fn announced(entry: &Entry) -> Option<&str> {
    match &entry.payload {
        Payload::SubagentStart(start) => Some(&start.id),
        Payload::SubagentSpawn(spawn) => Some(&spawn.id),
        _ => None,
    }
}

fn ended(entry: &Entry) -> Option<&str> {
    match &entry.payload {
        Payload::SubagentComplete(ending) => Some(&ending.id),
        Payload::SubagentError(ending) => Some(&ending.id),
        _ => None,
    }
}
