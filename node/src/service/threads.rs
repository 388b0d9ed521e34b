//! Creating, listing and controlling threads.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use fascicle_actors::council::log_id;
use fascicle_actors::{Control, Outcome};
use fascicle_wire::api::{Accepted, CreateThread, Scope, SendMessage, ThreadInfo, ThreadList};
use fascicle_wire::journal::{Action, Receipt, RequestId, Write, Written};
use fascicle_wire::payload::ThreadEnd;
use fascicle_wire::{Batch, Code, Fault, Payload};
use serde::{Deserialize, Serialize};

use super::{Operation, Service, owner};
use crate::{Caller, meta, now_ms};

/// A wait for an idle thread is cut into rounds, so that no call between nodes stays open for long.
const IDLE_ROUND: Duration = Duration::from_secs(2);

impl Service {
    /// Returns the thread's id. With a `name` that its agent already has, that is the id of the existing thread.
    pub async fn create_thread(
        &self,
        caller: &Caller,
        wish: &CreateThread,
        request: Option<RequestId>,
    ) -> Result<String, Fault> {
        self.check_create(caller, wish)?;
        self.limits().check_depth(wish)?;
        self.create_for(caller, wish, request).await
    }

    /// [`Self::create_thread`], for a wish of the node's own making, once it has checked the caller.
    pub(crate) async fn create_for(
        &self,
        caller: &Caller,
        wish: &CreateThread,
        request: Option<RequestId>,
    ) -> Result<String, Fault> {
        if let Some(agent) = &wish.agent {
            self.agent(agent).await?;
        }
        if let Some(group) = &wish.group
            && self.log().thread(&log_id(group)).await.is_err_and(|fault| fault.code == Code::Gone)
        {
            return Err(Fault::new(Code::Gone, format_args!("the group {group:?} was deleted; choose another name")));
        }
        let id = wish.id.clone().unwrap_or_else(|| {
            let route = match (&wish.name, &request) {
                (Some(name), _) => Some(format!("{}/{name}", wish.agent.as_deref().unwrap_or_default())),
                (None, Some(RequestId::Key { key, .. })) => Some(key.clone()),
                (None, _) => None,
            };
            self.log().mint_id(route.map(|route| self.log().shard_for(route.as_bytes())))
        });
        let mut write = self.actors().create(id.clone(), wish, &caller.token().id)?;
        if let Action::Create(spec) = &mut write.action {
            // Beside an id a name is only a label, since the thread that has the name may be in another shard.
            spec.name_is_key &= wish.id.is_none();
        }
        if write.batch.bytes().len() > self.limits().entry_bytes {
            let message = format_args!("context is past the entry limit of {} bytes", self.limits().entry_bytes);
            return Err(Fault::new(Code::TooLarge, message));
        }
        let has_alarm = !write.notes.is_empty();
        if let Some(existing) = self.write(write, request).await?.existing {
            return Ok(existing);
        }
        self.metrics().threads_created.fetch_add(1, Relaxed);
        if has_alarm {
            self.on_owner(self.log().shard_of(&id), Wake(id.clone())).await?;
        }
        Ok(id)
    }

    pub async fn thread(&self, id: &str) -> Result<ThreadInfo, Fault> {
        self.check_length("the thread's id", id)?;
        owner::patiently(false, || self.log().thread(id)).await
    }

    /// The threads that `caller` may read, in the order of their ids.
    pub async fn threads(&self, caller: &Caller, after: Option<&str>, limit: usize) -> Result<ThreadList, Fault> {
        caller.has(Scope::Read)?;
        self.check_length("after", after.unwrap_or_default())?;
        if !caller.is_confined() {
            return self.log().threads(after, limit).await;
        }
        let mut list = ThreadList::default();
        for id in caller.token().threads.iter().flatten().filter(|id| Some(id.as_str()) > after) {
            match self.log().thread(id).await {
                Ok(_) if list.threads.len() == limit => return Ok(ThreadList { has_more: true, ..list }),
                Ok(thread) => list.threads.push(thread),
                Err(fault) if matches!(fault.code, Code::NotFound | Code::Gone) => {}
                Err(fault) => return Err(fault),
            }
            list.next_cursor = Some(id.clone());
        }
        Ok(list)
    }

    /// Gives a message to a thread's agent.
    pub async fn send(
        &self,
        caller: &Caller,
        thread: &str,
        message: SendMessage,
        request: Option<RequestId>,
    ) -> Result<Accepted, Fault> {
        match self.control(caller, thread, Control::Send(message), request).await? {
            Outcome::Accepted(accepted) => Ok(accepted),
            _ => Err(Fault::internal("a message was taken without an invocation")),
        }
    }

