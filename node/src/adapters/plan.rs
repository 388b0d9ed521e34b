//! What a client's history means for its thread.
//!
//! Each message from such a client is logged with a hash of the user messages before it. The newest message whose hash
//! the client's history also has is where the two agree. Answers are not compared, since the log has more of each than
//! the client does.

use std::collections::HashMap;

use fascicle_engine::Message;
use fascicle_wire::payload::ClientMessage;

use super::chat::{Chat, Repeat, hash};
use super::recent::Input;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Plan {
    /// The message has been answered, or is being.
    Replay { invocation: String, seq: u64 },
    /// Cancel this invocation, and then plan again.
    Cancel(String),
    /// Cut the conversation, add the client's messages from this index on, and answer the last.
    Send { forget_from: Option<u64>, import_from: usize },
}

/// Is shown a thread's inputs, newest first, until it has a plan.
pub struct Planner<'a> {
    chat: &'a Chat,
    pub message: ClientMessage,
    /// By the hash of what precedes a user message, its index.
    places: HashMap<String, usize>,
    /// The hash of the text of the user message before the last.
    previous_text: Option<u128>,
    seen: Seen,
    /// The plan unless an earlier input has the message's id, and the invocation that would then have to be cancelled.
    unless_edited: Option<(Plan, Option<String>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Seen {
    Nothing,
    /// Only messages that came through other interfaces.
    Others,
    Own,
}

impl<'a> Planner<'a> {
    pub fn new(chat: &'a Chat) -> Self {
        let said = || chat.messages.iter().enumerate().filter(|(_, message)| matches!(message, Message::User { .. }));
        let (mut places, mut message) = (HashMap::new(), ClientMessage { id: chat.id.clone(), ..Default::default() });
        for (index, user) in said() {
            message.before = std::mem::take(&mut message.after);
            message.after = format!("{:032x}", hash(&(&message.before, user)));
            places.insert(message.before.clone(), index);
        }
        let previous_text = said().nth_back(1).map(|(_, user)| hash(&user.text()));
        Self { chat, message, places, previous_text, seen: Seen::Nothing, unless_edited: None }
    }

    pub fn restart(&mut self) {
        (self.seen, self.unless_edited) = (Seen::Nothing, None);
    }

    pub fn see(&mut self, input: &Input) -> Option<Plan> {
        if let Some((_, running)) = &self.unless_edited {
            input.client.as_ref().filter(|logged| logged.id == self.chat.id)?;
            return Some(running.clone().map_or_else(|| Self::cut_at(input, 0), Plan::Cancel));
        }
        let Some(logged) = &input.client else {
            let is_newest = self.seen == Seen::Nothing;
            self.seen = if is_newest { Seen::Others } else { self.seen };
            // The client has read that message from the log, and goes on from it.
            return (is_newest && self.previous_text == Some(input.text_hash)).then(|| self.append());
        };
        if std::mem::replace(&mut self.seen, Seen::Own) != Seen::Own
            && let Some(plan) = self.follow(input, logged)
        {
            // From a client that sends whole histories, a lone message may be its first, changed.
            if self.is_alone() && self.chat.id.is_some() && !logged.before.is_empty() {
                self.unless_edited = Some((plan, (!input.has_ended).then(|| input.invocation.clone())));
                return None;
            }
            return Some(plan);
        }
        if !input.has_ended {
            return Some(Plan::Cancel(input.invocation.clone()));
        }
        // Every message that comes alone has nothing before it, so only the id tells those apart.
        let import_from = *self.places.get(&logged.before).filter(|_| !self.is_alone() || logged.id == self.chat.id)?;
        Some(Self::cut_at(input, import_from))
    }

    fn cut_at(input: &Input, import_from: usize) -> Plan {
        input.cut.map_or(Self::ANEW, |cut| Plan::Send { forget_from: Some(cut), import_from })
    }

    /// The plan when no input has settled it.
    pub fn finish(&self) -> Plan {
        if let Some((plan, _)) = &self.unless_edited {
            return plan.clone();
        }
        match self.seen {
            Seen::Nothing if self.is_alone() => Plan::Send { forget_from: None, import_from: 0 },
            Seen::Others if self.is_alone() => self.append(),
            _ => Self::ANEW,
        }
    }

    const ANEW: Plan = Plan::Send { forget_from: Some(1), import_from: 0 };

    /// The plan if the client's history keeps its newest logged message.
    fn follow(&self, input: &Input, logged: &ClientMessage) -> Option<Plan> {
        let has_its_id = self.chat.id.is_some() && logged.id == self.chat.id;
        if has_its_id && logged.after == self.message.after {
            let is_replay =
                self.chat.repeat == Repeat::Replay || (self.chat.repeat == Repeat::Either && !input.has_ended);
            return is_replay.then(|| Plan::Replay { invocation: input.invocation.clone(), seq: input.seq });
        }
        let plan = if self.is_alone() {
            (!has_its_id && !self.chat.is_edit).then(|| self.append())?
        } else {
            let import_from = *self.places.get(&logged.after).filter(|_| !input.is_withdrawn)?;
            Plan::Send { forget_from: None, import_from }
        };
        Some(if self.chat.interrupts && !input.has_ended { Plan::Cancel(input.invocation.clone()) } else { plan })
    }

    /// The client sent no history, and leaves that to the thread.
    fn is_alone(&self) -> bool {
        self.previous_text.is_none()
    }

    fn append(&self) -> Plan {
        Plan::Send { forget_from: None, import_from: self.chat.messages.len() - 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a user message with that text and id, and all but the last have an answer.
    fn chat(letters: &str) -> Chat {
        let exchange = |letter| [Message::user(letter), Message::assistant("answer")];
        let mut messages: Vec<_> = letters.chars().flat_map(exchange).collect();
        messages.pop();
        Chat { messages, id: letters.chars().last().map(String::from), ..Chat::default() }
    }

    /// The thread after these requests, whose messages can be cut at 10, 20 and so on.
    fn inputs(requests: &[&str]) -> Vec<Input> {
        let input = |(letters, seq): (&&str, u64)| Input {
            seq,
            invocation: letters.to_string(),
            client: Some(Planner::new(&chat(letters)).message.into()),
            has_ended: true,
            cut: Some(10 * seq),
            ..Input::default()
        };
        requests.iter().zip(1..).map(input).collect()
    }

    fn plan(inputs: &[Input], chat: Chat) -> Plan {
        let mut planner = Planner::new(&chat);
        inputs.iter().rev().find_map(|input| planner.see(input)).unwrap_or_else(|| planner.finish())
    }

    fn send(forget_from: impl Into<Option<u64>>, import_from: usize) -> Plan {
        Plan::Send { forget_from: forget_from.into(), import_from }
    }

    #[test]
    fn only_what_the_thread_lacks_is_added() {
        let thread = inputs(&["a", "ab"]);
        assert_eq!(plan(&thread, chat("abc")), send(None, 4));
        assert_eq!(plan(&thread, chat("abcd")), send(None, 4));
        assert_eq!(plan(&thread, chat("z")), send(None, 0));
    }

    #[test]
    fn a_changed_history_cuts_the_conversation_where_they_part() {
        let thread = inputs(&["a", "ab", "abc"]);
        assert_eq!(plan(&thread, chat("abc")), send(30, 4));
        assert_eq!(plan(&thread, chat("ax")), send(20, 2));
        assert_eq!(plan(&thread, chat("xyz")), send(10, 0));
        assert_eq!(plan(&thread, Chat { id: Some("a".into()), ..chat("x") }), send(10, 0));
        assert_eq!(plan(&inputs(&["a", "b", "c"]), Chat { is_edit: true, ..chat("b") }), send(20, 0));
    }

    #[test]
    fn what_a_summary_covers_or_an_import_brought_is_replaced_whole() {
        let mut thread = inputs(&["a", "ab"]);
        thread[1].cut = None;
        assert_eq!(plan(&thread, chat("ax")), send(1, 0));
        assert_eq!(plan(&inputs(&["abc"]), chat("ax")), send(1, 0));
    }

    #[test]
    fn a_running_answer_is_joined_or_cancelled() {
        let mut thread = inputs(&["a", "ab"]);
        thread[1].has_ended = false;
        assert_eq!(
            plan(&thread, Chat { repeat: Repeat::Either, ..chat("ab") }),
            Plan::Replay { invocation: "ab".into(), seq: 2 }
        );
        assert_eq!(plan(&thread, chat("ab")), Plan::Cancel("ab".into()));
        assert_eq!(plan(&thread, Chat { interrupts: true, ..chat("abc") }), Plan::Cancel("ab".into()));
        assert_eq!(plan(&thread, chat("abc")), send(None, 4));
    }

    #[test]
    fn a_withdrawn_message_is_imported_and_one_from_elsewhere_is_not() {
        let mut thread = inputs(&["a", "ab"]);
        thread[1].is_withdrawn = true;
        assert_eq!(plan(&thread, chat("abc")), send(20, 2));
        thread[1] = Input { text_hash: hash(&"b"), ..Input::default() };
        assert_eq!(plan(&thread, chat("abc")), send(None, 4));
    }
}
