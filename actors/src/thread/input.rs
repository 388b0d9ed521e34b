//! Messages: checking them, and finding their place in the queues.

use fascicle_capsule::policy::Policy;
use fascicle_wire::api::{Accepted, SendMessage};
use fascicle_wire::payload::{Attachment, AttachmentKind, InputQueued, InputWithdrawn, Mode, PathwayAbort};
use fascicle_wire::{Code, Fault, Json, MAX_LABEL_BYTES, Payload};

use super::state::Queued;
use super::{Change, Core, Phase, Thread};
use crate::{Control, DEFAULT_PATHWAY, random_id};

/// More than an entry's header and fixed fields take.
const ENTRY_OVERHEAD_BYTES: usize = 512;

impl Thread {
    /// Takes a message as a request from outside would, in one write with `change`. It has not committed yet.
    pub fn send(&self, message: SendMessage, change: Change) -> Result<Accepted, Fault> {
        let encoded = self.encode(change, None)?;
        let mut core = self.lock();
        let accepted = self.accept(&mut core, message)?;
        core.stage_encoded(encoded);
        self.advance(&mut core);
        self.settle(&mut core);
        Ok(accepted)
    }

    pub(super) fn accept(&self, core: &mut Core, message: SendMessage) -> Result<Accepted, Fault> {
        let input = self.admit(core, message)?;
        self.queue(core, input)
    }

    pub(super) fn queue(&self, core: &mut Core, mut input: InputQueued) -> Result<Accepted, Fault> {
        if input.mode == Mode::Reject && (!core.state.open.is_empty() || core.state.next().is_some()) {
            return Err(Fault::new(Code::Conflict, "the thread is busy, and the message's mode is reject"));
        }
        let running = core.running.first().map(|running| running.invocation.clone());
        let may_join = matches!(input.mode, Mode::Steer | Mode::FollowUp) && input.pathway.is_none();
        let joined = running.as_ref().filter(|running| may_join && running.takes_input() && !core.state.is_held());
        input.joins = joined.map(|_| true);
        let invocation_id = joined.map_or_else(random_id, |joined| joined.id().to_owned());
        if let (Mode::Interrupt, Some(running)) = (input.mode, &running) {
            running.stop(crate::Ending::interrupted());
        }
        let seq = core.log(Some(&invocation_id), Payload::InputQueued(input));
        Ok(Accepted { invocation_id, seq })
    }

    pub(super) fn enqueue(&self, core: &mut Core, message: SendMessage) -> Result<(), Fault> {
        let input = self.admit(core, message)?;
        if !matches!(input.mode, Mode::Steer | Mode::FollowUp) || input.pathway.is_some() {
            return Err(Fault::bad_request("only a steer or followUp message for the agent loop can wait for a run"));
        }
        let running =
            core.running.first().map(|running| running.invocation.clone()).filter(|running| running.takes_input());
        core.log(
            running.as_ref().map(|running| running.id()),
            Payload::InputQueued(InputQueued { joins: Some(true), ..input }),
        );
        Ok(())
    }

    pub(super) fn admit(&self, core: &Core, message: SendMessage) -> Result<InputQueued, Fault> {
        core.refuse_from(Phase::Closing)?;
        self.agent()?;
        let input = to_input(self, message)?;
        let (queue, options) = (&core.state.queue, self.options());
        let queued_bytes: usize = queue.iter().map(|queued| input_bytes(&queued.input)).sum();
        if queue.len() >= options.queued_inputs || queued_bytes + input_bytes(&input) > options.queued_bytes {
            let (inputs, bytes) = (options.queued_inputs, options.queued_bytes);
            let message = format_args!("the thread's queues are full: they hold {inputs} messages or {bytes} bytes");
            return Err(Fault::new(Code::Busy, message));
        }
        Ok(input)
    }
}

impl Core {
    /// Takes messages out of the queues. One that was to be an invocation of its own gets that invocation's ending.
    pub(super) fn withdraw(&mut self, is_withdrawn: impl Fn(&Queued) -> bool, reason: Option<&str>) {
        let withdrawn: Vec<_> = self.state.queue.iter().filter(|queued| is_withdrawn(queued)).cloned().collect();
        for queued in withdrawn {
            self.log_withdrawal(&queued);
            if let (false, Some(invocation_id)) = (queued.joins(), queued.invocation) {
                let ending = PathwayAbort {
                    pathway: queued.input.pathway.unwrap_or_else(|| DEFAULT_PATHWAY.into()),
                    invocation_id: invocation_id.clone(),
                    reason: reason.map(str::to_owned),
                    ..PathwayAbort::default()
                };
                self.log(Some(&invocation_id), Payload::PathwayAbort(ending));
            }
        }
    }

