//! A thread as a member of its group: pings come in here, reach the model, and hold it to the replies that it owes.
//!
//! A ping waits in the inbox until the write that puts it into the conversation, so no cancel or crash loses one or
//! shows it twice. A doorbell in the thread's own queue sees to it that a model call comes.
//!
//! A doorbell names the account of a ping, and its invocation starts with the pings of that account alone. So no token
//! has its work done on another's account, and none that has run dry takes another's pings down with it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use fascicle_engine::Message;
use fascicle_wire::api::SendMessage;
use fascicle_wire::journal::Table;
use fascicle_wire::payload::{CouncilReply, Custom, Mode, ReplyState};
use fascicle_wire::{Code, Fault, Payload};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::courier::Letter;
use super::inbox::{self, DOORBELL, Inbox, Ping};
use super::outbox::Outbox;
use super::pages::Reader;
use super::team::Team;
use super::{index, log_id};
use crate::thread::{Desk, Queued};
use crate::{ContextMessage, DEFAULT_PATHWAY, Definition, Extension, Halt, Hooks, Invocation, Thread, notes};

const INBOX_PREFIX: &str = "inbox/";
const DUTIES_KEY: &str = "duties";
const INBOX_PINGS: usize = 1024;
const REMINDERS: u32 = 3;
/// How long creating or closing a member waits for its group to hear of it. The group finds out later otherwise.
const TELL_GROUP: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(100);

pub(super) struct Member {
    myself: Weak<Self>,
    pub thread: Thread,
    pub group: String,
    log: String,
    pub outbox: Arc<Outbox>,
    pub team: Team,
    /// Taken before the thread's lock.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    inbox: Inbox,
    duties: Duties,
    /// The running invocation, once it has looked into the inbox.
    has_read: Option<String>,
    /// The invocation that a doorbell started.
    was_rung: Option<String>,
}

/// What outlives a crash, beside the inbox.
#[derive(Default, Serialize, Deserialize)]
struct Duties {
    /// The `seq` of the last ping that arrived. One that is not past it is a repeat.
    received: u64,
    /// The required requests that the running invocation has been shown, and how often it was reminded of each.
    owed: BTreeMap<u64, u32>,
    /// The required requests that it has made.
    asked: Vec<u64>,
    hops: u32,
}

impl Member {
    pub fn attach(thread: &Thread, group: &str) -> Arc<Self> {
        Arc::new_cyclic(|myself| Self {
            myself: myself.clone(),
            thread: thread.clone(),
            group: group.to_owned(),
            log: log_id(group),
            outbox: Outbox::new(thread),
            team: Team::default(),
            state: Mutex::default(),
        })
    }

    fn myself(&self) -> Arc<Self> {
        self.myself.upgrade().expect("it is alive while it is called")
    }

    pub fn hops(&self) -> u32 {
        self.state.lock().duties.hops
    }

    pub fn tell_group(&self, desk: &mut Desk<'_>, letter: Letter) {
        self.outbox.post(desk, &self.log, letter);
    }

