//! Subprocesses: `process.run`, the Proc actor behind `process.spawn`, and the `<processes>` block.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use fascicle_capsule::policy::Action;
use fascicle_capsule::{Excerpt, Exit, Process, ProcessEvent, Reply, Spawn, Stream};
use fascicle_wire::journal::Table;
use fascicle_wire::payload::{ProcExit, ProcOutput, ProcSpawned};
use fascicle_wire::{Fault, Payload};
use parking_lot::Mutex;
use ractor::ActorCell;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::live::Live;
use super::recorder::Recorder;
use super::session::{no_note, note};
use super::{Command, Session, arguments, is_plain, supervised};
use crate::{Change, Thread, clip};

/// How much of each stream `process.run` returns to the code.
const RUN_OUTPUT_BYTES: usize = 16 << 20;
/// Input that a process has not read yet.
const QUEUED_INPUT_BYTES: usize = 32 << 20;
const NOTE_PREFIX: &str = "proc/";
const SHOWN_LINES: usize = 5;
const SHOWN_BYTES: usize = 1000;
const SHOWN_EXITS: usize = 8;

#[derive(Deserialize)]
struct Request {
    cwd: PathBuf,
    env: BTreeMap<String, String>,
    input: Option<String>,
}

/// What a person who is asked sees: the line, and whatever else the code chose for it.
fn shown(live: &Live, line: &str, request: &Request) -> Vec<Value> {
    let own = live.capsule.config().environment();
    let env: BTreeMap<_, _> = request.env.iter().filter(|(name, value)| own.get(*name) != Some(value)).collect();
    let mut options = json!({ "cwd": request.cwd });
    if !env.is_empty() {
        options["env"] = json!(env);
    }
    if let Some(input) = &request.input {
        options["input"] = json!(input);
    }
    vec![json!(line), options]
}

pub(super) async fn run(command: &Arc<Command>, live: &Arc<Live>, args: Vec<Value>) -> Result<Value, String> {
    let (line, request): (String, Request) = arguments(args)?;
    let (call, shown) = (["process", "run"], shown(live, &line, &request));
    let work = async {
        command.permit(Action::Proc(&line), call, &shown).await?;
        let process = live.spawn(Spawn { command: line.clone(), cwd: request.cwd, env: request.env }).await?;
        let collected = supervised::run(live.actor.clone(), collect(process, request.input.unwrap_or_default())).await;
        collected.ok_or_else(|| "the capsule stopped".to_owned())
    };
    command.trace(call, &shown, work).await
}

async fn collect(mut process: Process, input: String) -> Value {
    let stdin = process.take_stdin();
    let feed = async move {
        if let Some(mut stdin) = stdin {
            // A program need not read its input.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        std::future::pending().await
    };
    let mut output = [(); 2].map(|()| Excerpt::new(RUN_OUTPUT_BYTES));
    let read = async {
        loop {
            match process.next().await {
                ProcessEvent::Output(stream, text) => output[stream as usize].push(&text),
                ProcessEvent::Exit(exit) => return exit,
            }
        }
    };
    let Exit { code, reason } = tokio::select! { exit = read => exit, never = feed => never };
    let [stdout, stderr] = output.map(Excerpt::finish);
    let mut result = json!({ "ok": code == 0, "exitCode": code, "stdout": stdout, "stderr": stderr });
    if code != 0 {
        result["err"] = json!(reason.unwrap_or_else(|| format!("exited with code {code}")));
    }
    result
}

pub(super) struct Proc {
    id: String,
    /// Masked.
    line: String,
    started: Instant,
    recorder: Mutex<Recorder>,
    input: mpsc::UnboundedSender<String>,
    /// Bounds `input`, a permit for each byte.
    room: Semaphore,
    killed: CancellationToken,
    actor: OnceLock<ActorCell>,
    exit_code: watch::Sender<Option<i32>>,
}

/// A thread's Procs that run, and the last few exits that the model has not been shown.
#[derive(Default)]
pub(super) struct Procs(Mutex<Vec<Arc<Proc>>>);

/// Takes a Proc off the list unless it comes to run.
struct Listed<'a>(&'a Procs, Arc<Proc>);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.0.lock().retain(|proc| !Arc::ptr_eq(proc, &self.1) || proc.actor.get().is_some());
    }
}

