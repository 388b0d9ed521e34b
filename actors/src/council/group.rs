//! A group's log on its owner: it places each publication, and tells those whom it concerns.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fascicle_wire::journal::{Action, Note, RequestId, Table, ThreadSpec, Write};
use fascicle_wire::payload::{AuthorKind, CouncilEntry, CouncilKind, CouncilPing, ReplyState, ThreadStart};
use fascicle_wire::{Batch, Code, Fault, Payload};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::courier::{Errand, Letter, Receipt, Submission};
use super::draft::{Audience, Author, Draft, MAX_RECIPIENTS, NO_RECIPIENT};
use super::improve::{Complaint, Settings};
use super::inbox::Ping;
use super::outbox::Outbox;
use super::pages::{CONCURRENT_READS, Reader};
use super::requests::{Ask, Awaited, Requests};
use super::turnstile::Turnstile;
use super::{LOG_PREFIX, MAX_HOPS, Participant, ThreadRoot, group_of, index, shorten};
use crate::journal::now_ms;
use crate::thread::Desk;
use crate::{Awake, Extension, Journal, Thread, notes};

const PREVIEW_BYTES: usize = 1024;
/// Deadlines go by the wall clock, which can move while a timer runs.
const RECHECK_MS: u64 = 60_000;

pub(super) struct Group {
    thread: Thread,
    name: String,
    outbox: Arc<Outbox>,
    turnstile: Turnstile,
    /// Taken before the thread's lock.
    state: Mutex<State>,
    deadlines: Arc<Notify>,
}

#[derive(Default)]
struct State {
    settings: Settings,
    requests: Requests,
    /// Held while a reply is awaited, so that a new owner keeps the deadlines.
    busy: Option<Awake>,
}

/// Where a publication goes, as the committed log has it.
#[derive(Default)]
struct Placement {
    /// `None` for the first entry of a Council thread.
    root: Option<ThreadRoot>,
    answers: Option<Ask>,
    recipients: Vec<String>,
    amends: Option<Complaint>,
}

pub(super) async fn create_log(journal: &dyn Journal, id: &str) -> Result<(), Fault> {
    let start =
        ThreadStart { schema_version: 1, client_id: "council".into(), authenticated: true, ..Default::default() };
    // The log lets only its actor write to a thread that has a window.
    let spec = ThreadSpec { group: id.strip_prefix(LOG_PREFIX).map(Into::into), coalesce_ms: 1, ..Default::default() };
    let (action, batch) =
        (Action::Create(Box::new(spec)), Batch::encode([&Payload::ThreadStart(start).into()], now_ms())?);
    match journal.write(Write { thread: id.to_owned(), action, batch, ..Write::default() }).await {
        Err(fault) if fault.code != Code::Conflict => Err(fault),
        _ => Ok(()),
    }
}

impl Group {
    pub fn attach(thread: &Thread, name: &str) -> Arc<Self> {
        let (outbox, (turnstile, state, deadlines)) = (Outbox::new(thread), Default::default());
        Arc::new(Self { thread: thread.clone(), name: name.to_owned(), outbox, turnstile, state, deadlines })
    }

