//! The one form of every error: `{"error": {"code", "message"}}`.

use std::time::Duration;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use fascicle_wire::{Code, Fault};
use serde_json::json;

/// What a route returns. `?` turns a [`Fault`] into its response.
pub type Answer<T = Response> = Result<T, Refused>;

pub struct Refused {
    pub fault: Fault,
    status: StatusCode,
    retry_after: Option<Duration>,
}

impl Refused {
    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    /// The response's JSON.
    pub fn body(&self) -> serde_json::Value {
        // To a client, an owner that moved is one more reason to try again.
        let code = if self.fault.code == Code::NotOwner { Code::Unavailable } else { self.fault.code };
        let mut error = json!({ "code": code, "message": self.fault.message });
        match code {
            Code::Unauthorized => error["kind"] = "auth:error".into(),
            Code::RateLimited => error["kind"] = "rate:error".into(),
            Code::OverBudget => error["kind"] = "balance:error".into(),
            _ => {}
        }
        if let Some(wait) = self.retry_after {
            error["retryAfterMs"] = (wait.as_millis() as u64 + 1).into();
        }
        json!({ "error": error })
    }

    /// Its status and headers, around the body that another protocol expects.
    pub fn respond_with(&self, body: serde_json::Value) -> Response {
        let mut response = (self.status, Json(body)).into_response();
        let headers = response.headers_mut();
        match self.fault.code {
            Code::Unauthorized => drop(headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            Code::Internal => tracing::error!(cause = self.fault.message, "a request failed"),
            code if code.is_transient() => {
                headers.insert(header::RETRY_AFTER, (self.retry_after.unwrap_or_default().as_secs() + 1).into());
            }
            _ => {}
        }
        response
    }
}

impl From<Fault> for Refused {
    fn from(fault: Fault) -> Self {
        let status = StatusCode::from_u16(fault.code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        Self { fault, status, retry_after: None }
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        self.respond_with(self.body())
    }
}