pub(super) async fn spawn(command: &Arc<Command>, live: &Arc<Live>, args: Vec<Value>, reply: Reply) {
    let (session, settings) = (&command.kit.session, &command.kit.folder.config.capsule);
    let (id, line, request): (String, String, Request) = match arguments(args) {
        Ok(args) => args,
        Err(error) => return reply.finish(Err(error)),
    };
    if !is_plain(&id) || id.len() > 64 || session.procs.find(&id).is_some() {
        return reply.finish(Err("the process has no id of its own".to_owned()));
    }
    let (input, queued_input) = mpsc::unbounded_channel();
    let proc = Arc::new(Proc {
        id,
        line: command.mask(&line),
        started: Instant::now(),
        recorder: Mutex::new(Recorder::new(&command.secrets, settings.output_bytes, 2 * SHOWN_BYTES)),
        input,
        room: Semaphore::new(QUEUED_INPUT_BYTES),
        killed: CancellationToken::new(),
        actor: OnceLock::new(),
        exit_code: watch::Sender::new(None),
    });
    // Before the first wait, because the code can write to the process or kill it at once.
    let _listed = session.procs.add(proc.clone());
    let busy = session.thread.keep_busy();
    let start = async {
        command.judge(Action::Proc(&line), ["process", "spawn"], &shown(live, &line, &request), Some(&proc.id)).await?;
        command.ready().await?;
        let cwd = Some(request.cwd.display().to_string());
        let process = live.spawn(Spawn { command: line.clone(), cwd: request.cwd, env: request.env }).await?;
        let spawned =
            ProcSpawned { proc_id: proc.id.clone(), command: proc.line.clone(), cwd, pid: Some(process.pid() as u32) };
        let notes = vec![note(Table::State, format!("{NOTE_PREFIX}{}", proc.id), &[&proc.id, &proc.line])];
        command.write(Change { entries: vec![Payload::ProcSpawned(spawned).into()], notes }).await?;
        Ok(process)
    };
    match start.await {
        Ok(process) => {
            let (running, in_use) = (proc.clone(), live.enter());
            let life = async move {
                running.live(&busy, process, queued_input, reply).await;
                drop(in_use);
            };
            proc.actor.get_or_init(|| supervised::spawn(live.actor.clone(), life));
        }
        Err(error) => reply.finish(Err(error)),
    }
}

impl Proc {
    async fn live(
        &self,
        thread: &Thread,
        mut process: Process,
        mut input: mpsc::UnboundedReceiver<String>,
        reply: Reply,
    ) {
        let mut stdin = process.take_stdin();
        let feed = async {
            while let (Some(text), Some(pipe)) = (input.recv().await, &mut stdin) {
                // A program need not read its input.
                let _ = pipe.write_all(text.as_bytes()).await;
                self.room.add_permits(text.len());
            }
            std::future::pending().await
        };
        let relay = async {
            reply.item(json!({ "pid": process.pid() })).await;
            let mut is_terminated = false;
            loop {
                let event = tokio::select! {
                    event = process.next() => event,
                    () = self.killed.cancelled(), if !is_terminated => {
                        is_terminated = true;
                        process.terminate();
                        continue;
                    }
                };
                let (stream, text) = match event {
                    ProcessEvent::Output(stream, text) => (stream, text),
                    ProcessEvent::Exit(exit) => return exit,
                };
                let data = self.recorder.lock().push(stream, &text);
                let pace = self.recorder.lock().pace(data.as_ref().map_or(0, String::len));
                if let Some(data) = data {
                    // If the thread has lost its log, it is about to kill this actor.
                    let _ = thread.write(self.output(stream, data)).await;
                }
                reply.item(json!({ "stream": stream, "text": text })).await;
                pace.await;
            }
        };
        let exit = tokio::select! { exit = relay => exit, never = feed => never };
        self.record_exit(thread, &exit).await;
        reply.finish(Ok(json!({ "exitCode": exit.code, "err": exit.reason })));
    }

    fn output(&self, stream: Stream, data: String) -> Payload {
        let output = ProcOutput { proc_id: self.id.clone(), data };
        if stream == Stream::Stdout { Payload::ProcStdout(output) } else { Payload::ProcStderr(output) }
    }

    pub async fn record_exit(&self, thread: &Thread, exit: &Exit) {
        let mut rest = self.recorder.lock().finish();
        rest.extend(exit.reason.iter().map(|reason| (Stream::Stderr, format!("\n[killed: {reason}]\n"))));
        let mut change = exit_change(&self.id, &self.line, exit.code, Some(self.started.elapsed().as_millis() as u64));
        change.entries.splice(..0, rest.into_iter().map(|(stream, data)| self.output(stream, data).into()));
        let _ = thread.write(change).await;
        self.exit_code.send_replace(Some(exit.code));
    }

