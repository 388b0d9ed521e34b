//! A TypeScript worker, as the node sees it. The node trusts nothing that a worker says: its code can send any line.

use std::{collections::HashMap, io, os::fd::AsFd, path::Path, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::unix::{OwnedReadHalf, OwnedWriteHalf},
    sync::mpsc,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Capsule, Error, Job, Role, Stream,
    capsule::Supervised,
    channel::Request,
    worker::protocol::{MAX_LINE_BYTES, ToNode, ToWorker},
};

const QUEUED_MESSAGES: usize = 16;
const MAX_OPEN_CALLS: usize = 1024;

/// A built-in such as a regular expression can ignore an abort. After this long the worker is killed.
const ABORT_GRACE: Duration = Duration::from_secs(2);

/// Dropping it kills the worker.
pub struct Worker(Arc<Link>);

struct Link {
    outgoing: mpsc::Sender<ToWorker>,
    state: Mutex<State>,
    ended: CancellationToken,
}

#[derive(Default)]
struct State {
    last_run: u32,
    runs: HashMap<u32, mpsc::Sender<RunEvent>>,
    calls: HashMap<u32, CancellationToken>,
    cause_of_death: Option<String>,
}

/// One job in a worker. Dropping it before its end aborts it.
pub struct Run {
    id: u32,
    /// `None` once it has ended.
    events: Option<mpsc::Receiver<RunEvent>>,
    link: Arc<Link>,
}

pub enum RunEvent {
    Output(Stream, String),
    Call(Call),
    /// The last event: the job's result, or its error with the source lines.
    Done(Result<Value, String>),
}

/// A request from the code to the node, made with `call` or `stream` of `prelude/host.ts`.
pub struct Call {
    pub method: String,
    pub args: Vec<Value>,
    pub reply: Reply,
}

/// Any number of items, then one result. It may outlive its run. Dropping it unanswered makes the call throw.
pub struct Reply {
    call: u32,
    abandoned: CancellationToken,
    result: Result<Value, String>,
    link: Arc<Link>,
}

impl Capsule {
    pub async fn worker(&self, role: Role) -> Result<Worker, Error> {
        let (socket, far_end) = std::os::unix::net::UnixStream::pair()?;
        let process = self.request(Request::Worker(role), &[far_end.as_fd()]).await?;
        socket.set_nonblocking(true)?;
        let (reader, writer) = tokio::net::UnixStream::from_std(socket)?.into_split();
        let (outgoing, queue) = mpsc::channel(QUEUED_MESSAGES);
        let link = Arc::new(Link { outgoing, state: Mutex::default(), ended: CancellationToken::new() });
        tokio::spawn(link.clone().serve(process, reader, writer, queue));
        Ok(Worker(link))
    }
}

impl Worker {
    /// A worker that has died has lost its variables.
    pub fn is_alive(&self) -> bool {
        !self.0.ended.is_cancelled()
    }

    pub async fn run(&self, job: Job, cwd: &Path) -> Run {
        let (sender, events) = mpsc::channel(QUEUED_MESSAGES);
        let id = {
            let mut state = self.0.state.lock();
            state.last_run += 1;
            let id = state.last_run;
            if state.cause_of_death.is_none() {
                state.runs.insert(id, sender);
            }
            id
        };
        let run = Run { id, events: Some(events), link: self.0.clone() };
        self.0.send(ToWorker::Run { run: id, cwd: cwd.to_owned(), job }).await;
        run
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.end("the capsule stopped".to_owned());
    }
}

impl Run {
    /// Cancel-safe. The worker waits while nobody calls this, so answer calls without holding it up.
    pub async fn next(&mut self) -> RunEvent {
        let event = match &mut self.events {
            Some(events) => events.recv().await,
            None => None,
        };
        let event = event.unwrap_or_else(|| RunEvent::Done(Err(self.link.cause_of_death())));
        if matches!(event, RunEvent::Done(_)) {
            self.events = None;
        }
        event
    }

    /// Ends the job, keeping the worker's variables if it can. Returns the output that was still on its way, and the
    /// worker's account of where the code was.
    pub async fn abort(&mut self) -> (Vec<(Stream, String)>, String) {
        let (link, id, mut output) = (self.link.clone(), self.id, Vec::new());
        let drain = async {
            loop {
                match self.next().await {
                    RunEvent::Output(stream, text) if output.len() < 256 => output.push((stream, text)),
                    RunEvent::Done(result) => return result.err().unwrap_or_default(),
                    _ => {}
                }
            }
        };
        let stopped =
            tokio::time::timeout(ABORT_GRACE, async { tokio::join!(link.send(ToWorker::Abort(id)), drain).1 });
        let account = stopped.await.unwrap_or_else(|_| {
            link.end("the TypeScript worker did not stop when asked, and was killed".to_owned());
            link.cause_of_death()
        });
        self.events = None;
        (output, account)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if self.events.is_some() && !self.link.ended.is_cancelled() {
            let mut orphan = Self { id: self.id, events: self.events.take(), link: self.link.clone() };
            // If the runtime is shutting down, the task is dropped at once and must not spawn another.
            let guard = self.link.ended.clone().drop_guard();
            let work = (guard, async move { orphan.abort().await });
            in_background(async move {
                let (guard, abort) = work;
                abort.await;
                guard.disarm();
            });
        }
    }
}

