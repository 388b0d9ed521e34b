//! Sorts a message's parts into the three kinds that providers take. An attachment stays in the history for good, so
//! one that a provider would refuse becomes a note, rather than failing every later call.

use std::borrow::Cow;
use std::fmt;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::{Serialize, Serializer};

use crate::{Media, Part, Source};

const PDF: &str = "application/pdf";
/// The types that all providers take, and how each begins in base64.
const TYPES: [(&str, &str); 5] = [
    ("image/png", "iVBORw0KGg"),
    ("image/jpeg", "/9j/"),
    ("image/gif", "R0lGOD"),
    ("image/webp", "UklGR"),
    (PDF, "JVBERi"),
];

pub(super) enum Content<'a> {
    Text(Cow<'a, str>),
    Image(Link<'a>),
    Pdf { name: &'a str, link: Link<'a> },
}

/// It serialises as a URL.
#[derive(Clone, Copy)]
pub(super) enum Link<'a> {
    Url(&'a str),
    Inline { mime: &'static str, base64: &'a str },
}

impl fmt::Display for Link<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url(url) => f.write_str(url),
            Self::Inline { mime, base64 } => write!(f, "data:{mime};base64,{base64}"),
        }
    }
}

impl Serialize for Link<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Never empty, and without blank text: providers refuse both.
pub(super) fn contents(parts: &[Part]) -> Vec<Content<'_>> {
    let mut contents: Vec<_> = parts
        .iter()
        .filter_map(|part| match part {
            Part::Text { text } => (!text.trim().is_empty()).then(|| Content::Text(text.into())),
            Part::Image(media) => Some(attachment(media, true)),
            Part::File(media) => Some(attachment(media, false)),
        })
        .collect();
    if contents.is_empty() {
        contents.push(Content::Text("(empty)".into()));
    }
    contents
}

/// All the text of `contents`, which is all that some servers can take.
pub(super) fn joined<'a>(contents: &[Content<'a>]) -> Cow<'a, str> {
    if let [Content::Text(only)] = contents {
        return only.clone();
    }
    let texts =
        contents.iter().filter_map(|content| if let Content::Text(text) = content { Some(&**text) } else { None });
    texts.collect::<Vec<_>>().join("\n\n").into()
}

pub(super) fn is_all_text(contents: &[Content]) -> bool {
    contents.iter().all(|content| matches!(content, Content::Text(_)))
}

pub(super) fn link_note(url: &str) -> Cow<'static, str> {
    format!("[Attached link: {url}]").into()
}

fn attachment(media: &Media, is_image: bool) -> Content<'_> {
    let name = media.name.as_deref();
    let pdf = |link| Content::Pdf { name: name.unwrap_or("document.pdf"), link };
    let declared = media.mime_type.as_deref().unwrap_or_default();
    let (declared, base64) = match &media.source {
        Source::Data(text) | Source::Url(text) if text.starts_with("data:") => {
            text["data:".len()..].split_once(";base64,").unwrap_or_default()
        }
        Source::Data(base64) => (declared, base64.as_str()),
        Source::Url(url) if !url.starts_with("http") => return Content::Text(link_note(url)),
        Source::Url(url) if is_image => return Content::Image(Link::Url(url)),
        Source::Url(url) if declared == PDF => return pdf(Link::Url(url)),
        Source::Url(url) => return Content::Text(link_note(url)),
    };
    // The bytes outrank the label, which Anthropic checks against them.
    let by_bytes = TYPES.iter().find(|(mime, start)| base64.starts_with(start) && (is_image || *mime == PDF));
    let by_label = || TYPES.iter().find(|(mime, _)| mime.eq_ignore_ascii_case(declared));
    match by_bytes.or_else(by_label) {
        Some((PDF, _)) => pdf(Link::Inline { mime: PDF, base64 }),
        Some((mime, _)) => Content::Image(Link::Inline { mime, base64 }),
        None => {
            let name = name.unwrap_or("unnamed");
            let text = BASE64_STANDARD.decode(base64).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            Content::Text(Cow::Owned(match text {
                Some(text) => format!("[Attached file {name:?}]\n{text}"),
                None => format!("[Attached file {name:?} is not text, an image or a PDF, so it cannot be shown]"),
            }))
        }
    }
}
