//! Joins the fragments of tool calls. OpenAI gives each call its own `index`, and an id and a name once. Other servers
//! give every call index 0 or none, and repeat, renew or omit ids and names, so the arguments' own shape decides too.

use serde_json::Value;

use crate::protocol::Output;
use crate::protocol::calls::Draft;
use crate::protocol::output::BLOCK_BYTES;

/// Empty strings stand for missing parts.
pub(super) struct Fragment {
    pub index: Option<i64>,
    pub draft: Draft,
    pub extra_content: Option<Value>,
}

#[derive(Default)]
pub(super) struct Fragments {
    calls: Vec<Pending>,
}

#[derive(Default)]
struct Pending {
    index: Option<i64>,
    draft: Draft,
    extra_content: Value,
    shape: Shape,
}

/// How far the arguments' JSON has come, kept up as they grow so that nothing is scanned twice.
#[derive(Default)]
struct Shape {
    depth: usize,
    in_string: bool,
    escaped: bool,
    closed: bool,
}

impl Shape {
    fn scan(&mut self, text: &str) {
        for byte in text.bytes() {
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' if self.in_string => self.escaped = true,
                b'"' => self.in_string = !self.in_string,
                b'{' if !self.in_string => self.depth += 1,
                b'}' if !self.in_string => {
                    self.depth = self.depth.saturating_sub(1);
                    self.closed = self.depth == 0;
                }
                _ => {}
            }
        }
    }
}

fn opens(arguments: &str) -> bool {
    arguments.trim_start().starts_with('{')
}

impl Pending {
    /// Whether `new` can only be the rest of this call's arguments.
    fn awaits(&self, new: &Draft) -> bool {
        self.shape.depth > 0 && !new.arguments.is_empty() && !opens(&new.arguments)
    }

    fn is_followed_by(&self, new: &Draft, output: &Output) -> bool {
        let old = &self.draft;
        let differ = |old: &str, new: &str| !old.is_empty() && !new.is_empty() && old != new;
        let same_id = !new.id.is_empty() && new.id == old.id;
        if self.awaits(new) {
            false
        } else if differ(&old.id, &new.id) {
            !new.name.is_empty() || self.shape.closed
        } else if differ(&old.name, &new.name) {
            // Otherwise the name itself is arriving in pieces.
            !old.arguments.is_empty() || output.request.tools.iter().any(|tool| tool.name == old.name)
        } else {
            // Otherwise these arguments repeat the whole, or take the place of a first `{}`.
            let restates =
                (same_id || new.name.is_empty()) && (new.arguments == old.arguments || old.arguments == "{}");
            self.shape.closed && opens(&new.arguments) && !restates
        }
    }
}

impl Fragments {
    pub(super) fn push(&mut self, Fragment { index, draft: new, extra_content }: Fragment, output: &mut Output) {
        output.grow(&new.arguments);
        let position = match self.find(index, &new) {
            Some(position) if !self.calls[position].is_followed_by(&new, output) => position,
            None if new.id.is_empty() && new.name.is_empty() && new.arguments.is_empty() => return,
            before => {
                let mut call = Pending { index, ..Pending::default() };
                // A server that repeats a name gives no sign of a second call until its arguments open.
                if let Some(before) = before.filter(|_| new.id.is_empty() && new.name.is_empty()) {
                    call.draft.name.clone_from(&self.calls[before].draft.name);
                }
                output.progress(BLOCK_BYTES + call.draft.name.len());
                self.calls.push(call);
                self.calls.len() - 1
            }
        };
        let call = &mut self.calls[position];
        if call.draft.id.is_empty() {
            output.grow(&new.id);
            call.draft.id = new.id;
        }
        if call.draft.name != new.name {
            output.grow(&new.name);
            call.draft.name.push_str(&new.name);
        }
        if call.shape.closed && opens(&new.arguments) {
            (call.draft.arguments, call.shape) = Default::default();
        }
        call.shape.scan(&new.arguments);
        call.draft.arguments.push_str(&new.arguments);
        if let Some(extra) = extra_content {
            output.progress(extra.to_string().len());
            call.extra_content = extra;
        }
    }

    /// The call that a fragment continues or follows.
    fn find(&self, index: Option<i64>, new: &Draft) -> Option<usize> {
        let latest = |wanted: &dyn Fn(&Pending) -> bool| self.calls.iter().rposition(wanted);
        let has_id = |call: &Pending| !new.id.is_empty() && call.draft.id == new.id;
        let has_index = |call: &Pending| index.is_none() || call.index == index;
        latest(&|call| has_id(call) && has_index(call))
            .or_else(|| latest(&has_index))
            .or_else(|| latest(&|call| new.name.is_empty() && (has_id(call) || call.awaits(new))))
    }

    /// The calls in the model's order, and each one's `extra_content` or null.
    pub(super) fn take(&mut self) -> (Vec<Draft>, Vec<Value>) {
        if self.calls.iter().all(|call| call.index.is_some()) {
            self.calls.sort_by_key(|call| call.index);
        }
        self.calls.drain(..).map(|call| (call.draft, call.extra_content)).unzip()
    }
}