impl Reply {
    /// Waits while the worker is behind.
    pub async fn item(&self, value: Value) {
        self.link.send(ToWorker::Item { call: self.call, value }).await;
    }

    /// Resolves when the code has stopped reading, or the worker has died.
    pub async fn abandoned(&self) {
        self.abandoned.cancelled().await;
    }

    pub fn finish(mut self, result: Result<Value, String>) {
        self.result = result;
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let call = self.call;
        self.link.state.lock().calls.remove(&call);
        let message = match std::mem::replace(&mut self.result, Ok(Value::Null)) {
            Ok(value) => ToWorker::Return { call, value },
            Err(message) => ToWorker::Throw { call, message },
        };
        if let Err(mpsc::error::TrySendError::Full(message)) = self.link.outgoing.try_send(message) {
            let link = self.link.clone();
            in_background(async move { link.send(message).await });
        }
    }
}

fn in_background(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(work);
    }
}

impl Link {
    async fn send(&self, message: ToWorker) {
        // If the worker has died, its runs learn so from `cause_of_death`.
        let _ = self.outgoing.send(message).await;
    }

    fn cause_of_death(&self) -> String {
        self.state.lock().cause_of_death.clone().unwrap_or_default()
    }

    fn end(&self, cause: String) {
        self.ended.cancel();
        let runs = {
            let mut state = self.state.lock();
            state.cause_of_death.get_or_insert(cause);
            std::mem::take(&mut state.runs)
        };
        drop(runs);
    }

    async fn serve(
        self: Arc<Self>,
        process: Supervised,
        reader: OwnedReadHalf,
        mut writer: OwnedWriteHalf,
        mut queue: mpsc::Receiver<ToWorker>,
    ) {
        let write = async {
            while let Some(message) = queue.recv().await {
                let mut line = serde_json::to_vec(&message)?;
                line.push(b'\n');
                // If the worker has gone, the reader finds out why.
                let _ = writer.write_all(&line).await;
            }
            io::Result::Ok(())
        };
        let read = async {
            match self.read(reader).await {
                Some(cause) => cause,
                None => process.exit().await.describe_worker(),
            }
        };
        self.end(tokio::select! {
            cause = read => cause,
            Err(error) = write => format!("the TypeScript worker could not be reached: {error}"),
            () = self.ended.cancelled() => "the capsule stopped".to_owned(),
        });
    }

    /// Hands each message to its run. Returns why the worker must end, or `None` if it has hung up.
    async fn read(self: &Arc<Self>, reader: OwnedReadHalf) -> Option<String> {
        let mut reader = BufReader::new(reader);
        loop {
            let mut line = Vec::new();
            (&mut reader).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line).await.ok()?;
            if !line.ends_with(b"\n") && line.len() <= MAX_LINE_BYTES {
                return None;
            }
            let (run, event) = match serde_json::from_slice(&line) {
                Ok(ToNode::Print { run, stream, text }) => (run, RunEvent::Output(stream, text)),
                Ok(ToNode::Done { run, value }) => (run, RunEvent::Done(Ok(value))),
                Ok(ToNode::Failed { run, error }) => (run, RunEvent::Done(Err(error))),
                Ok(ToNode::Call { run, call, method, args }) => match self.open_call(call) {
                    Some(reply) => (run, RunEvent::Call(Call { method, args, reply })),
                    None => return Some(format!("the code made more than {MAX_OPEN_CALLS} calls at once")),
                },
                Ok(ToNode::Cancel(call)) => {
                    self.state.lock().calls.get(&call).inspect(|abandoned| abandoned.cancel());
                    continue;
                }
                Ok(ToNode::Fatal(cause)) => return Some(cause),
                Err(error) => return Some(format!("the TypeScript worker sent a value that cannot be read: {error}")),
            };
            let sender = match event {
                RunEvent::Done(_) => self.state.lock().runs.remove(&run),
                _ => self.state.lock().runs.get(&run).cloned(),
            };
            if let Some(sender) = sender {
                let _ = sender.send(event).await;
            }
        }
    }

    fn open_call(self: &Arc<Self>, call: u32) -> Option<Reply> {
        let (mut state, abandoned) = (self.state.lock(), self.ended.child_token());
        if state.calls.len() >= MAX_OPEN_CALLS || state.calls.insert(call, abandoned.clone()).is_some() {
            return None;
        }
        Some(Reply { call, abandoned, result: Err("the call was cancelled".to_owned()), link: self.clone() })
    }
}

impl crate::Exit {
    fn describe_worker(self) -> String {
        let cause = self.reason.unwrap_or_else(|| format!("exit code {}; is the code nested very deeply?", self.code));
        format!("the TypeScript worker crashed ({cause})")
    }
}