    fn reader(&self) -> Reader<'_> {
        Reader::new(&**self.thread.journal(), &self.name, self.thread.id())
    }

    /// Answers once what the errand changed has committed.
    pub async fn handle(&self, errand: Errand) -> Result<Receipt, Fault> {
        match errand {
            Errand::Publish(submission) => return self.publish(*submission).await.map(Some),
            Errand::Configure(settings) => self.change(|state, desk| {
                desk.note(notes::put(Table::Council, index::SETTINGS, &settings));
                state.settings = settings;
                Ok(())
            })?,
            Errand::Mail { from, letters } => {
                for letter in letters {
                    self.read_letter(&from, letter).await?;
                }
            }
        }
        self.thread.committed().await.map(|_| None)
    }

    fn change<T>(&self, step: impl FnOnce(&mut State, &mut Desk<'_>) -> Result<T, Fault>) -> Result<T, Fault> {
        let state = &mut *self.state.lock();
        self.thread.atomically(|desk| {
            let result = step(state, desk);
            state.busy = (!state.requests.is_empty()).then(|| self.thread.keep_busy());
            result
        })
    }

    async fn read_letter(&self, from: &str, letter: Letter) -> Result<(), Fault> {
        match letter {
            Letter::Join => match self.thread.journal().thread(from).await {
                Ok(info) => {
                    let note = notes::put(Table::Council, format!("{}{from}", index::MEMBERS), &Participant::of(info));
                    self.thread.write(note).await.map(drop)
                }
                Err(fault) if fault.code == Code::Gone => Ok(()),
                Err(fault) => Err(fault),
            },
            Letter::Leave => self.dismiss(from),
            Letter::Seen { entry_id } => self.change(|state, desk| {
                if let Some(awaited) = state.requests.get(entry_id, from) {
                    desk.note(awaited.state_note(ReplyState::Delivered, None, None));
                }
                Ok(())
            }),
            Letter::GaveUp { entry_id, state: outcome, reason } => self.change(|state, desk| {
                state.requests.remove(entry_id, from).inspect(|awaited| self.give_up(desk, awaited, outcome, &reason));
                Ok(())
            }),
            Letter::Complaint(complaint) if self.state.lock().settings.improve => {
                match self.publish(*complaint).await {
                    // The same command, worded otherwise after a restart.
                    Err(fault) if fault.code != Code::Conflict => Err(fault),
                    _ => Ok(()),
                }
            }
            Letter::Complaint(_) | Letter::Ping { .. } => Ok(()),
        }
    }

    /// Forgets a member that is closed or deleted, and tells those who wait for it.
    pub fn dismiss(&self, member: &str) -> Result<(), Fault> {
        self.change(|state, desk| {
            desk.note(notes::remove(Table::Council, format!("{}{member}", index::MEMBERS)));
            for awaited in state.requests.remove_all_to(member) {
                self.give_up(desk, &awaited, ReplyState::Unavailable, "its thread was closed");
            }
            Ok(())
        })
    }

    /// The notice is an entry too: that shows it to subscribers, and numbers the requester's letter.
    fn give_up(&self, desk: &mut Desk<'_>, awaited: &Awaited, state: ReplyState, reason: &str) {
        let ping = CouncilPing {
            entry_id: awaited.entry_id,
            thread_id: awaited.thread_id,
            author: awaited.recipient.clone(),
            author_kind: AuthorKind::Runtime,
            kind: CouncilKind::Informational,
            preview: reason.to_owned(),
            hops: awaited.hops + 1,
            state: Some(state),
            ..CouncilPing::default()
        };
        let seq = desk.log(None, Payload::CouncilPing(ping.clone()));
        awaited.closing_notes(state, seq, Some(reason.to_owned())).into_iter().for_each(|note| desk.note(note));
        if let Some(requester) = &awaited.requester {
            let ping = Ping { entry: ping, account: awaited.account.clone() };
            self.outbox.post(desk, requester, Letter::Ping { seq, ping });
        }
    }

    async fn publish(&self, submission: Submission) -> Result<CouncilEntry, Fault> {
        let Submission { author, draft, amendment } = &submission;
        let (key, request) = draft.request(author, amendment);
        let _once = self.turnstile.pass(format!("key {key}")).await;
        if let Some(earlier) = self.thread.journal().recall(self.thread.id(), &request).await? {
            return self.reader().get(earlier.seq).await;
        }
        // What these read must not change before they have committed.
        let _alone = match (amendment, author.member()) {
            (Some(amendment), _) => Some(self.turnstile.pass(format!("complaint {}", amendment.entry_id)).await),
            (_, Some(member)) if draft.is_continuation() => Some(self.turnstile.pass(format!("member {member}")).await),
            _ => None,
        };
        let placement = match amendment {
            Some(amendment) => {
                let complaint = self.reader().complaint(amendment.entry_id).await?;
                let root = Some(self.reader().root(complaint.thread_id).await?);
                Placement { root, amends: Some(complaint), ..Placement::default() }
            }
            None => self.place(author, draft).await?,
        };
        let entry = self.change(|state, desk| self.record(state, desk, submission, placement, request))?;
        self.thread.committed().await?;
        Ok(entry)
    }

    async fn place(&self, author: &Author, draft: &Draft) -> Result<Placement, Fault> {
        let reader = self.reader();
        let (thread_id, answers) = match (draft.reply_to, draft.thread_id, author.member()) {
            (Some(reply_to), stated, _) => {
                let request = reader.get(reply_to).await.map_err(|fault| fault.within("reply_to"))?;
                if stated.is_some_and(|stated| stated != request.thread_id) {
                    let message = format_args!("entry {reply_to} is in thread {}, not in thread_id", request.thread_id);
                    return Err(Fault::bad_request(message));
                }
                let Some(member) = author.member().filter(|member| request.ping.iter().any(|id| id == member)) else {
                    let message =
                        format_args!("entry {reply_to} is no request to you; continue with thread_id instead");
                    return Err(Fault::new(Code::Forbidden, message));
                };
                let ask = reader.notes.get(&index::ask(request.thread_id, member, reply_to)).await?;
                (Some(request.thread_id), Some(ask.ok_or_else(|| settled(reply_to))?))
            }
            (None, Some(thread_id), Some(member)) if draft.ping.is_none() => {
                let newest = reader.notes.page(&index::asks(thread_id, member), "", 1).await?.pop();
                (Some(thread_id), newest.map(|(_, ask)| ask))
            }
            (None, thread_id, _) => (thread_id, None),
        };
        let root = match thread_id {
            Some(thread_id) => Some(reader.root(thread_id).await?),
            None => None,
        };
        let requester = answers.as_ref().and_then(|ask: &Ask| ask.requester.clone());
        let recipients = match &draft.ping {
            Some(audience) => self.resolve(author, audience).await?,
            // An answer may ask something back.
            None => Vec::from_iter(requester.filter(|_| draft.requires_reply())),
        };
        if draft.requires_reply() && recipients.is_empty() {
            return Err(Fault::bad_request(NO_RECIPIENT));
        }
        if !recipients.is_empty() && author.hops >= MAX_HOPS {
            let message =
                format_args!("{MAX_HOPS} wakes in a row led here, which is the hop limit; publish without a ping");
            return Err(Fault::new(Code::Conflict, message));
        }
        Ok(Placement { root, answers, recipients, amends: None })
    }

    async fn resolve(&self, author: &Author, audience: &Audience) -> Result<Vec<String>, Fault> {
        let Audience::Members(ids) = audience else {
            let mut working = self.reader().working().await?;
            working.retain(|id| Some(id.as_str()) != author.member());
            if working.len() > MAX_RECIPIENTS {
                let message = format_args!("{} members are active, past the limit of {MAX_RECIPIENTS}", working.len());
                return Err(Fault::new(Code::TooLarge, message));
            }
            return Ok(working);
        };
        let check = |id: String| async move {
            match self.thread.journal().thread(&id).await {
                Ok(info) if group_of(&info) == Some(&self.name) && !info.closed => Ok(id),
                Err(fault) if fault.code.is_transient() || fault.code == Code::Internal => Err(fault),
                // One answer for all, so that it tells nothing of other groups.
                _ => Err(Fault::bad_request(format_args!("ping: {id:?} is no open member of this group"))),
            }
        };
        stream::iter(ids.clone()).map(check).buffered(CONCURRENT_READS).try_collect().await
    }

    fn record(
        &self,
        state: &mut State,
        desk: &mut Desk<'_>,
        submission: Submission,
        placement: Placement,
        request: RequestId,
    ) -> Result<CouncilEntry, Fault> {
        let (Submission { author, draft, amendment }, Placement { root, mut answers, recipients, amends }) =
            (submission, placement);
        // Its deadline may have passed since it was read.
        let is_given_up = |ask: &mut Ask| ask.is_required && state.requests.get(ask.entry_id, &author.name).is_none();
        if let (Some(_), Some(reply_to)) = (answers.take_if(is_given_up), draft.reply_to) {
            return Err(settled(reply_to));
        }
        let requester = answers.as_ref().and_then(|ask| ask.requester.clone());
        let told: Vec<_> = recipients.iter().chain(requester.iter().filter(|id| !recipients.contains(id))).collect();
        told.iter().try_for_each(|to| self.outbox.check_room(to))?;
        state.requests.check_room(if draft.requires_reply() { recipients.len() } else { 0 })?;

        let entry_id = desk.next_seq();
        let mut entry = CouncilEntry {
            entry_id,
            thread_id: root.as_ref().map_or(entry_id, |root| root.thread_id),
            group_id: self.name.clone(),
            author: author.name.clone(),
            author_kind: author.kind,
            kind: draft.kind.unwrap_or_default(),
            title: root.map_or_else(|| draft.new_title(), |root| root.title),
            ping: recipients.clone(),
            reply_required: draft.requires_reply(),
            created_at: now_ms(),
            reply_to: answers.as_ref().map(|ask| ask.entry_id),
            source_ref: author.source_ref.clone().or(draft.source_ref.clone()),
            annotates: amendment.as_ref().map(|amendment| amendment.entry_id),
            status: amendment.and_then(|amendment| amendment.status),
            replies: None,
            content: draft.content.clone(),
        };
        desk.log(None, Payload::CouncilEntry(entry.clone()));
        desk.receipt(request);
        let mut notes = vec![position_note(&entry)];
        match amends {
            Some(complaint) => notes.extend(complaint.amended_by(&entry)),
            None if state.settings.improve && entry.kind == CouncilKind::Complain => {
                notes.push(Complaint::filing(&entry))
            }
            None => {}
        }
        if let Some(ask) = &answers {
            match state.requests.remove(ask.entry_id, &author.name) {
                Some(awaited) => notes.extend(awaited.closing_notes(ReplyState::Replied, entry_id, None)),
                None => {
                    notes.push(notes::remove(Table::Council, index::ask(entry.thread_id, &author.name, ask.entry_id)))
                }
            }
        }
        let (due_ms, hops) = (entry.created_at + draft.reply_within_ms(), author.hops + 1);
        notes.extend(self.ask(state, &entry, &author, due_ms));
        notes.into_iter().for_each(|note| desk.note(note));
        for to in told {
            let answered = answers.as_ref().filter(|ask| ask.requester.as_ref() == Some(to));
            let ping = Ping {
                entry: CouncilPing {
                    reply_required: entry.reply_required && entry.ping.contains(to),
                    reply_to: answered.map(|ask| ask.entry_id),
                    ..preview(&entry, hops)
                },
                account: answered.map_or(&author.account, |ask| &ask.account).clone(),
            };
            self.outbox.post(desk, to, Letter::Ping { seq: entry_id, ping });
        }
        let pending =
            |id: &String| fascicle_wire::payload::CouncilReply { session_id: id.clone(), ..Default::default() };
        entry.replies = entry.reply_required.then(|| entry.ping.iter().map(pending).collect());
        Ok(entry)
    }

    /// Makes the entry a request to each of its recipients.
    fn ask(&self, state: &mut State, entry: &CouncilEntry, author: &Author, due_ms: u64) -> Vec<Note> {
        let (entry_id, thread_id, requester) = (entry.entry_id, entry.thread_id, author.member().map(str::to_owned));
        let ask = Ask { entry_id, requester, is_required: entry.reply_required, account: author.account.clone() };
        let mut notes = Vec::new();
        for recipient in entry.ping.iter().cloned() {
            notes.push(notes::put(Table::Council, index::ask(thread_id, &recipient, entry_id), &ask));
            if ask.is_required {
                let Ask { requester, account, .. } = ask.clone();
                let awaited =
                    Awaited { entry_id, thread_id, recipient, requester, due_ms, hops: author.hops + 1, account };
                notes.extend(awaited.opening_notes());
                state.requests.insert(awaited);
                self.deadlines.notify_one();
            }
        }
        notes
    }

    /// Gives up what is overdue, and says when to look again.
    fn expire(&self) -> Result<Duration, Fault> {
        self.change(|state, desk| {
            let now_ms = now_ms();
            for awaited in state.requests.remove_overdue(now_ms) {
                self.give_up(desk, &awaited, ReplyState::Unavailable, "no reply came by the deadline");
            }
            let left_ms = state.requests.next_deadline_ms().map_or(RECHECK_MS, |due_ms| due_ms - now_ms);
            Ok(Duration::from_millis(left_ms.min(RECHECK_MS)))
        })
    }
}

