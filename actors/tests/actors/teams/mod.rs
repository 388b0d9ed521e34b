//! The corners of subagents and Council that need a say in timing or in the journal. The end-to-end tests have the rest.
//!
//! A test acts for a member while that member's model waits in a tool.

mod delivery;
mod improve;
mod pages;
mod replies;
mod spawn;
mod subagents;

use std::sync::Arc;

use fascicle_actors::council::{Audience, Council, Draft, MemberState, MembersQuery, Seat};
use fascicle_actors::engine::scripted::{Scripted, calls, says};
use fascicle_actors::engine::{Price, Usage};
use fascicle_actors::{Control, Definition, Invocation, Outcome};
use fascicle_wire::api::CreateThread;
use fascicle_wire::payload::{CouncilEntry, CouncilKind, ReplyState};
use fascicle_wire::{Code, Entry, Fault};
use tokio::sync::{Mutex, mpsc, oneshot};

use crate::invariants;
use crate::rig::{Rig, agent, soon, texts, tool, until};

const GROUP: &str = "team";

/// An agent, and by default the thread of the same name.
struct Peer {
    id: String,
    model: Scripted,
    pauses: Mutex<mpsc::UnboundedReceiver<Paused>>,
}

/// An invocation that waits in a tool until this is dropped.
struct Paused {
    invocation: Invocation,
    _resume: oneshot::Sender<()>,
}

impl Paused {
    fn seat(&self) -> Seat {
        self.invocation.seat("command").unwrap()
    }

    async fn publish(&self, draft: Draft) -> Result<CouncilEntry, Fault> {
        soon(self.seat().publish(draft)).await
    }
}

impl Peer {
    /// Its next model call will ask for the tool that waits.
    fn will_pause(&self) {
        self.model.push(calls(["pause"]).usage(Usage { cached: 1, ..Usage::default() }));
    }

    /// Its next model call will cost a dollar.
    fn will_say(&self, text: &str) {
        self.model.push(says(text).usage(Usage { input: 1_000_000, ..Usage::default() }));
    }

    async fn paused(&self) -> Paused {
        soon(self.pauses.lock().await.recv()).await.unwrap()
    }

    /// The last message of each model call so far.
    fn heard(&self) -> Vec<String> {
        self.model.requests().iter().map(|request| texts(request).pop().unwrap()).collect()
    }

    /// How often the model's latest context holds `text`.
    fn times_shown(&self, text: &str) -> usize {
        self.model.requests().last().map_or(0, |request| texts(request).concat().matches(text).count())
    }

    async fn hears(&self, text: &str) {
        until(async || self.times_shown(text) > 0).await;
    }
}

impl Rig {
    async fn empty() -> Self {
        Self::new(agent(&Scripted::default())).await
    }

    fn council(&self) -> Council {
        self.actors.council(GROUP).unwrap()
    }

    fn define(&self, name: &str, change: impl FnOnce(&mut Definition)) -> Peer {
        let price: Price = serde_json::from_str(r#"{"in": 1.0, "out": 0.0, "cached": 0.0}"#).unwrap();
        let (model, (paused, pauses)) = (Scripted::default().with_price(price), mpsc::unbounded_channel());
        let paused = Arc::new(paused);
        let pause = tool("pause", move |call| {
            let (_resume, resumed) = oneshot::channel();
            drop(paused.send(Paused { invocation: call.invocation, _resume }));
            async { Ok(resumed.await.map_or("resumed", |()| "")) }
        });
        let mut agent = Definition { name: name.into(), ..agent(&model).tool(pause) };
        change(&mut agent);
        self.agents.register(agent);
        Peer { id: name.into(), model, pauses: pauses.into() }
    }

    async fn enrol(&self, id: &str, group: Option<&str>, change: impl FnOnce(&mut Definition)) -> Peer {
        let peer = self.define(id, change);
        self.create(id, CreateThread { agent: Some(id.into()), group: group.map(Into::into), ..Default::default() })
            .await;
        self.actors.wake(id).await.unwrap();
        peer
    }

    async fn member(&self, id: &str) -> Peer {
        self.enrol(id, Some(GROUP), |_| {}).await
    }

    async fn tell(&self, thread: &str, control: Control) -> Outcome {
        soon(self.actors.control(thread, control, None)).await.unwrap()
    }

    /// Starts an invocation with a user's message.
    async fn run(&self, peer: &Peer) -> Paused {
        peer.will_pause();
        self.tell(&peer.id, Control::Send("work".into())).await;
        peer.paused().await
    }

    async fn rest(&self, thread: &str) -> Vec<Entry> {
        self.tell(thread, Control::WaitIdle).await;
        let log = self.log_of(thread).await;
        invariants::check(&log);
        log
    }

    /// As a person.
    async fn publish(&self, draft: Draft) -> Result<CouncilEntry, Fault> {
        soon(self.council().publish("ada", draft)).await
    }

    /// Waits until the member's log has `count` pings.
    async fn pinged(&self, thread: &str, count: usize) {
        let pings = async || self.log_of(thread).await.iter().filter(|e| e.kind().name() == "council:ping").count();
        until(async || pings().await >= count).await;
    }

    async fn states(&self, request: u64) -> Vec<ReplyState> {
        self.council().get(request).await.unwrap().replies.unwrap().iter().map(|reply| reply.state).collect()
    }

    async fn reaches(&self, request: u64, state: ReplyState) {
        until(async || self.states(request).await == [state]).await;
    }

    async fn roll(&self, idle: bool) -> Vec<(String, MemberState)> {
        let members = self.council().members(MembersQuery { idle, group_id: None }).await.unwrap();
        members.into_iter().map(|member| (member.session_id, member.state)).collect()
    }
}

fn note(content: &str) -> Draft {
    Draft::new(content, CouncilKind::Informational)
}

fn ping(content: &str, ids: &[&str]) -> Draft {
    let ids = ids.iter().map(|id| (*id).to_owned()).collect();
    Draft { ping: Some(Audience::Members(ids)), ..Draft::new(content, CouncilKind::Coordination) }
}

fn ask(content: &str, ids: &[&str]) -> Draft {
    Draft { reply_required: Some(true), ..ping(content, ids) }
}

fn reply(content: &str, request: u64) -> Draft {
    Draft { reply_to: Some(request), ..note(content) }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Fault>, code: Code, reason: &str) {
    let fault = result.unwrap_err();
    assert!(fault.code == code && fault.message.contains(reason), "expected {code:?} and {reason:?}: {fault:?}");
}
