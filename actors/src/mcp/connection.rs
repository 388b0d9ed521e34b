//! One session with a server: its start, its list of tools, and its calls.

use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rmcp::model::{
    CallToolRequest, CallToolRequestParams, ClientCapabilities, ClientConfig, ClientRequest, ErrorCode, Implementation,
    JsonObject, PingRequest, ProgressNotificationParam, ProtocolVersion, ServerResult,
};
use rmcp::service::{
    ClientInitializeError, ClientLifecycleMode, NotificationContext, PeerRequestOptions, RequestHandle, RunningService,
    serve_client_with_lifecycle,
};
use rmcp::transport::common::client_side_sse::ExponentialBackoff;
use rmcp::transport::streamable_http_client::{StreamableHttpClientTransportConfig, StreamableHttpError};
use rmcp::transport::{DynamicTransportError, StreamableHttpClientTransport};
use rmcp::{ClientHandler, RoleClient, ServiceError};
use serde::Serialize;
use serde_json::json;
use tokio::sync::broadcast;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::program::Program;
use super::{Catalog, Server, content};
use crate::capsule::Capsules;
use crate::{ToolOutput, clip};

const MAX_PAGES: usize = 100;
const PING_TIME: Duration = Duration::from_secs(10);
/// With the waits doubling from a second.
const STREAM_RETRIES: usize = 3;
/// A call that falls further behind misses the older reports.
const QUEUED_REPORTS: usize = 64;
const MESSAGE_BYTES: usize = 4 << 10;
/// After this many reports of one call, those that follow another too soon are dropped.
const PROMPT_REPORTS: usize = 16;
const REPORT_GAP: Duration = Duration::from_millis(250);

const SANDBOX_HINT: &str = "It runs in a sandbox, with only the `read` paths, `env` and `network` that its table names";

type Service = RunningService<RoleClient, Listener>;

/// Dropping it ends the session, and the program.
pub struct Connection {
    server: Arc<Server>,
    service: Service,
    program: Option<Program>,
    catalog: Mutex<Arc<Catalog>>,
    pub(super) last_used: Mutex<Instant>,
    /// No new call should use it.
    pub(super) broken: CancellationToken,
}

#[derive(Serialize)]
pub struct Progress {
    pub progress: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total: Option<f64>,
    #[serde(skip)]
    pub message: Option<String>,
}

struct Listener {
    reports: broadcast::Sender<ProgressNotificationParam>,
    has_new_tools: AtomicBool,
}

impl ClientHandler for Listener {
    async fn on_progress(&self, report: ProgressNotificationParam, _: NotificationContext<RoleClient>) {
        // It fails when no call is running.
        let _ = self.reports.send(report);
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.has_new_tools.store(true, Ordering::Relaxed);
    }

    fn get_info(&self) -> ClientConfig {
        let fascicle = Implementation::new("fascicle", env!("CARGO_PKG_VERSION"));
        let mut config = ClientConfig::new(ClientCapabilities::default(), fascicle);
        config.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
        config
    }
}

impl Connection {
    pub(super) async fn open(server: Arc<Server>, capsules: &Capsules) -> Result<Self, String> {
        let (limit, mut program) = (Duration::from_secs_f64(server.settings.start_s), None);
        let opening = async {
            let service = greet(&server, capsules, &mut program).await?;
            let catalog = list(&server, &service).await?;
            Ok((service, Mutex::new(Arc::new(catalog))))
        };
        let opened = timeout(limit, opening).await;
        if let (Ok(Err(_)), Some(program)) = (&opened, &program) {
            program.await_exit().await;
        }
        match (opened.unwrap_or_else(|_| Err(format!("it did not answer within its start_s of {limit:?}"))), program) {
            (Ok((service, catalog)), program) => {
                let broken = program.as_ref().map(|program| program.exited.child_token()).unwrap_or_default();
                Ok(Self { server, service, program, catalog, last_used: Mutex::new(Instant::now()), broken })
            }
            (Err(symptom), Some(program)) => {
                Err(server.error(format_args!("did not start: {}. {SANDBOX_HINT}", program.explain(symptom))))
            }
            (Err(cause), None) => Err(server.error(format_args!("is not available: {cause}"))),
        }
    }