    pub(super) fn log_withdrawal(&mut self, queued: &Queued) {
        let withdrawn = InputWithdrawn { mode: queued.input.mode, input: Some(queued.seq) };
        self.log(queued.invocation.as_deref(), Payload::InputWithdrawn(withdrawn));
    }
}

/// Checks a message, and gives the entry that records it.
pub(crate) fn to_input(thread: &Thread, message: SendMessage) -> Result<InputQueued, Fault> {
    let SendMessage { content, attachments, mode, pathway, input, custom, max_cost_usd, account, policy } = message;
    let attachments = attachments.filter(|attachments| !attachments.is_empty());
    let pathway = pathway.filter(|pathway| pathway != DEFAULT_PATHWAY);
    let has_words = !content.trim().is_empty() || attachments.is_some();
    let problem = match &pathway {
        Some(pathway) if pathway.len() > MAX_LABEL_BYTES => Some("pathway is longer than 255 bytes"),
        None if input.is_some() => Some("input needs a pathway; the agent loop takes content"),
        None if !has_words && custom.is_none() => Some("the message is empty: it needs content or an attachment"),
        _ if has_words && custom.is_some() => Some("a custom message has no content or attachments"),
        _ if max_cost_usd.is_some_and(|usd| !usd.is_finite() || usd < 0.0) => Some("maxCostUsd must not be negative"),
        _ if policy.is_some() && matches!(mode, Some(Mode::Steer | Mode::FollowUp)) => {
            Some("a message that joins an invocation cannot change its policy")
        }
        _ => None,
    };
    if let Some(problem) = problem {
        return Err(Fault::bad_request(problem));
    }
    for (index, attachment) in attachments.iter().flatten().enumerate() {
        check_attachment(attachment).map_err(|fault| fault.within(format_args!("attachment {index}")))?;
    }
    if let Some(policy) = &policy {
        policy.decode::<Policy>().map_err(|fault| fault.within("policy"))?;
    }
    let mode = mode.unwrap_or_default();
    let input = InputQueued {
        mode,
        content,
        attachments,
        pathway,
        input,
        custom,
        max_cost_usd,
        account,
        policy,
        ..InputQueued::default()
    };
    thread.check_size("the message", input_bytes(&input))?;
    Ok(input)
}

fn check_attachment(attachment: &Attachment) -> Result<(), Fault> {
    let is_base64 = |data: &str| data.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte));
    match (attachment.kind, &attachment.url, &attachment.data) {
        (AttachmentKind::Url, None, _) => Err(Fault::bad_request("it needs a url")),
        (_, None, None) => Err(Fault::bad_request("it needs a url or data")),
        // A provider would refuse it on this call and on every later one.
        (.., Some(data)) if data.is_empty() || !is_base64(data) => {
            Err(Fault::bad_request("its data must be base64, with no prefix or line ends"))
        }
        _ => Ok(()),
    }
}

pub(crate) fn attachment_bytes(attachments: Option<&Vec<Attachment>>) -> usize {
    let each = |Attachment { name, url, data, mime_type, .. }: &Attachment| {
        [name, url, data, mime_type].into_iter().flatten().map(String::len).sum::<usize>() + size_of::<Attachment>()
    };
    attachments.into_iter().flatten().map(each).sum()
}

fn content_bytes(content: &str, attachments: Option<&Vec<Attachment>>, values: [Option<&Json>; 2]) -> usize {
    let values = values.into_iter().flatten().map(|value| value.as_str().len());
    ENTRY_OVERHEAD_BYTES + content.len() + attachment_bytes(attachments) + values.sum::<usize>()
}

pub(super) fn input_bytes(input: &InputQueued) -> usize {
    let custom = input.custom.as_ref();
    let values = [input.input.as_ref(), custom.map(|custom| &custom.data)];
    let instructions = input.overrides.as_ref().and_then(|overrides| overrides.instructions.as_ref());
    let texts = [custom.map(|custom| &custom.name), instructions].into_iter().flatten().map(String::len);
    content_bytes(&input.content, input.attachments.as_ref(), values)
        + texts.sum::<usize>()
        + input.policy.as_ref().map_or(0, |policy| policy.as_str().len())
}

pub(super) fn control_bytes(control: &Control) -> usize {
    match control {
        Control::Send(message) | Control::Enqueue(message) => {
            let values = [message.input.as_ref(), message.custom.as_ref().map(|custom| &custom.data)];
            content_bytes(&message.content, message.attachments.as_ref(), values)
        }
        Control::Settings(_) | Control::Import(_) | Control::Revise(_) | Control::Cancel(_) => {
            serde_json::to_vec(control).map_or(0, |json| json.len())
        }
        _ => 0,
    }
}
