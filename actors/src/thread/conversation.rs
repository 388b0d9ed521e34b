//! The messages that the model's next call starts from.

use std::sync::Arc;

use fascicle_engine::{Media, Message, Part, Source, ToolResult, estimate_message, estimate_text};
use fascicle_wire::payload::{Attachment, AttachmentKind};

use crate::ContextMessage;

#[derive(Default)]
pub(crate) struct Conversation {
    pub items: Vec<Item>,
    /// The provider's last count, plus an estimate of what came after it.
    pub tokens: u64,
    /// The provider refused the last call as a bad request.
    pub was_refused: bool,
}

#[derive(Clone)]
pub(crate) struct Item {
    /// The entry with which it entered. A call and its results enter together, so no cut by `seq` parts them.
    pub seq: u64,
    /// A replay that starts here rebuilds it.
    pub origin: u64,
    pub message: ContextMessage,
}

impl Item {
    pub fn tokens(&self) -> u64 {
        match &self.message {
            ContextMessage::Model(message) => estimate_message(message),
            ContextMessage::Custom(custom) => estimate_text(custom.data.as_str()),
        }
    }
}

impl Conversation {
    pub fn push(&mut self, item: Item) {
        self.tokens = self.tokens.saturating_add(item.tokens());
        self.items.push(item);
    }

    /// Puts a note in place of each attachment that the model has not answered. One that the provider cannot read
    /// would otherwise fail every later call.
    pub fn drop_unanswered_attachments(&mut self) {
        let without = |parts: &[Part]| {
            let note = || Part::text("[An attachment was left out here, because the provider refused the request.]");
            parts.iter().map(|part| part.as_text().map_or_else(note, Part::text)).collect()
        };
        for item in self.items.iter_mut().rev() {
            let ContextMessage::Model(message) = &mut item.message else { continue };
            match Arc::make_mut(message) {
                Message::Assistant(_) => return,
                Message::User { content } | Message::ToolResult(ToolResult { content, .. }) => {
                    *content = without(content)
                }
            }
        }
    }

    /// Replaces the messages up to `through` with their summary.
    pub fn compact(&mut self, through: u64, origin: u64, summary: &str) {
        let text = format!("This conversation was shortened. Its earlier part, in summary:\n\n{summary}");
        let summary = Item { seq: through, origin, message: Message::user(text).into() };
        self.items.splice(..self.items.partition_point(|item| item.seq <= through), [summary]);
        // A provider binds its signatures to all that came before them, and refuses them after anything else.
        for item in &mut self.items {
            if let ContextMessage::Model(message) = &mut item.message
                && matches!(&**message, Message::Assistant(answer) if answer.opaque.is_some())
                && let Message::Assistant(answer) = Arc::make_mut(message)
            {
                answer.opaque = None;
            }
        }
        self.tokens = self.items.iter().map(Item::tokens).sum();
    }

    pub fn forget_from(&mut self, seq: u64) {
        self.items.retain(|item| item.seq < seq);
        self.tokens = self.items.iter().map(Item::tokens).sum();
    }

    /// The first `seq` that a replay needs.
    pub fn origin(&self) -> Option<u64> {
        // A summary stands first, but was written after the messages that follow it.
        self.items.iter().take(2).map(|item| item.origin).min()
    }

    pub fn messages(&self) -> Vec<ContextMessage> {
        self.items.iter().map(|item| item.message.clone()).collect()
    }

    /// Whether the last word is not the model's.
    pub fn awaits_answer(&self) -> bool {
        self.items.last().is_some_and(|item| match &item.message {
            ContextMessage::Model(message) => !matches!(**message, Message::Assistant(_)),
            ContextMessage::Custom(_) => true,
        })
    }
}

/// An entry's text and attachments, as an engine takes them.
pub(super) fn parts(text: String, attachments: Option<Vec<Attachment>>) -> Vec<Part> {
    let attached: Vec<_> = attachments.into_iter().flatten().filter_map(part).collect();
    let text = (!text.is_empty() || attached.is_empty()).then_some(Part::Text { text });
    text.into_iter().chain(attached).collect()
}

fn part(attachment: Attachment) -> Option<Part> {
    let Attachment { kind, name, url, data, mime_type, .. } = attachment;
    let media = |source| Media { name: name.clone(), mime_type, source };
    Some(match kind {
        AttachmentKind::Image => Part::Image(media(data.map(Source::Data).or(url.map(Source::Url))?)),
        AttachmentKind::File => Part::File(media(data.map(Source::Data).or(url.map(Source::Url))?)),
        AttachmentKind::Url => Part::text(format!("{}: {}", name.as_deref().unwrap_or("Link"), url?)),
    })
}

/// The reverse of [`parts`].
pub(super) fn text_and_attachments(parts: &[Part]) -> (String, Option<Vec<Attachment>>) {
    let attachment = |part: &Part| {
        let (kind, Media { name, mime_type, source }) = match part {
            Part::Text { .. } => return None,
            Part::Image(media) => (AttachmentKind::Image, media.clone()),
            Part::File(media) => (AttachmentKind::File, media.clone()),
        };
        let bare = Attachment { kind, name, mime_type, ..Attachment::default() };
        Some(match source {
            Source::Data(data) => Attachment { data: Some(data), ..bare },
            Source::Url(url) => Attachment { url: Some(url), ..bare },
        })
    };
    let attachments: Vec<_> = parts.iter().filter_map(attachment).collect();
    let text = parts.iter().filter_map(Part::as_text).collect::<Vec<_>>().join("\n");
    (text, Some(attachments).filter(|attachments| !attachments.is_empty()))
}