    /// Does to a thread anything that its actor can, if `caller` may.
    pub async fn control(
        &self,
        caller: &Caller,
        thread: &str,
        control: Control,
        request: Option<RequestId>,
    ) -> Result<Outcome, Fault> {
        authorise(caller, thread, &control)?;
        self.check_length("the thread's id", thread)?;
        self.control_for(caller, thread, control, request).await
    }

    /// [`Self::control`], once the caller has been checked. What it starts is still on the caller's account.
    pub(crate) async fn control_for(
        &self,
        caller: &Caller,
        thread: &str,
        control: Control,
        request: Option<RequestId>,
    ) -> Result<Outcome, Fault> {
        self.limits().check_depth(&control)?;
        match control {
            Control::Delete => self.delete(thread, request).await,
            Control::Close => self.close(thread, request).await,
            Control::WaitIdle => loop {
                if let Some(outcome) = self.tell_actor(thread, Control::WaitIdle, None).await? {
                    return Ok(outcome);
                }
            },
            Control::Send(_) | Control::Enqueue(_) | Control::Continue | Control::Revise(_) => {
                let outcome = self.metered(caller, thread, control, request).await?;
                self.metrics().messages.fetch_add(1, Relaxed);
                Ok(outcome)
            }
            control => self.ask_actor(thread, control, request).await,
        }
    }

    /// Passes on a request that starts work, and names the caller's account in it.
    async fn metered(
        &self,
        caller: &Caller,
        thread: &str,
        mut control: Control,
        request: Option<RequestId>,
    ) -> Result<Outcome, Fault> {
        match control.message_mut() {
            Some(message) => message.account = caller.account(),
            None if caller.account().is_none() => {}
            None => {
                return Err(Fault::new(Code::Forbidden, "a token with a spend limit starts work only by a message"));
            }
        }
        match (self.ledger().check(caller.token()).await, &request) {
            // The first answer is due even if the budget has run out since.
            (Err(_), Some(request)) if self.log().recall(thread, request).await?.is_some() => {}
            (checked, _) => checked?,
        }
        self.ask_actor(thread, control, request).await
    }

    pub(super) async fn ask_actor(
        &self,
        thread: &str,
        control: Control,
        request: Option<RequestId>,
    ) -> Result<Outcome, Fault> {
        self.tell_actor(thread, control, request).await?.ok_or_else(|| Fault::internal("the thread gave no answer"))
    }

    async fn tell_actor(
        &self,
        thread: &str,
        mut control: Control,
        request: Option<RequestId>,
    ) -> Result<Option<Outcome>, Fault> {
        let account = control.message_mut().and_then(|message| message.account.take());
        let controlled = Controlled { thread: thread.to_owned(), control, account, request };
        self.on_owner(self.log().shard_of(thread), controlled).await
    }

    async fn close(&self, thread: &str, request: Option<RequestId>) -> Result<Outcome, Fault> {
        if has_actor(&self.thread(thread).await?) {
            return self.ask_actor(thread, Control::Close, request).await;
        }
        let batch = Batch::encode([&Payload::ThreadEnd(ThreadEnd::default()).into()], now_ms())?;
        // A thread with an idle limit is woken by each new owner for as long as it has this note.
        let notes = vec![fascicle_actors::busy_note(false)];
        let write = Write { thread: thread.to_owned(), action: Action::Close, batch, notes, ..Write::default() };
        Ok(Outcome::Done { seq: self.write(write, request).await?.seq })
    }

    async fn delete(&self, thread: &str, request: Option<RequestId>) -> Result<Outcome, Fault> {
        // A thread's receipts go with it, so this one is kept in the metadata, and first.
        let earlier = meta::recall::<u64>(self.log(), request.as_ref()).await?;
        let info = match (self.thread(thread).await, earlier) {
            (Err(fault), Some(seq)) if fault.code == Code::Gone => return Ok(Outcome::Done { seq }),
            (info, _) => info?,
        };
        let seq = match &request {
            Some(_) => meta::write_once(self.log(), request.as_ref(), Vec::new(), info.seq).await?,
            None => info.seq,
        };
        let deleted = if has_actor(&info) {
            self.ask_actor(thread, Control::Delete, None).await.map(drop)
        } else {
            self.write(Write { thread: info.id, action: Action::Delete, ..Write::default() }, None).await.map(drop)
        };
        match deleted {
            Err(fault) if fault.code != Code::Gone => Err(fault),
            _ => Ok(Outcome::Done { seq }),
        }
    }

