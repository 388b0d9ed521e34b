//! One connection's appends. They go to the log in the order in which they came, with no task for any of them.

use bytes::Bytes;
use fascicle_wire::api::ThreadInfo;
use fascicle_wire::frame::{Append, Appended};
use fascicle_wire::journal::RequestId;
use fascicle_wire::{Batch, Fault};
use foldhash::HashMap;
use smallvec::SmallVec;

use super::Context;
use super::mailbox::{Event, Ticket};
use crate::Caller;
use crate::service::Intake;

/// Past this many, a connection forgets the threads that it has looked up.
const MAX_KNOWN_THREADS: usize = 8192;

struct Admitted {
    ticket: Ticket,
    batch: Batch,
    request: RequestId,
}

enum Thread {
    Known(Intake),
    Sought(Vec<Admitted>),
}

pub(super) struct Appends {
    producer: u128,
    /// A minted id fits inline, which spares each append a cache miss.
    threads: HashMap<SmallVec<[u8; 24]>, Thread>,
}

impl Appends {
    pub fn new(producer: u128) -> Self {
        Self { producer, threads: HashMap::default() }
    }

    pub fn receive(
        &mut self,
        context: &Context,
        caller: &Caller,
        head: Append,
        body: Bytes,
        ticket: Ticket,
        now_ms: u64,
    ) {
        let Append { id, follows, floor, thread } = head;
        let batch = match caller
            .may_send(&thread)
            .and_then(|()| caller.count_request().map_err(|(fault, _)| fault))
            .and_then(|()| context.service.limits().admit(&body, now_ms))
        {
            Ok(batch) => batch,
            Err(fault) => return ticket.fail(fault),
        };
        let append =
            Admitted { ticket, batch, request: RequestId::Producer { producer: self.producer, id, follows, floor } };
        match self.threads.get_mut(thread.as_bytes()) {
            Some(Thread::Known(intake)) => submit(context, thread, *intake, append),
            Some(Thread::Sought(waiting)) => waiting.push(append),
            None => {
                if self.threads.len() >= MAX_KNOWN_THREADS {
                    self.threads.retain(|_, thread| matches!(thread, Thread::Sought(_)));
                }
                let (log, mailbox) = (context.service.log().clone(), append.ticket.mailbox.clone());
                self.threads.insert(thread.as_bytes().into(), Thread::Sought(vec![append]));
                context.runtime.spawn(async move {
                    let info = log.thread(&thread).await;
                    mailbox.event(Event::Found(thread, info));
                });
            }
        }
    }

    pub fn found(&mut self, context: &Context, thread: String, info: Result<ThreadInfo, Fault>) {
        let Some(Thread::Sought(waiting)) = self.threads.remove(thread.as_bytes()) else { return };
        match info.map(|info| Intake::of(&info)) {
            Ok(intake) => {
                waiting.into_iter().for_each(|append| submit(context, thread.clone(), intake, append));
                self.threads.insert(thread.as_bytes().into(), Thread::Known(intake));
            }
            Err(fault) => waiting.into_iter().for_each(|append| append.ticket.fail(fault.clone())),
        }
    }
}

fn submit(context: &Context, thread: String, intake: Intake, Admitted { ticket, batch, request }: Admitted) {
    context.service.append(thread, intake, batch, Some(request), move |result| match result {
        Ok(seq) => {
            let id = ticket.id;
            ticket.answer(&Appended { id, seq }, &[]);
        }
        Err(fault) => ticket.fail(fault),
    });
}
