//! A server's result, as a tool's.

use fascicle_wire::Json;
use fascicle_wire::payload::{Attachment, AttachmentKind};
use serde_json::Value;

use crate::ToolOutput;

/// What all providers take. Any other type in a conversation would fail each of its later calls.
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/// Takes the JSON form of a `CallToolResult`.
pub(super) fn output(result: &Value) -> ToolOutput {
    let (mut texts, mut attachments) = (Vec::new(), Vec::new());
    for block in result["content"].as_array().into_iter().flatten() {
        let item = block.get("resource").unwrap_or(block);
        let field = |name| item[name].as_str();
        let mime_type = field("mimeType").unwrap_or("an unknown type").to_ascii_lowercase();
        match (field("text"), field("data").or(field("blob"))) {
            (Some(text), _) => texts.push(text.to_owned()),
            (None, Some(data)) if IMAGE_TYPES.contains(&mime_type.as_str()) => attachments.push(Attachment {
                kind: AttachmentKind::Image,
                data: Some(data.to_owned()),
                mime_type: Some(mime_type),
                ..Attachment::default()
            }),
            (None, Some(data)) => texts.push(format!("[about {} bytes of {mime_type} left out]", data.len() / 4 * 3)),
            (None, None) => {
                texts
                    .push(["name", "uri", "description"].into_iter().filter_map(field).collect::<Vec<_>>().join(" | "));
            }
        }
    }
    let details = result.get("structuredContent").and_then(|structured| Json::of(structured).ok());
    let content = match &details {
        _ if !texts.is_empty() => texts.join("\n"),
        Some(details) => details.as_str().to_owned(),
        None if attachments.is_empty() => "[no output]".to_owned(),
        None => String::new(),
    };
    ToolOutput { content, attachments, details, is_error: result["isError"] == true, terminate: false }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_a_model_can_take_is_attached() {
        let shown = output(&json!({"content": [
            {"type": "text", "text": "a"},
            {"type": "image", "data": "AAAA", "mimeType": "image/PNG"},
            {"type": "image", "data": "AAAA", "mimeType": "image/svg+xml"},
            {"type": "resource", "resource": {"uri": "x:1", "text": "b"}},
            {"type": "resource_link", "name": "c", "uri": "x:2"},
        ]}));
        assert_eq!(shown.content, "a\n[about 3 bytes of image/svg+xml left out]\nb\nc | x:2");
        assert_eq!(shown.attachments.len(), 1);
        assert_eq!(output(&json!({"content": [], "structuredContent": {"n": 1}})).content, r#"{"n":1}"#);
    }
}
