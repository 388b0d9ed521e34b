//! Reading a group. It needs no actor, so any node does it, and it consumes no ping.

use fascicle_wire::journal::{Read, Slice, Table};
use fascicle_wire::payload::{AuthorKind, CouncilEntry, CouncilKind, Custom};
use fascicle_wire::{Code, Entry, Fault, Filter, Json, Payload};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::index::{self, Id};
use crate::Journal;
use crate::notes::Notes;

const PAGE_ENTRIES: u32 = 50;
const PAGE_BYTES: usize = 256 << 10;
/// What a page's JSON takes around its entries.
const FRAME_BYTES: usize = 1024;
/// Entries that stand no further apart than this are fetched with one read.
const NEAR_ENTRIES: u64 = 64;
pub(super) const CONCURRENT_READS: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ReadQuery {
    pub group_id: Option<String>,
    /// Only this Council thread.
    pub thread_id: Option<u64>,
    pub after: Option<u64>,
    pub limit: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ThreadsQuery {
    pub group_id: Option<String>,
    pub after: Option<u64>,
    pub limit: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Page<T> {
    pub entries: Vec<T>,
    /// The last id returned, which is the next page's `after`.
    pub after: u64,
    pub has_more: bool,
}

/// The first entry of a Council thread, without its content.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ThreadRoot {
    pub thread_id: u64,
    pub kind: CouncilKind,
    pub title: String,
    pub author: String,
    pub author_kind: AuthorKind,
    pub created_at: u64,
}

/// Part of a member's own log, without deltas. `after` is a `seq`.
#[derive(Clone, Debug, Serialize)]
pub struct SessionPage {
    pub session_id: String,
    pub agent: Option<String>,
    #[serde(flatten)]
    pub page: Page<Entry>,
}

impl ThreadRoot {
    pub(super) fn of(entry: &CouncilEntry) -> Self {
        let CouncilEntry { thread_id, kind, author_kind, created_at, .. } = *entry;
        Self { thread_id, kind, title: entry.title.clone(), author: entry.author.clone(), author_kind, created_at }
    }
}

/// A page that is being filled.
pub(super) struct Filling<T> {
    page: Page<T>,
    pub limit: usize,
    bytes: usize,
}

impl<T: Serialize> Filling<T> {
    pub fn new(after: Option<u64>, limit: Option<u32>) -> Result<Self, Fault> {
        let limit = limit.unwrap_or(PAGE_ENTRIES);
        if !(1..=PAGE_ENTRIES).contains(&limit) {
            return Err(Fault::bad_request(format_args!("limit must be from 1 to {PAGE_ENTRIES}")));
        }
        let page = Page { entries: Vec::new(), after: after.unwrap_or(0), has_more: false };
        Ok(Self { page, limit: limit as usize, bytes: FRAME_BYTES })
    }

    /// False once the page is full. Its first entry fits whatever its size, so that a reader always gets on.
    pub fn push(&mut self, id: u64, entry: T) -> bool {
        self.bytes += json_bytes(&entry) + 1;
        let count = self.page.entries.len();
        self.page.has_more |= count == self.limit || (count > 0 && self.bytes > PAGE_BYTES);
        if !self.page.has_more {
            self.page.entries.push(entry);
            self.page.after = id;
        }
        !self.page.has_more
    }

    /// Fills it from notes that are keyed by id.
    pub async fn list(mut self, notes: Notes<'_>, prefix: &str) -> Result<Page<T>, Fault>
    where
        T: serde::de::DeserializeOwned,
    {
        for (id, item) in or_empty(notes.page(prefix, &Id(self.page.after).to_string(), self.limit + 1).await)? {
            self.push(index::parse_id(&id)?, item);
        }
        Ok(self.page)
    }
}

fn json_bytes(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

/// A group exists once it is named, and its log once it is needed.
pub(super) fn or_empty<T: Default>(read: Result<T, Fault>) -> Result<T, Fault> {
    read.or_else(|fault| if fault.code == Code::NotFound { Ok(T::default()) } else { Err(fault) })
}

pub(super) fn check_own_group(stated: Option<&str>, own: &str) -> Result<(), Fault> {
    match stated.filter(|stated| *stated != own) {
        Some(other) => {
            Err(Fault::new(Code::Forbidden, format_args!("the group {other:?} is out of reach from {own:?}")))
        }
        None => Ok(()),
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    pub group: &'a str,
    pub notes: Notes<'a>,
}

impl<'a> Reader<'a> {
    pub fn new(journal: &'a dyn Journal, group: &'a str, log: &'a str) -> Self {
        Self { group, notes: Notes { journal, table: Table::Council, thread: log } }
    }

    /// A cursor past the end gives nothing, as one at the end does.
    async fn slice(self, thread: &str, after: u64, max_entries: usize) -> Result<Slice, Fault> {
        let filter = Filter { without_deltas: thread != self.notes.thread, ..Filter::default() };
        let (max_entries, max_bytes) = (max_entries as u32, PAGE_BYTES as u32);
        match self.notes.journal.read(Read { thread: thread.to_owned(), after, filter, max_entries, max_bytes }).await {
            Err(fault) if fault.code == Code::BadRequest => Ok(Slice::default()),
            read => or_empty(read),
        }
    }

    /// The publications among the next `count` entries of the log whose ids are `wanted`, and the cursor if more follow.
    async fn publications(
        self,
        after: u64,
        count: usize,
        wanted: impl Fn(u64) -> bool,
    ) -> Result<(Vec<CouncilEntry>, Option<u64>), Fault> {
        let (slice, mut found) = (self.slice(self.notes.thread, after, count).await?, Vec::new());
        for (_, record) in slice.runs.iter().flat_map(|run| run.iter()).filter(|(seq, _)| wanted(*seq)) {
            if let Payload::CouncilEntry(entry) = record.to_new_entry()?.payload {
                found.push(entry);
            }
        }
        try_join_all(found.iter_mut().filter(|entry| entry.reply_required).map(|entry| self.add_replies(entry)))
            .await?;
        Ok((found, (slice.through < slice.head).then_some(slice.through)))
    }

    async fn add_replies(self, entry: &mut CouncilEntry) -> Result<(), Fault> {
        let replies = self.notes.page(&index::replies(entry.entry_id), "", entry.ping.len()).await?;
        entry.replies = Some(replies.into_iter().map(|(_, reply)| reply).collect());
        Ok(())
    }

    pub async fn get(self, entry_id: u64) -> Result<CouncilEntry, Fault> {
        let before = entry_id.checked_sub(1).ok_or_else(|| Fault::bad_request("an entry_id is positive"))?;
        let found = self.publications(before, 1, |id| id == entry_id).await?.0.pop();
        found.ok_or_else(|| Fault::new(Code::NotFound, format_args!("the group has no entry {entry_id}")))
    }

    /// The entries with these `ids`, which are near one another, or the first of them that overfill a page.
    async fn get_all(self, mut ids: &[u64]) -> Result<Vec<CouncilEntry>, Fault> {
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while let Some((first, last)) = ids.first().zip(ids.last()).filter(|_| bytes <= PAGE_BYTES) {
            let wanted = |id| ids.binary_search(&id).is_ok();
            let (found, cursor) = self.publications(first - 1, (last - first + 1) as usize, wanted).await?;
            ids = &ids[ids.partition_point(|id| cursor.is_none_or(|cursor| *id <= cursor))..];
            bytes += found.iter().map(|entry| entry.content.len()).sum::<usize>();
            entries.extend(found);
        }
        Ok(entries)
    }

    pub async fn root(self, thread_id: u64) -> Result<ThreadRoot, Fault> {
        or_empty(self.notes.get(&index::key(index::ROOTS, thread_id)).await)?.ok_or_else(|| {
            Fault::new(Code::NotFound, format_args!("thread_id {thread_id} is not the first entry of a Council thread"))
        })
    }

    pub async fn read(self, query: ReadQuery) -> Result<Page<CouncilEntry>, Fault> {
        check_own_group(query.group_id.as_deref(), self.group)?;
        let mut filling = Filling::new(query.after, query.limit)?;
        match query.thread_id {
            Some(0) => return Err(Fault::bad_request("thread_id must be a positive entry_id")),
            Some(thread_id) => self.fill_from_thread(&mut filling, thread_id).await?,
            None => {
                let mut cursor = Some(filling.page.after);
                while let Some(after) = cursor.filter(|_| !filling.page.has_more) {
                    let found;
                    (found, cursor) = self.publications(after, filling.limit + 1, |_| true).await?;
                    found.into_iter().all(|entry| filling.push(entry.entry_id, entry));
                }
            }
        }
        Ok(filling.page)
    }

    async fn fill_from_thread(self, filling: &mut Filling<CouncilEntry>, thread_id: u64) -> Result<(), Fault> {
        let (prefix, after) = (index::continuations(thread_id), filling.page.after);
        let cursor = Id(after).to_string();
        let later = async { or_empty(self.notes.page::<()>(&prefix, &cursor, filling.limit + 1).await) };
        let (_, later) = tokio::try_join!(self.root(thread_id), later)?;
        let later = later.iter().map(|(id, ())| index::parse_id(id));
        let ids: Vec<_> =
            (after < thread_id).then_some(Ok(thread_id)).into_iter().chain(later).collect::<Result<_, _>>()?;
        let stretches: Vec<_> = ids.chunk_by(|a, b| b - a <= NEAR_ENTRIES).map(|ids| self.get_all(ids)).collect();
        let mut stretches = stream::iter(stretches).buffered(CONCURRENT_READS);
        while let Some(entries) = stretches.try_next().await?
            && entries.into_iter().all(|entry| filling.push(entry.entry_id, entry))
        {}
        Ok(())
    }

    pub async fn threads(self, query: ThreadsQuery) -> Result<Page<ThreadRoot>, Fault> {
        check_own_group(query.group_id.as_deref(), self.group)?;
        Filling::new(query.after, query.limit)?.list(self.notes, index::ROOTS).await
    }

    pub async fn session(self, session_id: &str, query: ThreadsQuery) -> Result<SessionPage, Fault> {
        check_own_group(query.group_id.as_deref(), self.group)?;
        let mut filling = Filling::new(query.after, query.limit)?;
        let info = match self.notes.journal.thread(session_id).await {
            Ok(info) if info.group.as_deref() == Some(self.group) => info,
            Err(fault) if fault.code.is_transient() => return Err(fault),
            _ => return Err(Fault::new(Code::NotFound, format_args!("this group has no session {session_id:?}"))),
        };
        let slice = self.slice(session_id, filling.page.after, filling.limit + 1).await?;
        for entry in slice.runs.iter().flat_map(|run| run.entries(session_id)) {
            let mut entry = entry?;
            if json_bytes(&entry) > PAGE_BYTES - FRAME_BYTES {
                let data = Json::of(&serde_json::json!({"type": entry.kind(), "bytes": json_bytes(&entry)}))?;
                entry.payload = Payload::Custom(Custom { name: "council:omitted".into(), data, ..Custom::default() });
            }
            filling.push(entry.time.seq, entry);
        }
        filling.page.has_more |= slice.through < slice.head;
        Ok(SessionPage { session_id: info.id, agent: info.agent, page: filling.page })
    }
}