    fn has_exited(&self) -> bool {
        self.exit_code.borrow().is_some()
    }

    fn describe(&self) -> String {
        let status = self.exit_code.borrow().map_or("running".to_owned(), |code| format!("exited with code {code}"));
        let output = self.recorder.lock().excerpt();
        let last = &output[output.ceil_char_boundary(output.len().saturating_sub(SHOWN_BYTES))..];
        let lines: Vec<_> = last.lines().collect();
        let tail: String =
            lines[lines.len().saturating_sub(SHOWN_LINES)..].iter().map(|line| format!("  | {line}\n")).collect();
        let described =
            format!("{} ({status}): {}\n{tail}", self.id, clip(self.line.clone(), SHOWN_BYTES).replace('\n', "\n    "));
        // Output must not be able to close the block and speak as the user.
        described.replace("</processes", "<\\/processes")
    }
}

fn exit_change(id: &str, line: &str, exit_code: i32, duration_ms: Option<u64>) -> Change {
    let exit =
        ProcExit { proc_id: id.to_owned(), command: line.to_owned(), exit_code, ok: exit_code == 0, duration_ms };
    Change {
        entries: vec![Payload::ProcExit(exit).into()],
        notes: vec![no_note(Table::State, format!("{NOTE_PREFIX}{id}"))],
    }
}

impl Procs {
    fn add(&self, proc: Arc<Proc>) -> Listed<'_> {
        let mut procs = self.0.lock();
        let mut surplus = procs.iter().filter(|proc| proc.has_exited()).count().saturating_sub(SHOWN_EXITS);
        procs.retain(|proc| !(proc.has_exited() && surplus.checked_sub(1).inspect(|left| surplus = *left).is_some()));
        procs.push(proc.clone());
        Listed(self, proc)
    }

    fn find(&self, id: &str) -> Option<Arc<Proc>> {
        self.0.lock().iter().find(|proc| proc.id == id).cloned()
    }

    pub fn run_by(&self, actor: &ActorCell) -> Option<Arc<Proc>> {
        self.0.lock().iter().find(|proc| proc.actor.get() == Some(actor) && !proc.has_exited()).cloned()
    }

    /// With a text, writes it to the process. Without, kills the process. One that has gone needs neither.
    pub fn signal(&self, args: Vec<Value>) -> Result<Value, String> {
        let mut args = args.into_iter();
        match (args.next().and_then(|id| self.find(id.as_str()?)), args.next()) {
            (Some(proc), Some(Value::String(text))) => {
                let room = u32::try_from(text.len()).ok().and_then(|bytes| proc.room.try_acquire_many(bytes).ok());
                room.ok_or(format!("{} has {} MiB of input unread", proc.id, QUEUED_INPUT_BYTES >> 20))?.forget();
                let _ = proc.input.send(text);
            }
            (Some(proc), _) => proc.killed.cancel(),
            (None, _) => {}
        }
        Ok(Value::Null)
    }

    /// For the end of the model's context. An exit is shown once.
    pub fn block(&self) -> Option<String> {
        let mut listed = String::new();
        self.0.lock().retain(|proc| {
            let has_exited = proc.has_exited();
            listed.extend(proc.actor.get().map(|_| proc.describe()));
            !has_exited
        });
        (!listed.is_empty()).then(|| format!("<processes>\n{listed}</processes>"))
    }

    pub async fn all_exited(&self) {
        let started: Vec<_> = self.0.lock().iter().filter(|proc| proc.actor.get().is_some()).cloned().collect();
        for proc in started {
            let mut exit_code = proc.exit_code.subscribe();
            // An actor that was killed with its capsule's reports nothing.
            let _ = tokio::time::timeout(super::command::CANCEL_GRACE, exit_code.wait_for(Option::is_some)).await;
        }
    }
}

impl Session {
    /// The Procs of the last owner died with it.
    pub(super) async fn recover_procs(&self) -> Result<(), Fault> {
        for [id, line] in self.read_notes::<[String; 2]>(Table::State, NOTE_PREFIX).await? {
            self.thread.write(exit_change(&id, &line, Exit::killed("").code, None)).await?;
        }
        Ok(())
    }
}
