//! The node's side of one connection.

use std::sync::Arc;
use std::time::Duration;

use fascicle_quic::Turn;
use fascicle_wire::frame::{Answer, Call, Decoder, Frame, Head, Hello, ToNode, Welcome};
use fascicle_wire::{Code, Fault};
use tokio::sync::{Semaphore, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::appends::Appends;
use super::mailbox::{Event, Mailbox, Ticket};
use super::subscriptions::Subscriptions;
use super::{Context, call};
use crate::Caller;

const HELLO_WITHIN: Duration = Duration::from_secs(20);
const MAX_HELLO_BYTES: usize = 8 << 10;
/// What a frame may hold beside its body.
const MAX_HEAD_BYTES: usize = 65 << 10;
/// Past this weight of unanswered requests, a connection is not read.
const MAX_UNANSWERED_BYTES: usize = 16 << 20;
/// What a request weighs beside its body.
const REQUEST_WEIGHT_BYTES: usize = 512;
/// More calls at once are refused as busy.
const MAX_CALLS: usize = 256;

pub(super) struct Session {
    context: Arc<Context>,
    /// Made at the first turn, which brings the waker.
    mailbox: Option<Mailbox>,
    hello: Option<oneshot::Sender<String>>,
    token: Arc<str>,
    caller: Option<Caller>,
    appends: Appends,
    subscriptions: Subscriptions,
    calls: Arc<Semaphore>,
    unanswered_bytes: usize,
    /// Ends the session's tasks with it.
    alive: DropGuard,
}

impl Session {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            mailbox: None,
            hello: None,
            token: Arc::default(),
            caller: None,
            appends: Appends::new(0),
            subscriptions: Subscriptions::default(),
            calls: Arc::new(Semaphore::new(MAX_CALLS)),
            unanswered_bytes: 0,
            alive: CancellationToken::new().drop_guard(),
        }
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.context.runtime.spawn(self.alive.token().clone().run_until_cancelled_owned(task));
    }

    fn start(&mut self, mailbox: Mailbox) -> Mailbox {
        let (hello, token) = oneshot::channel();
        (self.hello, self.mailbox) = (Some(hello), Some(mailbox.clone()));
        let (context, events) = (self.context.clone(), mailbox.clone());
        self.spawn(async move {
            let Err(fault) = attend(&context, &events, token).await;
            events.event(Event::Fatal(fault));
        });
        mailbox
    }

    fn greet(&mut self, input: &mut Decoder) -> Result<(), Fault> {
        let Some(frame) = input.next(MAX_HELLO_BYTES)? else { return Ok(()) };
        let (ToNode::Hello(Hello { token, producer }), Some(hello)) = (ToNode::decode(&frame)?, self.hello.take())
        else {
            return Err(Fault::new(Code::Unauthorized, "the first frame must be Hello, with a token"));
        };
        (self.token, self.appends) = (token.as_str().into(), Appends::new(producer));
        let _ = hello.send(token);
        Ok(())
    }

    fn read(&mut self, input: &mut Decoder, mailbox: &Mailbox) -> Result<(), Fault> {
        let max_bytes = self.context.service.limits().request_bytes + MAX_HEAD_BYTES;
        let mut now_ms = None;
        while self.unanswered_bytes < MAX_UNANSWERED_BYTES
            && let Some(frame) = input.next(max_bytes)?
        {
            self.request(frame, mailbox, *now_ms.get_or_insert_with(crate::now_ms))?;
        }
        Ok(())
    }

    fn request(&mut self, frame: Frame, mailbox: &Mailbox, now_ms: u64) -> Result<(), Fault> {
        let (head, body) = (ToNode::decode(&frame)?, frame.into_body());
        let caller = self.caller.as_ref().expect("requests are read only from a known caller");
        let weight_bytes = REQUEST_WEIGHT_BYTES + body.len();
        let mut ticket = |id| {
            self.unanswered_bytes += weight_bytes;
            Ticket { id, weight_bytes, mailbox: mailbox.clone() }
        };
        match head {
            ToNode::Append(head) => {
                let ticket = ticket(head.id);
                self.appends.receive(&self.context, caller, head, body, ticket, now_ms);
            }
            ToNode::Subscribe(head) => {
                let id = head.id;
                if let Err(fault) = self.subscriptions.open(&self.context, caller, mailbox, head) {
                    ticket(id).fail(fault);
                }
            }
            ToNode::Attach(head) => {
                if let Err(fault) = self.subscriptions.attach(&self.context, caller, head.id) {
                    self.subscriptions.close(head.id);
                    ticket(head.id).fail(fault);
                }
            }
            ToNode::Credit(head) => self.subscriptions.credit(head.id, head.bytes),
            ToNode::Unsubscribe(head) => self.subscriptions.close(head.id),
            ToNode::Call(head) => {
                let ticket = ticket(head.id);
                self.call(head, body, ticket);
            }
            ToNode::Hello(_) => return Err(Fault::bad_request("Hello came twice")),
        }
        Ok(())
    }

    fn call(&self, head: Call, body: bytes::Bytes, ticket: Ticket) {
        let Ok(permit) = self.calls.clone().try_acquire_owned() else {
            return ticket
                .fail(Fault::new(Code::Busy, format_args!("{MAX_CALLS} calls are under way on this connection")));
        };
        let (router, token, mailbox) = (self.context.router.clone(), self.token.clone(), ticket.mailbox.clone());
        self.spawn(async move {
            let id = ticket.id;
            match call::call(router, &token, head, body).await {
                Ok((status, body)) => ticket.answer(&Answer { id, status }, &body),
                Err(fault) => ticket.fail(fault),
            }
            // An answer can be far larger than its request, so the call counts until the answer has left.
            mailbox.post(|mail| mail.permits.push(permit));
        });
    }
}

