//! The tasks that a crew is given, and the model that carries them out.
//!
//! The model decides by the request alone, so a call that is repeated after a failover asks for the same command again.
//! Only the nodes keep that command from running twice.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::rig::{Gate, Reply, calls, says};

/// The whole text of a message. `tag` is unique in the run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    pub tag: String,
    pub job: Job,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Job {
    /// Streams an answer, slowly enough to be cut.
    Talk,
    /// This and the next two add a line to the file that the tag names.
    Shell,
    /// It also leaves a process running, for the capsule to end.
    TypeScript,
    Subagent,
    /// Publishes the tag, and pings this member.
    Ping(String),
}

pub const SPEECH: [&str; 6] = ["All ", "that ", "is ", "said ", "is ", "kept."];

pub fn answer(request: &Value) -> Reply {
    let messages = request["messages"].as_array().unwrap();
    let mut unanswered = messages.iter().rev().take_while(|message| message["role"] == "user");
    match unanswered.find_map(|message| serde_json::from_str(message["content"].as_str()?).ok()) {
        Some(task) => carry_out(task),
        None => says(["done"]),
    }
}

fn carry_out(Task { tag, job }: Task) -> Reply {
    // The pause is the time in which a fault finds the effect done and its result not yet logged.
    let effect = format!("echo ran >> {tag}; sleep 0.3");
    let (tool, code) = match job {
        Job::Talk => return talk(),
        Job::Shell => ("shell", effect),
        Job::TypeScript => {
            let run = format!("const ran = await process.run({})", json!(effect));
            ("typescript", format!("process.spawn('sleep 100000'); {run}; if (!ran.ok) throw new Error(ran.err)"))
        }
        Job::Subagent => {
            let prompt = json!(Task { tag, job: Job::Shell }).to_string();
            ("typescript", format!("await subagent.request({})", json!(prompt)))
        }
        Job::Ping(peer) => {
            ("typescript", format!("await council.publish('{tag}', {{ kind: 'informational', ping: ['{peer}'] }})"))
        }
    };
    calls([(tool, json!({ "code": code }))])
}

fn talk() -> Reply {
    let gates = SPEECH.map(|_| Gate::default());
    let reply = SPEECH.iter().zip(&gates).fold(Reply::new(), |reply, (word, gate)| reply.text(word).wait(gate));
    tokio::spawn(async move {
        for gate in gates {
            tokio::time::sleep(Duration::from_millis(100)).await;
            gate.open();
        }
    });
    reply.finish("stop")
}
