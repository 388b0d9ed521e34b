//! `fetch`: the node makes the request, so that the policy can judge each host on the way.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use fascicle_capsule::policy::Action;
use reqwest::header::{AUTHORIZATION, COOKIE, LOCATION};
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Command, arguments, text};

const MAX_REDIRECTS: usize = 10;
const MAX_BODY_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
struct Request {
    method: String,
    headers: Vec<(String, String)>,
    body: String,
    redirect: Option<String>,
}

pub(super) async fn fetch(command: &Command, args: Vec<Value>) -> Result<Value, String> {
    let (url, Request { method, mut headers, body, redirect }): (String, Request) = arguments(args)?;
    let mut url = Url::parse(&url).map_err(|error| format!("{url:?} is not a URL: {error}"))?;
    let (mut method, mut body) =
        (Method::from_bytes(method.as_bytes()).map_err(text)?, BASE64.decode(body).map_err(text)?);
    for _ in 0..=MAX_REDIRECTS {
        let host = url.host_str().filter(|_| ["http", "https"].contains(&url.scheme()));
        let host = host.ok_or("fetch takes only http and https URLs")?.trim_end_matches('.');
        let shown = [json!(url.as_str()), json!({ "method": method.as_str(), "body": String::from_utf8_lossy(&body) })];
        command.permit(Action::Network(host), ["network", "fetch"], &shown).await?;
        let mut request = fascicle_engine::http_client(&url).await.map_err(text)?.request(method.clone(), url.clone());
        request = headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        if !body.is_empty() {
            request = request.body(body.clone());
        }
        let response = request.send().await.map_err(|error| explain(&error))?;
        let location = response.headers().get(LOCATION).and_then(|location| url.join(location.to_str().ok()?).ok());
        let Some(next) =
            location.filter(|_| response.status().is_redirection() && redirect.as_deref() != Some("manual"))
        else {
            return read(response).await;
        };
        if redirect.as_deref() == Some("error") {
            return Err(format!("{url} redirects to {next}"));
        }
        if ![StatusCode::TEMPORARY_REDIRECT, StatusCode::PERMANENT_REDIRECT].contains(&response.status()) {
            (method, body) = (if method == Method::HEAD { method } else { Method::GET }, Vec::new());
        }
        if next.origin() != url.origin() {
            headers.retain(|(name, _)| AUTHORIZATION != name.as_str() && COOKIE != name.as_str());
        }
        url = next;
    }
    Err(format!("more than {MAX_REDIRECTS} redirects"))
}

async fn read(mut response: reqwest::Response) -> Result<Value, String> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| explain(&error))? {
        if body.len() + chunk.len() > MAX_BODY_BYTES {
            return Err(format!("the answer is larger than {} MiB", MAX_BODY_BYTES >> 20));
        }
        body.extend(chunk);
    }
    let headers =
        response.headers().iter().map(|(name, value)| (name.as_str(), String::from_utf8_lossy(value.as_bytes())));
    Ok(json!({
        "status": response.status().as_u16(),
        "statusText": response.status().canonical_reason().unwrap_or_default(),
        "url": response.url().as_str(),
        "headers": headers.collect::<Vec<_>>(),
        "body": BASE64.encode(body),
    }))
}

/// reqwest's own message names only the step that failed.
fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    format!("{error}: {cause}")
}