impl fascicle_quic::Session for Session {
    fn turn(&mut self, turn: Turn<'_>) -> Result<(), Fault> {
        let mailbox = self.mailbox.clone().unwrap_or_else(|| self.start(Mailbox::new(turn.waker.clone())));
        let events = mailbox.open(|mail| {
            if turn.room > 0 {
                turn.output.append(&mut std::mem::take(&mut mail.frames));
                self.unanswered_bytes -= std::mem::take(&mut mail.answered_bytes);
                mail.permits.clear();
            }
            self.subscriptions.ready.extend(mail.ready.drain(..));
            std::mem::take(&mut mail.events)
        });
        for event in events {
            match event {
                Event::Authenticated(caller) => self.caller = Some(caller),
                Event::Found(thread, info) => self.appends.found(&self.context, thread, info),
                Event::Fatal(fault) => return Err(fault),
            }
        }
        if self.caller.is_some() {
            self.read(turn.input, &mailbox)?;
        } else if self.hello.is_some() {
            self.greet(turn.input)?;
        }
        self.subscriptions.write(turn.output, turn.room);
        if turn.room > 0 && !self.subscriptions.ready.is_empty() {
            turn.waker.wake_by_ref();
        }
        Ok(())
    }

    fn wants_input(&self) -> bool {
        if self.caller.is_some() { self.unanswered_bytes < MAX_UNANSWERED_BYTES } else { self.hello.is_some() }
    }

    fn is_trusted(&self) -> bool {
        self.caller.is_some()
    }
}

/// Checks a connection's token, then keeps its client told of the members for as long as the token holds.
async fn attend(
    context: &Context,
    mailbox: &Mailbox,
    token: oneshot::Receiver<String>,
) -> Result<std::convert::Infallible, Fault> {
    let Ok(Ok(token)) = tokio::time::timeout(HELLO_WITHIN, token).await else {
        return Err(Fault::unavailable(format_args!("no Hello within {} s", HELLO_WITHIN.as_secs())));
    };
    let caller = Box::pin(context.service.authenticate(&token)).await?;
    mailbox.event(Event::Authenticated(caller.clone()));
    let mut addresses = context.service.log().client_addresses();
    loop {
        let members = addresses.borrow_and_update().clone();
        mailbox.post(|mail| Welcome { members }.write(&mut mail.frames, &[]));
        tokio::select! {
            fault = caller.ended() => return Err(fault),
            Ok(()) = addresses.changed() => {}
        }
    }
}