    /// The list is read again if the server has changed it, or it is old. If that fails, the last one stays.
    pub async fn catalog(&self) -> Arc<Catalog> {
        let is_old = self.catalog.lock().listed.elapsed() > self.server.idle;
        if (self.service.service().has_new_tools.swap(false, Ordering::Relaxed) || is_old)
            && let Ok(Ok(catalog)) = timeout(PING_TIME, list(&self.server, &self.service)).await
        {
            *self.catalog.lock() = Arc::new(catalog);
        }
        self.catalog.lock().clone()
    }

    /// A program's death is seen at once, but a service may have lost the session without a word. A call that failed
    /// cannot safely be sent again, so the session is tried first.
    pub(super) async fn is_usable(&self) -> bool {
        let has_session = self.service.peer_info().is_some_and(|info| info.protocol_version.has_initialize());
        if self.program.is_none() && has_session {
            self.probe().await;
        }
        !self.broken.is_cancelled() && !self.service.is_transport_closed()
    }

    async fn probe(&self) {
        match timeout(PING_TIME, self.service.send_request(ClientRequest::PingRequest(PingRequest::default()))).await {
            Ok(Ok(_)) => {}
            Ok(Err(ServiceError::McpError(error))) if error.code == ErrorCode::METHOD_NOT_FOUND => {}
            _ => self.broken.cancel(),
        }
    }

    /// Dropping the future cancels the call at the server.
    pub async fn call<F: Future<Output = ()>>(
        self: &Arc<Self>,
        tool: &str,
        arguments: JsonObject,
        report: impl Fn(Progress) -> F,
    ) -> Result<ToolOutput, String> {
        let Server { call_time, secrets, .. } = &*self.server;
        if !self.catalog().await.tools.contains_key(tool) {
            return Err(self.server.error(format_args!("has no tool {tool:?}")));
        }
        let request = CallToolRequest::new(CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments));
        let problem = match timeout(*call_time, self.request(ClientRequest::CallToolRequest(request), report)).await {
            Ok(Ok(ServerResult::CallToolResult(result))) => {
                return Ok(content::output(&secrets.mask_json(&json!(result))));
            }
            Ok(Ok(_)) => "gave no result: it asks for input, or for something else that is not supported".to_owned(),
            Ok(Err(ServiceError::McpError(error))) => format!("refused the call: {}", error.message),
            Ok(Err(ServiceError::ResponseTooLarge { max_line_length })) => {
                format!("gave a result past the limit of {} MiB", max_line_length >> 20)
            }
            Ok(Err(error)) => {
                let cause = match &self.program {
                    Some(program) => {
                        program.await_exit().await;
                        program.explain(explain(error))
                    }
                    None => explain(error),
                };
                self.broken.cancel();
                format!("failed, and the call may or may not have had its effect: {cause}")
            }
            Err(_) => format!("passed the call's time limit of {call_time:?}, and was told to stop"),
        };
        Err(self.server.error(problem))
    }

    async fn request<F: Future<Output = ()>>(
        self: &Arc<Self>,
        request: ClientRequest,
        report: impl Fn(Progress) -> F,
    ) -> Result<ServerResult, ServiceError> {
        // Subscribe first: a report can come before its token is known here.
        let mut reports = self.service.service().reports.subscribe();
        let handle = self.service.send_cancellable_request(request, PeerRequestOptions::no_options()).await?;
        let token = handle.progress_token.clone();
        let mut call = Outstanding { connection: self.clone(), handle: Some(handle) };
        let mut answer = pin!(call.answer());
        let (mut count, mut last_at, mut furthest) = (0, Instant::now(), f64::MIN);
        loop {
            let heard = tokio::select! {
                biased;
                answer = &mut answer => return answer,
                heard = reports.recv() => heard,
            };
            // Each report is delivered by a task of its own, so one can overtake another.
            if let Ok(ProgressNotificationParam { progress_token, progress, total, message, .. }) = heard
                && (progress_token == token && progress >= furthest)
                && (count < PROMPT_REPORTS || last_at.elapsed() >= REPORT_GAP)
            {
                (count, last_at, furthest) = (count + 1, Instant::now(), progress);
                let message = message.map(|message| clip(self.server.secrets.mask(&message), MESSAGE_BYTES));
                report(Progress { progress, total, message }).await;
            }
        }
    }
}