    /// A write that needs no actor.
    async fn write(&self, mut write: Write, request: Option<RequestId>) -> Result<Written, Fault> {
        let entries = write.batch.count();
        write.receipts.extend(request.map(|request| Receipt { request, entries, answer: Bytes::new() }));
        owner::patiently(!write.receipts.is_empty(), || self.actors().journal().write(write.clone())).await
    }

    fn check_create(&self, caller: &Caller, wish: &CreateThread) -> Result<(), Fault> {
        caller.has(Scope::Send)?;
        if caller.is_confined() {
            let id = wish.id.as_ref().filter(|_| wish.group.is_none()).ok_or_else(|| {
                Fault::new(Code::Forbidden, "this token creates only a thread whose id it names, in no group")
            })?;
            caller.may_send(id)?;
            wish.agent.iter().try_for_each(|agent| caller.may_use_agent(agent))?;
        }
        for (field, text) in [("id", &wish.id), ("name", &wish.name), ("group", &wish.group)] {
            let Some(text) = text else { continue };
            self.check_length(field, text)?;
            // A URL cannot carry these: its dot segments are resolved before it is sent.
            if matches!(text.trim(), "" | "." | "..") || text.contains(char::is_control) {
                let message = format_args!("{field} cannot be blank, be only dots, or hold a control character");
                return Err(Fault::bad_request(message));
            }
        }
        if wish.context.as_ref().is_some_and(|context| !context.as_str().starts_with('{')) {
            return Err(Fault::bad_request("context must be a JSON object"));
        }
        Ok(())
    }

    pub(crate) fn check_length(&self, what: &str, text: &str) -> Result<(), Fault> {
        let limit = self.limits().thread_id_bytes;
        if text.len() > limit {
            return Err(Fault::new(Code::TooLarge, format_args!("{what} is past the limit of {limit} bytes")));
        }
        Ok(())
    }
}

fn has_actor(thread: &ThreadInfo) -> bool {
    thread.agent.is_some() || thread.coalesce_ms > 0
}

fn authorise(caller: &Caller, thread: &str, control: &Control) -> Result<(), Fault> {
    let scope = match control {
        Control::State | Control::Messages | Control::WaitIdle => Scope::Read,
        Control::Send(_) | Control::Enqueue(_) | Control::Continue => Scope::Send,
        Control::Import(_) | Control::Revise(_) => Scope::Send,
        Control::Cancel(_) | Control::Hold | Control::Release | Control::Reset | Control::ClearQueues(_) => Scope::Send,
        Control::Close | Control::Abandon | Control::Disconnect => Scope::Send,
        // Settings choose the prompt and the model, which are the operator's.
        Control::Settings(_) | Control::Delete => Scope::Admin,
    };
    caller.may_on(scope, thread)?;
    if matches!(control, Control::State | Control::Messages) { caller.may_see_internals() } else { Ok(()) }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Controlled {
    thread: String,
    control: Control,
    /// That of the control's message, whose JSON form has no place for it.
    account: Option<String>,
    request: Option<RequestId>,
}

impl Operation for Controlled {
    const SERVICE: u8 = 0x11;
    /// `None` when a round of waiting has passed.
    type Output = Option<Outcome>;

    async fn perform(mut self, service: &Service) -> Result<Self::Output, Fault> {
        if let Some(message) = self.control.message_mut() {
            message.account = self.account;
        }
        let is_wait = matches!(self.control, Control::WaitIdle);
        let outcome = service.actors().control(&self.thread, self.control, self.request);
        if is_wait { tokio::time::timeout(IDLE_ROUND, outcome).await.ok().transpose() } else { outcome.await.map(Some) }
    }

    fn is_repeatable(&self) -> bool {
        self.request.is_some()
            || matches!(self.control, Control::State | Control::Messages | Control::WaitIdle)
            || matches!(self.control, Control::Disconnect | Control::Delete)
    }
}

/// Starts the idle limit of a new thread, and enrols it in its group.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Wake(String);

impl Operation for Wake {
    const SERVICE: u8 = 0x12;
    type Output = ();

    async fn perform(self, service: &Service) -> Result<(), Fault> {
        service.actors().wake(&self.0).await.map(drop)
    }

    fn is_repeatable(&self) -> bool {
        true
    }
}
