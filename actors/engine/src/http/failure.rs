//! Reads the many shapes of a provider's error into one [`EngineError`].

use std::error::Error;
use std::time::{Duration, SystemTime};

use reqwest::Response;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use serde_json::Value;

use crate::{EngineError, ErrorKind, Secret};

const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_BODY_WAIT: Duration = Duration::from_secs(5);
const MAX_MESSAGE_CHARS: usize = 1000;
/// Anything shorter is a placeholder, and masking it would garble ordinary words.
const MIN_KEY_BYTES: usize = 6;

/// Providers agree on no code for these two, so they are known by their words.
const OVERFLOW_SIGNS: &[&str] = &[
    "context_length_exceeded",
    "context length",
    "context window",
    "context size",
    "context limit",
    "prompt is too long",
    "input is too long",
    "prompt too long",
    "maximum prompt length",
    "maximum model length",
    "exceeds the maximum number of tokens",
    "exceeded model token limit",
    "reduce the length of the messages",
    "request_too_large",
];
const QUOTA_SIGNS: &[&str] = &[
    "insufficient_quota",
    "exceeded_current_quota",
    "billing_error",
    "billing_hard_limit",
    "credit balance",
    "insufficient balance",
    "insufficient credits",
    "api usage limits",
    "spend_limit",
];

pub(super) async fn of_response(mut response: Response) -> EngineError {
    let status = response.status();
    let mut body = Vec::new();
    let read = async {
        while body.len() < MAX_BODY_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
    };
    // The status already says enough, if the rest never comes.
    let _ = tokio::time::timeout(MAX_BODY_WAIT, read).await;
    let body = serde_json::from_slice(&body).unwrap_or_else(|_| Value::from(String::from_utf8_lossy(&body)));
    let mut error = classify(Some(status.as_u16()), &body);
    let hint = match status.as_u16() {
        300..400 => " (redirects are not followed: set base_url to the final address)",
        404 | 405 => " (check model and base_url)",
        _ => "",
    };
    let colon = if error.message.is_empty() { "" } else { ": " };
    error.message = format!("the provider answered {}{hint}{colon}{}", status.as_u16(), error.message);
    error.retry_after_ms = retry_after_ms(response.headers(), SystemTime::now()).or(error.retry_after_ms);
    error
}

/// An error that came inside a response with a good status.
pub(crate) fn of_event(event: &Value) -> EngineError {
    let error = classify(None, event);
    EngineError { message: format!("the provider reported an error: {}", error.message), ..error }
}

/// What the lines that were not SSE say about a stream that did not finish.
pub(super) fn of_stray_text(text: &str, had_events: bool) -> Option<EngineError> {
    let as_field = text.strip_prefix("error:");
    match serde_json::from_str::<Value>(as_field.unwrap_or(text)) {
        Ok(json) if as_field.is_some() || !unwrap_list(&json)["error"].is_null() => Some(of_event(&json)),
        _ if !had_events && text.trim_start().starts_with(['{', '<']) => {
            let message = format!("the answer is not an event stream (check base_url): {text}");
            Some(EngineError::new(ErrorKind::BadRequest, message))
        }
        _ => None,
    }
}

/// Gemini puts its error in a list of one.
fn unwrap_list(body: &Value) -> &Value {
    body.get(0).unwrap_or(body)
}

fn classify(status: Option<u16>, body: &Value) -> EngineError {
    let body = unwrap_list(body);
    let error = body.get("error").filter(|error| !error.is_null()).unwrap_or(body);
    let said = [error, &error["message"], &error["detail"]].into_iter().find_map(Value::as_str);
    let mut message = said.map_or_else(|| error.to_string(), str::to_owned);
    // OpenRouter's own message is generic, and the upstream one is here.
    if let Some(upstream) = error["metadata"]["raw"].as_str() {
        message = format!("{message}: {upstream}");
    }
    let names: Vec<_> = ["code", "status", "type"].iter().filter_map(|field| error[field].as_str()).collect();
    let inner_status = error["code"].as_u64().filter(|code| (400..600).contains(code)).map(|code| code as u16);
    let status = status.or(inner_status);
    let words = format!("{} {message}", names.join(" ")).to_ascii_lowercase();
    let says = |signs: &[&str]| signs.iter().any(|sign| words.contains(sign));
    let kind = match status.map_or_else(|| kind_of_names(&names), ErrorKind::of_status) {
        _ if says(QUOTA_SIGNS) => ErrorKind::Quota,
        ErrorKind::BadRequest | ErrorKind::Server if status == Some(413) || says(OVERFLOW_SIGNS) => {
            ErrorKind::ContextOverflow
        }
        // Gemini words a limit per minute and one per day alike, but for the quota's id.
        ErrorKind::RateLimit if error["details"].to_string().contains("PerDay") => ErrorKind::Quota,
        kind => kind,
    };
    let mut details = error["details"].as_array().into_iter().flatten();
    let retry_after_ms = details.find_map(|detail| to_ms(detail["retryDelay"].as_str()?.strip_suffix('s')?, 1000.0));
    EngineError { kind, message, status, code: names.first().map(|&name| name.to_owned()), retry_after_ms }
}