    /// One write, which also notes the duties if `step` changed them.
    fn change<T>(&self, step: impl FnOnce(&mut State, &mut Desk<'_>) -> Result<T, Fault>) -> Result<T, Fault> {
        let state = &mut *self.state.lock();
        self.thread.atomically(|desk| {
            let before = notes::put(Table::Council, DUTIES_KEY, &state.duties);
            let result = step(state, desk);
            let after = notes::put(Table::Council, DUTIES_KEY, &state.duties);
            if after != before {
                desk.note(after);
            }
            result
        })
    }

    pub fn note_asked(&self, invocation: &Invocation, entry_id: u64) {
        let _ = self.change(|state, desk| desk.open(invocation.id()).map(|_| state.duties.asked.push(entry_id)));
    }

    pub async fn receive(&self, letters: Vec<Letter>) -> Result<(), Fault> {
        self.change(|state, desk| {
            desk.refuse_if_closing()?;
            let mut outcome = Ok(());
            for letter in letters {
                let Letter::Ping { seq, ping } = letter else { continue };
                if seq <= state.duties.received {
                    continue;
                }
                if state.inbox.pings.len() >= INBOX_PINGS {
                    outcome = Err(Fault::new(Code::Busy, "the member's inbox is full"));
                    break;
                }
                desk.log(None, Payload::CouncilPing(ping.entry.clone()));
                desk.note(notes::put(Table::Council, index::key(INBOX_PREFIX, seq), &ping));
                state.duties.received = seq;
                state.inbox.pings.insert(seq, ping);
            }
            self.ring(state, desk);
            outcome
        })?;
        self.thread.committed().await.map(drop)
    }

    /// Sees to it that a model call is coming for the pings that wait, and that none is coming for nothing.
    fn ring(&self, state: &State, desk: &mut Desk<'_>) {
        let loud = || state.inbox.pings.values().filter(|ping| !self.team.was_stopped(&ping.author));
        let is_needed = |doorbell: &Queued| match (doorbell.joins(), doorbell.input.mode) {
            (false, _) => loud().any(|ping| ping.account == doorbell.input.account),
            (true, Mode::Steer) => loud().any(|ping| ping.reply_required),
            (true, _) => loud().next().is_some(),
        };
        desk.withdraw(|queued| is_doorbell(queued) && !is_needed(queued), "its pings have been read");
        let Some(first) = loud().min_by_key(|ping| !ping.reply_required) else { return };
        let is_steering = desk.takes_steering();
        let is_about_to_read = desk.outermost().is_some_and(|open| {
            let is_starting = open.turn.number <= 1 && open.turn.attempts == 0;
            is_starting && state.has_read.as_ref() != Some(&open.start.invocation_id)
        });
        let is_urgent = is_steering && first.reply_required;
        // A running loop rings again when it ends, if it has not read them by then.
        if is_steering && (is_about_to_read || !is_urgent) {
            return;
        }
        let will_do = |queued: &Queued| match is_urgent {
            true => queued.joins() && queued.input.mode == Mode::Steer,
            false => !queued.joins() && queued.input.pathway.is_none(),
        };
        if desk.queue().any(will_do) {
            return;
        }
        let mode = Some(if is_urgent { Mode::Steer } else { Mode::Queue });
        if let Err(fault) =
            desk.send(SendMessage { mode, account: first.account.clone(), ..to_message(inbox::doorbell()) })
        {
            tracing::debug!(thread = self.thread.id(), %fault, "pings wait for the member's next invocation");
        }
    }

    /// Withdraws the doorbells that only a stopped team had rung.
    pub fn hush(&self) -> Result<(), Fault> {
        self.change(|state, desk| {
            if state.inbox.pings.values().all(|ping| self.team.was_stopped(&ping.author)) {
                desk.withdraw(is_doorbell, "the team was stopped");
            }
            Ok(())
        })
    }

    /// Moves the pings that this model call may show into the conversation. `is_rung` if a doorbell led to the call.
    fn show(&self, invocation: &Invocation, is_rung: bool) -> Result<Option<Custom>, Fault> {
        self.change(|state, desk| {
            let id = Some(invocation.id().to_owned());
            let open = desk.open(invocation.id())?;
            // A call that is made again after a failover is no first one: the member was running when those pings came.
            let is_first = open.turn.number == 1 && open.turn.attempts == 0 && state.has_read != id;
            // With no required ping to show, the doorbell was for the answers that the member had waited for.
            let is_for_answers = is_rung && !state.inbox.pings.values().any(|ping| ping.reply_required);
            let shown = state.inbox.take(|ping| match is_first {
                true => ping.account == open.account,
                // These join a running invocation as steering does, and like steering are paid for by it.
                false => ping.reply_required || (is_for_answers && inbox::is_answer(ping)),
            });
            // A user's message starts a new chain, whatever was left over from the last.
            let is_chained = !is_first || state.was_rung == id;
            state.has_read = id;
            for (seq, ping) in &shown {
                desk.note(notes::remove(Table::Council, index::key(INBOX_PREFIX, *seq)));
                if is_chained {
                    state.duties.hops = state.duties.hops.max(ping.hops);
                }
                if ping.reply_required {
                    state.duties.owed.insert(ping.entry_id, 0);
                    self.tell_group(desk, Letter::Seen { entry_id: ping.entry_id });
                }
            }
            let message = (!shown.is_empty()).then(|| inbox::showing(shown.values()));
            if let Some(message) = &message {
                desk.log(Some(invocation.id()), Payload::Custom(message.clone()));
            }
            self.ring(state, desk);
            Ok(message)
        })
    }

    /// Drops the requests that need no answer any more, and says whether the rest depend on a peer.
    ///
    /// That is so while a request that this member made after all of them is open. Ids only rise along such a chain of
    /// waits, so it cannot close into a circle.
    async fn review(&self) -> Result<bool, Fault> {
        let reader = Reader::new(&**self.thread.journal(), &self.group, &self.log);
        let (owed, asked, received) = {
            let Duties { owed, asked, received, .. } = &self.state.lock().duties;
            (Vec::from_iter(owed.keys().copied()), asked.clone(), *received)
        };
        let mut newest = None;
        for entry_id in owed {
            let key = index::awaited(entry_id, self.thread.id());
            if self.thread.journal().note(Table::Council, &self.log, &key).await?.is_some() {
                newest = Some(entry_id);
            } else {
                self.change(|state, _| Ok(state.duties.owed.remove(&entry_id)))?;
            }
        }
        for entry_id in asked.into_iter().filter(|asked| newest.is_some_and(|newest| *asked > newest)) {
            let replies = reader.notes.all::<CouncilReply>(&index::replies(entry_id)).await?;
            if replies.iter().any(|(_, reply)| reply.entry_id.is_none_or(|seq| seq > received)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The message that keeps the model at the replies it owes. A request whose reminders are used up is given up.
    fn remind(&self, state: &mut State, desk: &mut Desk<'_>) -> Option<Custom> {
        for (entry_id, _) in state.duties.owed.extract_if(.., |_, reminders| *reminders >= REMINDERS) {
            let (state, reason) = (ReplyState::Unavailable, format!("it gave no reply after {REMINDERS} reminders"));
            self.tell_group(desk, Letter::GaveUp { entry_id, state, reason });
        }
        state.duties.owed.values_mut().for_each(|reminders| *reminders += 1);
        let owed = Vec::from_iter(state.duties.owed.keys().copied());
        (!owed.is_empty()).then(|| inbox::reminder(&owed))
    }

    fn end_duties(&self, state: &mut State, desk: &mut Desk<'_>, reason: &str) {
        for entry_id in std::mem::take(&mut state.duties.owed).into_keys() {
            self.tell_group(desk, Letter::GaveUp { entry_id, state: ReplyState::Interrupted, reason: reason.into() });
        }
        state.duties = Duties { received: state.duties.received, ..Duties::default() };
    }
}

fn is_doorbell(queued: &Queued) -> bool {
    queued.input.custom.as_ref().is_some_and(|custom| custom.name == DOORBELL)
}

fn to_message(custom: Custom) -> SendMessage {
    SendMessage { custom: Some(custom), ..SendMessage::default() }
}

#[async_trait]
impl Extension for Member {
    async fn wake(&self) -> Result<(), Fault> {
        let notes = self.thread.notes(Table::Council);
        let (duties, pings, is_new, ()) = tokio::try_join!(
            notes.get(DUTIES_KEY),
            notes.all::<Ping>(INBOX_PREFIX),
            self.outbox.resume(),
            self.team.load(notes)
        )?;
        let pings = pings.into_iter().map(|(seq, ping)| Ok((index::parse_id(&seq)?, ping)));
        let inbox = Inbox { pings: pings.collect::<Result<_, Fault>>()? };
        *self.state.lock() = State { inbox, duties: duties.unwrap_or_default(), ..State::default() };
        if is_new {
            let _ = timeout(TELL_GROUP, self.outbox.emptied()).await;
        }
        Ok(())
    }

    async fn recover(&self) -> Result<(), Fault> {
        self.change(|state, desk| {
            match desk.outermost() {
                // It is about to be ended without a word to the extensions.
                Some(open) if open.interrupted || open.start.pathway != DEFAULT_PATHWAY => {
                    self.end_duties(state, desk, "its invocation was cancelled");
                    self.ring(state, desk);
                }
                Some(open) if state.duties.hops > 0 => state.was_rung = Some(open.start.invocation_id.clone()),
                _ => {}
            }
            Ok(())
        })
    }

    async fn equip(&self, invocation: &Invocation, agent: &mut Definition) -> Result<(), Halt> {
        if invocation.step(|steps| steps.open().prompt.as_ref().is_some_and(is_doorbell))? {
            self.state.lock().was_rung = Some(invocation.id().to_owned());
        }
        // First, so that the agent's own hooks find pings as messages like any other.
        agent.hooks.insert(0, self.myself());
        Ok(())
    }

    async fn before_ending(&self, invocation: &Invocation) {
        if invocation.is_nested() {
            return;
        }
        let _ = self.change(|state, desk| {
            let id = Some(invocation.id().to_owned());
            let is_deaf = state.was_rung == id && state.has_read != id;
            let account = desk.open(invocation.id())?.account.clone();
            // Its token may be gone for good, and then these pings would stand in the way of all others.
            let is_unpaid = is_deaf && account.is_some() && !invocation.is_cancelled();
            if is_deaf {
                let required = state.inbox.pings.values().filter(|ping| ping.reply_required && ping.account == account);
                state.duties.owed.extend(required.map(|ping| (ping.entry_id, 0)));
            }
            for (seq, _) in state.inbox.pings.extract_if(.., |_, ping| is_unpaid && ping.account == account) {
                desk.note(notes::remove(Table::Council, index::key(INBOX_PREFIX, seq)));
            }
            let how = if invocation.is_cancelled() { "its invocation was cancelled" } else { "its invocation failed" };
            self.end_duties(state, desk, how);
            // Otherwise another doorbell would fail the same way, for ever. The pings wait for whatever runs next.
            if !is_deaf || is_unpaid {
                self.ring(state, desk);
            }
            Ok(())
        });
    }

    fn on_cancel(&self) -> Option<BoxFuture<'static, Result<(), Fault>>> {
        let member = self.myself();
        let stopping = self.team.begin_stop()?;
        Some(Box::pin(async move { member.stop_team(stopping).await }))
    }

    async fn close(&self, _deleted: bool) {
        if let Some(stopping) = self.team.begin_stop()
            && let Err(fault) = self.stop_team(stopping).await
        {
            tracing::debug!(thread = self.thread.id(), %fault, "its team will stop when it next wakes");
        }
        let _ = self.thread.atomically(|desk| {
            self.tell_group(desk, Letter::Leave);
            Ok(())
        });
        let _ = timeout(TELL_GROUP, self.outbox.emptied()).await;
    }
}

#[async_trait]
impl Hooks for Member {
    async fn transform_context(&self, invocation: &Invocation, messages: &mut Vec<ContextMessage>) -> Result<(), Halt> {
        if !invocation.is_nested() {
            let is_rung = matches!(messages.last(), Some(ContextMessage::Custom(last)) if last.name == DOORBELL);
            messages.extend(self.show(invocation, is_rung)?.map(|shown| ContextMessage::Custom(Arc::new(shown))));
        }
        self.convert_to_llm(invocation, messages).await
    }

    async fn convert_to_llm(&self, _: &Invocation, messages: &mut Vec<ContextMessage>) -> Result<(), Halt> {
        messages.retain_mut(|message| {
            let ContextMessage::Custom(custom) = message else { return true };
            let is_doorbell = custom.name == DOORBELL;
            if let Some(words) = inbox::words(custom) {
                *message = Message::user(words).into();
            }
            !is_doorbell
        });
        Ok(())
    }

    async fn before_stop(&self, invocation: &Invocation) -> Result<Option<SendMessage>, Halt> {
        while !invocation.is_nested() && !self.state.lock().duties.owed.is_empty() {
            let head = self.thread.committed().await?;
            let awaits_peer = match self.review().await {
                Err(fault) if fault.code.is_transient() => {
                    sleep(RETRY).await;
                    continue;
                }
                // The group's log was deleted, and its requests with it.
                Err(fault) if fault.code == Code::Gone => break,
                reviewed => reviewed?,
            };
            if invocation.step(|steps| steps.has_another_turn())? {
                break;
            }
            let next = self.change(|state, desk| {
                let has_news =
                    !state.duties.owed.is_empty() && state.inbox.pings.values().any(|ping| inbox::is_answer(ping));
                Ok(match (has_news, awaits_peer) {
                    (true, _) => Some(Some(inbox::doorbell())),
                    (_, true) => None,
                    _ => Some(self.remind(state, desk)),
                })
            })?;
            match next {
                Some(message) => return Ok(message.map(to_message)),
                // A ping or a user's message would be an entry. The deadline of what is owed is none.
                None => {
                    drop(timeout(Duration::from_secs(5), self.thread.journal().wait_past(self.thread.id(), head)).await)
                }
            }
        }
        Ok(None)
    }
}
