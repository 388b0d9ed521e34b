//! A provider of OpenAI's chat completions on loopback, at the cost of one system call for each token.

use std::cell::RefCell;
use std::io::Write;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, Result};
use memchr::memmem;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

use crate::{Writer, token};

/// The whole answer to any prompt but an endless one.
pub(super) const ANSWER: &str = "Twenty bytes of text";
const ENDLESS: &str = "Never stop, ";
const SHELL: &str = "Run this: ";
const HEAD: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
const CHUNK_START: &str =
    r#"data: {"id":"chatcmpl-loadtest","object":"chat.completion.chunk","created":1700000000,"model":"loadtest","#;
const FINISH: &str = r#""choices":[{"index":0,"delta":{},"finish_reason":"stop"}],"usage":{"prompt_tokens":1,"completion_tokens":1,"total_tokens":2}}"#;
const MAX_REQUEST_BYTES: u64 = 1 << 20;

/// Its answer stays open, for the tokens of this thread.
pub fn endless_prompt(thread: u32) -> String {
    format!("{ENDLESS}{}", token::letters(thread).escape_ascii())
}

/// The model runs this line, which must need no escape in JSON, and then answers.
pub fn shell_prompt(line: &str) -> String {
    format!("{SHELL}{line}")
}

/// An answer that is still open, and what its socket has yet to take.
struct Open {
    stream: TcpStream,
    unsent: Vec<u8>,
}

/// By thread.
type Answers = Rc<RefCell<Vec<Option<Open>>>>;

pub struct Provider {
    base_url: String,
    answers: Answers,
    _listening: JoinSet<()>,
}

impl Provider {
    pub async fn start(threads: u32) -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let listener = socket.listen(4096)?;
        let base_url = format!("http://{}/v1", listener.local_addr()?);
        let answers = Answers::new((0..threads).map(|_| None).collect::<Vec<_>>().into());
        let mut listening = JoinSet::new();
        listening.spawn_local(listen(listener, answers.clone()));
        Ok(Self { base_url, answers, _listening: listening })
    }

    pub fn base_url(&self) -> &str {
        &self.base_url
    }

    /// Waits until every thread's answer is open.
    pub(super) async fn writer(&self) -> Model {
        while self.answers.borrow().iter().any(Option::is_none) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Model { answers: self.answers.clone(), waiting: Vec::new() }
    }
}

async fn listen(listener: TcpListener, answers: Answers) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        // A request that fails here shows up as its run's error.
        connections.spawn_local(serve(stream, answers.clone()));
    }
}

async fn serve(stream: TcpStream, answers: Answers) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut stream = BufReader::new(stream);
    loop {
        let body = request(&mut stream).await?;
        let mut reply = HEAD.to_vec();
        if let Some(at) = memmem::rfind(&body, ENDLESS.as_bytes()) {
            let thread = token::number(body[at + ENDLESS.len()..].first_chunk::<8>().context("no thread is named")?);
            stream.write_all(&reply).await?;
            let open = Open { stream: stream.into_inner(), unsent: Vec::new() };
            *answers.borrow_mut().get_mut(thread as usize).context("no such thread")? = Some(open);
            return Ok(());
        }
        match memmem::find(&body, SHELL.as_bytes()).filter(|_| memmem::find(&body, b"tool_call_id").is_none()) {
            Some(at) => {
                put_call(&mut reply, body[at + SHELL.len()..].split(|&byte| byte == b'"').next().unwrap_or_default())
            }
            None => put_delta(&mut reply, ANSWER.as_bytes()),
        }
        put_chunk(&mut reply, &[CHUNK_START.as_bytes(), FINISH.as_bytes(), b"\n\ndata: [DONE]\n\n"]);
        put_chunk(&mut reply, &[]);
        stream.write_all(&reply).await?;
    }
}

/// The body of the next request.
async fn request(stream: &mut BufReader<TcpStream>) -> Result<Vec<u8>> {
    let (mut request, mut line, mut length) = (stream.take(MAX_REQUEST_BYTES), String::new(), None);
    while request.read_line(&mut line).await? > 2 {
        if let Some(value) = line.to_ascii_lowercase().strip_prefix("content-length:") {
            length = Some(value.trim().parse()?);
        }
        line.clear();
    }
    let mut body = Vec::new();
    request.take(length.context("the request has no length")?).read_to_end(&mut body).await?;
    Ok(body)
}

fn put_delta(out: &mut Vec<u8>, text: &[u8]) {
    let (before, after) = (br#""choices":[{"index":0,"delta":{"content":""#, b"\"},\"finish_reason\":null}]}\n\n");
    put_chunk(out, &[CHUNK_START.as_bytes(), before, text, after]);
}

fn put_call(out: &mut Vec<u8>, line: &[u8]) {
    let arguments = json!({"code": String::from_utf8_lossy(line)}).to_string();
    let call =
        json!({"index": 0, "id": "c1", "type": "function", "function": {"name": "shell", "arguments": arguments}});
    let choices = json!([{"index": 0, "delta": {"tool_calls": [call]}}]);
    put_chunk(out, &[format!("{CHUNK_START}\"choices\":{choices}}}\n\n").as_bytes()]);
}

fn put_chunk(out: &mut Vec<u8>, parts: &[&[u8]]) {
    write!(out, "{:x}\r\n", parts.iter().map(|part| part.len()).sum::<usize>()).expect("a Vec takes any write");
    parts.iter().for_each(|part| out.extend_from_slice(part));
    out.extend_from_slice(b"\r\n");
}

/// Writes tokens into open answers. Nothing acknowledges them.
pub(super) struct Model {
    answers: Answers,
    /// The threads that have something unsent.
    waiting: Vec<u32>,
}

impl Writer for Model {
    fn append(&mut self, thread: u32, tokens: Range<u32>) {
        if let Some(open) = &mut self.answers.borrow_mut()[thread as usize] {
            self.waiting.extend(open.unsent.is_empty().then_some(thread));
            tokens.for_each(|index| put_delta(&mut open.unsent, &token::text(thread, index)));
        }
    }

    fn poll_acknowledged(&mut self, cx: &mut Context<'_>) -> Poll<Result<u32>> {
        let mut answers = self.answers.borrow_mut();
        for thread in std::mem::take(&mut self.waiting) {
            let Some(Open { stream, unsent }) = &mut answers[thread as usize] else { continue };
            while !unsent.is_empty()
                && let Poll::Ready(written) = Pin::new(&mut *stream).poll_write(cx, unsent)
            {
                unsent.drain(..written.context("a run hung up on its provider")?);
            }
            self.waiting.extend((!unsent.is_empty()).then_some(thread));
        }
        Poll::Pending
    }
}