fn kind_of_names(names: &[&str]) -> ErrorKind {
    let known = names.iter().find_map(|&name| match name {
        "authentication_error" | "permission_error" | "invalid_api_key" => Some(ErrorKind::Auth),
        "rate_limit_error" | "rate_limit_exceeded" => Some(ErrorKind::RateLimit),
        "not_found_error" => Some(ErrorKind::BadRequest),
        _ if name.starts_with("invalid_") || name.contains("image") || name.contains("policy") => {
            Some(ErrorKind::BadRequest)
        }
        _ => None,
    });
    known.unwrap_or(ErrorKind::Server)
}

fn to_ms(number: &str, scale: f64) -> Option<u64> {
    number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0).map(|number| (number * scale).ceil() as u64)
}

fn retry_after_ms(headers: &HeaderMap, now: SystemTime) -> Option<u64> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    header("retry-after-ms").and_then(|ms| to_ms(ms, 1.0)).or_else(|| {
        let value = header(RETRY_AFTER.as_str())?;
        let until = || httpdate::parse_http_date(value).ok()?.duration_since(now).ok();
        to_ms(value, 1000.0).or_else(|| u64::try_from(until()?.as_millis()).ok())
    })
}

/// The innermost cause, which is the one that says what happened. The address is left out: its query may hold a key.
pub(super) fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let mut cause: &dyn Error = &error;
    while let Some(inner) = cause.source() {
        cause = inner;
    }
    cause.to_string()
}

pub(super) fn mask(text: String, key: &Option<Secret>) -> String {
    match key.as_ref().map(Secret::expose) {
        Some(key) if key.len() >= MIN_KEY_BYTES && text.contains(key) => text.replace(key, "[secret]"),
        _ => text,
    }
}

/// Makes the provider's words one short line without the key. Masking comes first, or a cut could leave half of it.
pub(super) fn presentable(error: EngineError, key: &Option<Secret>) -> EngineError {
    let clean = |text: String| {
        let text = mask(text, key);
        let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
        let mut line = words.take(MAX_MESSAGE_CHARS).collect::<Vec<_>>().join(" ");
        if let Some((end, _)) = line.char_indices().nth(MAX_MESSAGE_CHARS) {
            line.replace_range(end.., "…");
        }
        line
    };
    EngineError { message: clean(error.message), code: error.code.map(clean), ..error }
}

#[cfg(test)]
mod tests {
    use ErrorKind::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn each_providers_errors_get_their_kind() {
        let google = |id: &str| {
            let details = json!([{"violations": [{"quotaId": id}]}]);
            json!([{"error": {"code": 429, "message": "You exceeded your current quota", "details": details}}])
        };
        for (status, body, kind) in [
            (400, json!({"error": {"message": "Too long", "code": "context_length_exceeded"}}), ContextOverflow),
            (400, json!({"error": {"message": "prompt is too long: 201 tokens > 200"}}), ContextOverflow),
            (500, json!({"error": {"message": "request exceeds the available context size"}}), ContextOverflow),
            (400, json!({"message": "This model's maximum context length is 8 tokens"}), ContextOverflow),
            (400, json!({"error": {"message": "Failed", "metadata": {"raw": "prompt is too long"}}}), ContextOverflow),
            (413, json!("<html>"), ContextOverflow),
            (429, json!({"error": {"message": "Reduce the prompt or context length"}}), RateLimit),
            (429, json!({"error": {"message": "No.", "type": "insufficient_quota", "code": null}}), Quota),
            (400, json!({"error": {"message": "Your credit balance is too low"}}), Quota),
            (429, google("RequestsPerMinute"), RateLimit),
            (429, google("RequestsPerDay"), Quota),
            (529, json!({"error": {"type": "overloaded_error"}}), Server),
            (404, json!({"error": "model not found"}), BadRequest),
        ] {
            assert_eq!(classify(Some(status), &body).kind, kind, "{body}");
        }
    }

    #[test]
    fn an_error_event_is_retried_unless_it_blames_the_request() {
        assert_eq!(of_event(&json!({"error": {"message": "boom"}})).kind, Server);
        assert_eq!(of_event(&json!({"error": {"code": 429, "message": "slow"}})).kind, RateLimit);
        assert_eq!(of_event(&json!({"error": {"type": "invalid_request_error"}})).kind, BadRequest);
    }

    #[test]
    fn retry_after_is_read_in_each_of_its_forms() {
        let now = httpdate::parse_http_date("Wed, 21 Oct 2026 07:28:00 GMT").unwrap();
        for (name, value, ms) in [
            ("retry-after", "2", Some(2000)),
            ("retry-after", "0.25", Some(250)),
            ("retry-after", "Wed, 21 Oct 2026 07:28:09 GMT", Some(9000)),
            ("retry-after", "Wed, 21 Oct 2026 07:27:00 GMT", None),
            ("retry-after", "-1", None),
            ("retry-after-ms", "40", Some(40)),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(retry_after_ms(&headers, now), ms, "{value}");
        }
        let google = json!({"error": {"details": [{}, {"retryDelay": "31s"}]}});
        assert_eq!(classify(Some(429), &google).retry_after_ms, Some(31_000));
    }
}
