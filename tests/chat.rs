//! `fascicle chat`, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use crate::rig::*;

const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const UP: &str = "\x1b[A";

struct Terminal {
    process: Child,
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
    /// How much of the screen has been expected already.
    read: usize,
}

impl Terminal {
    #[allow(unsafe_code, reason = "the standard library has no pseudo-terminals")]
    fn open(mut command: Command) -> Self {
        let (mut near, mut far) = (0, 0);
        // SAFETY: both pointers are valid, the null ones are optional, and success gives two descriptors that are ours.
        let opened = unsafe {
            assert_eq!(libc::openpty(&mut near, &mut far, null_mut(), null_mut(), null_mut()), 0);
            [near, far].map(|fd| OwnedFd::from_raw_fd(fd))
        };
        // The copies are closed on exec, so other tests' processes do not inherit them.
        let [near, far] = opened.map(|fd| File::from(fd.try_clone().unwrap()));
        let copy = || far.try_clone().unwrap();
        command.stdin(copy()).stdout(copy()).stderr(copy()).env("TERM", "xterm");
        let own_it = move || Ok(rustix::process::setsid().and_then(|_| rustix::process::ioctl_tiocsctty(&far))?);
        // SAFETY: between fork and exec it makes two system calls, and takes no lock.
        let process = unsafe { command.pre_exec(own_it) }.spawn().unwrap();
        let screen = Arc::<Mutex<Vec<u8>>>::default();
        let (mut output, shown) = (near.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                shown.lock().extend_from_slice(&bytes[..count]);
            }
        });
        Self { process, keyboard: near, screen, read: 0 }
    }

    fn screen(&self) -> String {
        String::from_utf8_lossy(&self.screen.lock()).into()
    }

    /// Waits for `text`, after all that was expected before.
    async fn expect(&mut self, text: &str) {
        self.read += text.len() + until(text, async || self.screen()[self.read..].find(text)).await;
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits until the editor has the terminal, which it shows by turning on bracketed paste.
    async fn at_prompt(&mut self, keys: &str) {
        self.expect("\x1b[?2004h").await;
        self.press(keys);
    }

    async fn leave(&mut self) {
        self.at_prompt(CTRL_D).await;
        assert!(until("chat to exit", async || self.process.try_wait().unwrap()).await.success());
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        if std::thread::panicking() {
            eprintln!("--- the screen ---\n{:?}", self.screen());
        }
    }
}

async fn said(node: &Node, thread: &str) -> Vec<String> {
    let log = node.entries(thread).await;
    payloads(&log, "user:message").iter().map(|message| message["content"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn lines_are_edited_answers_stream_and_ctrl_c_cancels_only_the_answer() {
    let looks = calls([("look", json!({"at": "the \x1b]0;title\x07 sky"}))]);
    let replies = [looks, says(["blue \x1b[31m"]), Reply::new().text("half").hang(), Reply::failure(400, "not today")];
    let provider = Provider::start(replies).await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    let mut chat = Terminal::open(node.command(&["chat", "helper", "--thread", &thread]));

    chat.at_prompt("olourx\x7f\x01c\r").await;
    for text in [r"look: the \u{1b}]0;title", "There is no tool", r"blue \u{1b}[31m"] {
        chat.expect(text).await;
    }
    chat.at_prompt(&format!("{UP}?\r")).await;
    chat.expect("half").await;
    chat.press(CTRL_C);
    chat.expect("cancelled").await;
    chat.at_prompt(&format!("dropped{CTRL_C}")).await;
    chat.at_prompt("\x1b[200~two\nlines\x1b[201~\r").await;
    chat.expect("not today").await;
    chat.at_prompt("/reset\r").await;
    chat.expect("forgotten").await;
    chat.leave().await;

    assert_eq!(said(&node, &thread).await, ["colour", "colour?", "two\nlines"]);
    assert!(!chat.screen().contains("blue \x1b") && !chat.screen().contains("\x1b]"));
}

#[tokio::test]
async fn resuming_shows_the_history_and_joins_an_answer_through_a_restart() {
    let provider =
        Provider::start([says(["earlier answer"]), Reply::new().text("unfinished").hang(), says(["whole"])]).await;
    let mut node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper", "name": "notes"})).await;
    node.ask(&thread, "earlier question").await;
    node.send(&thread, "next \x1b[2J").await;
    until("the answer", async || (provider.requests().len() == 2).then_some(())).await;

    let mut chat = Terminal::open(node.command(&["chat", "helper", "--name", "notes"]));
    for text in ["> earlier question", "earlier answer", "> next", "unfinished"] {
        chat.expect(text).await;
    }
    node.restart().await;
    chat.expect("starts again").await;
    chat.expect("whole").await;
    chat.at_prompt(&format!("{UP}{UP}\r")).await;
    chat.expect("ok\r\n").await;
    chat.leave().await;
    assert_eq!(said(&node, &thread).await.pop().unwrap(), "earlier question");
    assert!(chat.screen().matches("earlier answer").count() == 1 && !chat.screen().contains("\x1b[2J"));
}

#[tokio::test]
async fn without_a_terminal_each_line_is_a_message() {
    let provider = Provider::start([says(["first"]), says(["second"])]).await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    write_files(node.launch.root(), &[("lines", "\u{feff}one\r\n\r\ntwo")]);
    let mut command = node.command(&["chat", "helper", "--thread", &thread]);
    command.stdin(File::open(node.launch.root().join("lines")).unwrap());
    let output = run(command).await.ok();
    assert!(output.contains("\nfirst\nsecond\n") && !output.contains('\x1b'), "{output:?}");
    assert_eq!(said(&node, &thread).await, ["one", "two"]);
}

#[tokio::test]
async fn without_a_terminal_a_failed_answer_fails_the_command_and_no_more_is_sent() {
    let provider = Provider::start([Reply::failure(400, "not today")]).await;
    let node = Node::with_agent(&provider).await;
    let thread = node.thread(json!({"agent": "helper"})).await;
    write_files(node.launch.root(), &[("lines", "one\ntwo\n")]);
    let mut command = node.command(&["chat", "helper", "--thread", &thread]);
    command.stdin(File::open(node.launch.root().join("lines")).unwrap());
    run(command).await.failed("not today");
    assert_eq!(said(&node, &thread).await, ["one"]);
}

#[tokio::test]
async fn an_escalation_is_put_to_the_person() {
    let shell = |code: &str| calls([("shell", json!({ "code": code }))]);
    let provider = Provider::start([shell("echo $((6 * 7))"), shell("echo again"), says(["over"])]).await;
    let node = Node::launch().agent(&provider, "[policy]\nproc = \"escalate\"\n", &[]).start().await;
    let mut chat = Terminal::open(node.command(&["chat", "helper"]));

    chat.at_prompt("go\r").await;
    chat.expect(r#"Allow process.shell("echo $((6 * 7))")?"#).await;
    chat.at_prompt("maybe\r").await;
    chat.at_prompt("y\r").await;
    chat.expect("  42").await;
    chat.at_prompt("n once is enough\r").await;
    chat.expect("did not get it: once is enough").await;
    chat.expect("over").await;
    chat.leave().await;
}