/// A request that is cancelled if this is dropped before its answer.
struct Outstanding {
    connection: Arc<Connection>,
    handle: Option<RequestHandle<RoleClient>>,
}

impl Outstanding {
    async fn answer(&mut self) -> Result<ServerResult, ServiceError> {
        let answer = (&mut self.handle.as_mut().expect("it is awaited once").rx).await;
        self.handle = None;
        answer.unwrap_or(Err(ServiceError::TransportClosed))
    }
}

impl Drop for Outstanding {
    fn drop(&mut self) {
        *self.connection.last_used.lock() = Instant::now();
        let (Some(handle), Ok(runtime)) = (self.handle.take(), tokio::runtime::Handle::try_current()) else { return };
        let connection = self.connection.clone();
        runtime.spawn(async move {
            timeout(PING_TIME, handle.cancel(Some("the caller no longer waits".into()))).await.ok();
            // A server that hangs would fail every later call too.
            connection.probe().await;
        });
    }
}

/// `initialize` goes first, although the newest protocol has none, since its `server/discover` crashes some older servers.
async fn greet(server: &Server, capsules: &Capsules, program: &mut Option<Program>) -> Result<Service, String> {
    use ClientInitializeError::{JsonRpcError, UncorrelatedErrorResponse};
    let greeted = match attempt(server, capsules, program, ClientLifecycleMode::Initialize).await? {
        Err(refusal @ (JsonRpcError(_) | UncorrelatedErrorResponse { .. })) => {
            let newest = ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] };
            attempt(server, capsules, program, newest).await?.map_err(|_| refusal)
        }
        greeted => greeted,
    };
    greeted.map_err(explain_start)
}

/// A program that was started is left in `program`, to explain a failure.
async fn attempt(
    server: &Server,
    capsules: &Capsules,
    program: &mut Option<Program>,
    lifecycle: ClientLifecycleMode,
) -> Result<Result<Service, ClientInitializeError>, String> {
    let listener = Listener { reports: broadcast::Sender::new(QUEUED_REPORTS), has_new_tools: false.into() };
    let greeted = if server.settings.command.is_some() {
        let (started, pipes) = Program::start(server, capsules).await?;
        *program = Some(started);
        serve_client_with_lifecycle(listener, pipes, lifecycle).await
    } else {
        let (url, headers) = server.settings.endpoint().map_err(|(key, problem)| format!("`{key}` {problem}"))?;
        let client = fascicle_engine::http_client(&url).await.map_err(|error| error.to_string())?.clone();
        let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str()).custom_headers(headers);
        let mut retries = ExponentialBackoff::default();
        retries.max_times = Some(STREAM_RETRIES);
        config.retry_config = Arc::new(retries);
        let transport = StreamableHttpClientTransport::with_client(client, config);
        serve_client_with_lifecycle(listener, transport, lifecycle).await
    };
    Ok(greeted)
}

async fn list(server: &Server, service: &Service) -> Result<Catalog, String> {
    Catalog::new(server, service.list_all_tools_with_max_pages(MAX_PAGES).await.map_err(explain)?.items)
}

fn explain_start(error: ClientInitializeError) -> String {
    match error {
        _ if error.is_authorization_required() => "it asks for authorisation; check its `headers`".to_owned(),
        ClientInitializeError::TransportError { error, .. } => explain_transport(&error),
        other => other.to_string(),
    }
}

fn explain(error: ServiceError) -> String {
    match error {
        ServiceError::TransportSend(error) => explain_transport(&error),
        ServiceError::TransportClosed => "the connection closed".to_owned(),
        other => other.to_string(),
    }
}

/// reqwest's own message names no cause, and quotes the address, in which a secret is encoded and so not masked.
fn explain_transport(error: &DynamicTransportError) -> String {
    match error.error.downcast_ref::<StreamableHttpError<reqwest::Error>>() {
        Some(StreamableHttpError::Client(error)) => {
            let cause = std::iter::successors(error.source(), |&error| error.source()).last();
            let status = || error.status().map(|status| format!("HTTP {status}"));
            cause.map(ToString::to_string).or_else(status).unwrap_or_else(|| "the request failed".to_owned())
        }
        _ => error.error.to_string(),
    }
}