#[async_trait]
impl Extension for Group {
    async fn wake(&self) -> Result<(), Fault> {
        let notes = self.reader().notes;
        let (settings, awaited) = tokio::try_join!(notes.get(index::SETTINGS), notes.all(index::AWAITED))?;
        self.change(|state, _| {
            state.settings = settings.unwrap_or_default();
            awaited.into_iter().for_each(|(_, awaited)| state.requests.insert(awaited));
            Ok(())
        })?;
        self.outbox.resume().await?;
        let (thread, changed) = (self.thread.clone(), self.deadlines.clone());
        self.thread.spawn_task(async move {
            while let Some(Ok(left)) = thread.extension::<Self>().map(|group| group.expire()) {
                let _ = tokio::time::timeout(left, changed.notified()).await;
            }
        });
        Ok(())
    }
}

fn position_note(entry: &CouncilEntry) -> Note {
    if entry.thread_id == entry.entry_id {
        notes::put(Table::Council, index::key(index::ROOTS, entry.entry_id), &ThreadRoot::of(entry))
    } else {
        notes::put(Table::Council, index::key(&index::continuations(entry.thread_id), entry.entry_id), &())
    }
}

fn preview(entry: &CouncilEntry, hops: u32) -> CouncilPing {
    let CouncilEntry { entry_id, thread_id, author_kind, kind, .. } = *entry;
    let ((preview, truncated), author) = (shorten(&entry.content, PREVIEW_BYTES), entry.author.clone());
    CouncilPing { entry_id, thread_id, author, author_kind, kind, preview, truncated, hops, ..CouncilPing::default() }
}

fn settled(entry_id: u64) -> Fault {
    let message =
        format_args!("request {entry_id} is already answered or given up; add to its thread with thread_id and ping");
    Fault::new(Code::Conflict, message)
}
