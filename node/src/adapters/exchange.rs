//! From a chat to the invocation that answers it.

use std::time::Duration;

use fascicle_actors::{Cancel, Control, Outcome, Revision};
use fascicle_wire::api::{Accepted, CreateThread, ThreadInfo};
use fascicle_wire::journal::RequestId;
use fascicle_wire::payload::Overrides;
use fascicle_wire::{Code, Fault, Projection, Run};

use super::chat::{Chat, hash};
use super::plan::{Plan, Planner};
use super::recent::Recent;
use crate::feed::Reader;
use crate::{Caller, Service};

/// Each round cancels one invocation. More than this many means that other requests keep starting new ones.
const MAX_ROUNDS: usize = 16;
const RECOVERY_WAIT: Duration = Duration::from_secs(1);

/// A caller's hold on an agent's thread. Having one shows that the caller may read it.
#[derive(Clone)]
pub struct Exchange {
    pub service: Service,
    pub caller: Caller,
    pub thread: String,
}

impl Exchange {
    /// The thread with the client's own id, which is created if need be.
    pub async fn named(service: Service, caller: Caller, agent: &str, thread: String) -> Result<Self, Fault> {
        caller.may_send(&thread)?;
        let exchange = Self::reading(service, caller, thread)?;
        if exchange.find(agent).await?.is_none() {
            let wish =
                CreateThread { id: Some(exchange.thread.clone()), agent: Some(agent.into()), ..Default::default() };
            match exchange.service.create_thread(&exchange.caller, &wish, None).await {
                Err(fault) if fault.code == Code::Conflict => drop(exchange.find(agent).await?),
                created => drop(created?),
            }
        }
        Ok(exchange)
    }

    /// A new thread, or the one that `request` made before. It is the caller's, whatever threads its token names.
    pub async fn fresh(
        service: Service,
        caller: Caller,
        agent: &str,
        request: Option<RequestId>,
    ) -> Result<Self, Fault> {
        caller.may_use_agent(agent)?;
        let wish = CreateThread { agent: Some(agent.into()), ..CreateThread::default() };
        let thread = service.create_for(&caller, &wish, request).await?;
        Ok(Self { service, caller, thread })
    }

    pub fn reading(service: Service, caller: Caller, thread: String) -> Result<Self, Fault> {
        caller.may_read(&thread)?;
        Ok(Self { service, caller, thread })
    }

    /// `None` if the thread does not exist yet.
    pub async fn find(&self, agent: &str) -> Result<Option<ThreadInfo>, Fault> {
        match self.service.thread(&self.thread).await {
            Ok(thread) if thread.agent.as_deref() == Some(agent) => Ok(Some(thread)),
            Ok(_) => Err(Fault::new(Code::Conflict, format_args!("the thread {} is not {agent}'s", self.thread))),
            Err(fault) if fault.code == Code::NotFound => Ok(None),
            Err(fault) => Err(fault),
        }
    }

    /// Brings the thread into line with `chat`. With a `request` that came before, it gives the earlier invocation.
    pub async fn submit(&self, chat: &Chat, request: Option<RequestId>) -> Result<Accepted, Fault> {
        let token = self.caller.token();
        if chat.overrides != Overrides::default() && (token.conversation_only || token.threads.is_some()) {
            let message = "a token for an end user cannot send system messages, context or sampling settings";
            return Err(Fault::new(Code::Forbidden, message));
        }
        if let Some(request) = &request
            && let Some(earlier) = self.service.log().recall(&self.thread, request).await?
        {
            self.await_recovery().await?;
            return serde_json::from_slice(&earlier.repeated.unwrap_or_default()).map_err(Fault::internal);
        }
        let mut planner = Planner::new(chat);
        for _ in 0..MAX_ROUNDS {
            let thread = self.service.thread(&self.thread).await?;
            let (plan, newest) = self.plan(&mut planner, &thread).await?;
            let (forget_from, import_from) = match plan {
                Plan::Replay { invocation, seq } => {
                    return self.await_recovery().await.map(|()| Accepted { invocation_id: invocation, seq });
                }
                Plan::Cancel(invocation) => {
                    self.cancel(invocation, "a newer request took its place").await?;
                    continue;
                }
                Plan::Send { forget_from, import_from } => (forget_from.filter(|_| thread.seq > 1), import_from),
            };
            // Two copies of one request may both have planned this. The key lets only one of them through.
            let request = request.or_else(|| Some(key(&(chat.id.as_ref()?, &planner.message.after, newest))));
            let revision = Revision {
                forget_from,
                overrides: (chat.overrides != Overrides::default()).then(|| chat.overrides.clone().into()),
                client: Some(planner.message.into()),
                ..Revision::answering(&chat.messages[import_from..]).expect("a tidy chat ends with the user's message")
            };
            return match self.control(Control::Revise(revision.into()), request).await? {
                Outcome::Accepted(accepted) => Ok(accepted),
                _ => Err(Fault::internal("a message was taken without an invocation")),
            };
        }
        Err(Fault::new(Code::Conflict, "other requests keep changing the thread; retry"))
    }

    /// It comes with a `seq` that stays the same until the thread gets another message or loses its last.
    async fn plan(&self, planner: &mut Planner<'_>, thread: &ThreadInfo) -> Result<(Plan, u64), Fault> {
        let (mut recent, mut newest) = (Recent::new(self.service.log(), thread), None);
        planner.restart();
        while let Some(input) = recent.next().await? {
            let newest = *newest.get_or_insert(input.seq);
            if let Some(plan) = planner.see(&input) {
                return Ok((plan, newest));
            }
        }
        Ok((planner.finish(), newest.unwrap_or(thread.seq)))
    }

    /// Call it before a replay. A client that comes back after a failover arrives just as the new owner is about to
    /// discard the unfinished answer. So if the log ends in a delta, this waits a little for the entry after it.
    pub async fn await_recovery(&self) -> Result<(), Fault> {
        let head = self.service.thread(&self.thread).await?.seq;
        let mut reader = Reader::open(self.service.log(), &self.thread, head - 1, Projection::default(), true).await?;
        let last = reader.next_runs().await.transpose()?.unwrap_or_default();
        if reader.cursor() == head && last.iter().flat_map(Run::iter).any(|(_, record)| record.is_delta()) {
            tokio::time::timeout(RECOVERY_WAIT, reader.next_runs()).await.ok();
        }
        Ok(())
    }

    pub async fn cancel(&self, invocation: String, reason: &str) -> Result<(), Fault> {
        let cancel = Control::Cancel(Cancel { invocation_id: Some(invocation), reason: Some(reason.into()) });
        self.control(cancel, None).await.map(drop)
    }

    async fn control(&self, control: Control, request: Option<RequestId>) -> Result<Outcome, Fault> {
        self.service.control_for(&self.caller, &self.thread, control, request).await
    }
}

/// An idempotency key that is made of the request itself, and so never conflicts.
pub fn key(request: &impl serde::Serialize) -> RequestId {
    let hash = hash(request);
    RequestId::Key { key: format!("chat-{hash:032x}"), hash }
}
