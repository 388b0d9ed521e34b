//! A crew is two agents in a Council group. It works through some tasks, is closed and audited, and is later deleted.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::time::Duration;

use fascicle_client::Client;
use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::model::{Job, SPEECH, Task};
use super::tally::Tally;
use crate::rig::{Doors, ENDINGS, Followers, assert_sound, kind, payloads};

/// A crew's logs must outlast the faults that befall this many later crews.
const KEPT_CREWS: usize = 3;

pub struct Site<'a> {
    pub doors: Doors,
    pub clients: Vec<Client>,
    /// The agent's workspace, which all nodes share and no fault touches.
    pub workspace: &'a Path,
    pub tally: &'a Tally,
}

/// A thread and its whole log.
type Finished = (String, Vec<Value>);

/// A task that a node has accepted.
struct Order {
    task: Task,
    invocation: String,
    seq: usize,
    is_cancelled: bool,
}

impl Site<'_> {
    /// A crew that fails is counted and left as it is, so that one finding does not end a long run.
    pub async fn work_until(&self, is_over: &Cell<bool>, mut random: Rng) {
        let mut kept = VecDeque::new();
        while !is_over.get() || !kept.is_empty() {
            let turn = async {
                if is_over.get() || kept.len() >= KEPT_CREWS {
                    self.retire(kept.pop_front().unwrap()).await;
                } else {
                    kept.push_back(self.run_crew(&mut random).await);
                }
            };
            if AssertUnwindSafe(turn).catch_unwind().await.is_err() {
                self.tally.add("crews that failed", 1);
            }
        }
    }

    async fn run_crew(&self, random: &mut Rng) -> Vec<Finished> {
        let group = format!("crew-{:016x}", random.u64(..));
        let (join, publications) =
            (json!({"agent": "helper", "group": group}), format!("/v1/councils/{group}/entries"));
        let members = [(); 2].map(async |()| text(&self.post("/v1/threads", &join).await["id"]));
        let members = join_all(members).await;
        let client = &self.clients[random.usize(..self.clients.len())];
        let mut followers: Vec<_> = members.iter().map(|id| Followers::start(&self.doors, client, id)).collect();

        let greeting = format!("{group}-greeting");
        self.post(&publications, &json!({"content": greeting, "kind": "informational", "ping": members})).await;
        let shifts = followers
            .iter_mut()
            .enumerate()
            .map(|(own, followers)| self.shift(&members[own], &members[1 - own], followers, random.fork()));
        let orders = join_all(shifts.collect::<Vec<_>>()).await;

        // Every ping must arrive while its recipient is still a member.
        let council = format!("council:{group}");
        let council_log = self.log(&council).await;
        let published = payloads(&council_log, "council:entry");
        let pings_of = |member: &str| -> Vec<_> {
            let is_for_it = |entry: &&&Value| entry["ping"].as_array().unwrap().contains(&member.into());
            published.iter().filter(is_for_it).map(|entry| &entry["content"]).collect()
        };
        assert_eq!(count(&published, "content", &greeting), 1, "in {council}");
        let mut finished = Vec::new();
        for ((member, followers), orders) in members.iter().zip(&mut followers).zip(&orders) {
            let last = *pings_of(member).last().unwrap();
            followers.see(&format!("{last} to reach {member}"), |entry| entry["payload"]["preview"] == *last).await;
            self.post(&format!("/v1/threads/{member}/close"), &json!({})).await;
            let log = self.log(member).await;
            followers.check(member, &log).await;
            let pinged: Vec<_> = payloads(&log, "council:ping").iter().map(|ping| &ping["preview"]).collect();
            assert_eq!(pinged, pings_of(member), "the pings of {member}");
            // A ping that wakes it is queued too.
            let is_task = |input: &&Value| serde_json::from_str::<Task>(&text(&input["content"])).is_ok();
            let tasks = payloads(&log, "input:queued").into_iter().filter(is_task);
            assert_eq!(tasks.count(), orders.len(), "the messages of {member}");
            for order in orders {
                finished.extend(self.audit(member, order, &log, &published).await);
            }
            self.tally.add("pings", pinged.len());
            finished.push((member.clone(), log));
        }
        finished.iter().for_each(|(thread, log)| self.audit_log(thread, log));
        finished.push((council, council_log));
        self.tally.add("crews", 1);
        finished
    }

    /// Gives a member one task of each kind, sometimes queued behind the last one, and waits until all have ended.
    async fn shift(&self, member: &str, peer: &str, followers: &mut Followers, mut random: Rng) -> Vec<Order> {
        let mut jobs = [Job::Talk, Job::Shell, Job::TypeScript, Job::Subagent, Job::Ping(peer.into())];
        random.shuffle(&mut jobs);
        let mut orders = Vec::new();
        for job in jobs {
            let task = Task { tag: format!("task-{:016x}", random.u64(..)), job };
            let message = json!({"content": json!(task).to_string()});
            let accepted = self.post(&format!("/v1/threads/{member}/messages"), &message).await;
            let (invocation, seq) = (text(&accepted["invocationId"]), accepted["seq"].as_u64().unwrap() as usize);
            // A cancelled publication could still land after the audit has read the group's log.
            let is_cancelled = !matches!(task.job, Job::Ping(_)) && random.u8(..8) == 0;
            sleep(Duration::from_millis(random.u64(..if is_cancelled { 400 } else { 1500 }))).await;
            if is_cancelled {
                let (path, body) = (format!("/v1/threads/{member}/cancel"), json!({"invocationId": invocation}));
                // It may have ended already.
                assert!(self.doors.insist("POST", &path, Some(&body)).await.status < 500);
            }
            orders.push(Order { task, invocation, seq, is_cancelled });
        }
        for Order { invocation, .. } in &orders {
            let ends_it = |entry: &Value| ENDINGS.contains(&kind(entry)) && entry["invocationId"] == *invocation;
            followers.see(&format!("{invocation} of {member} to end"), ends_it).await;
        }
        orders
    }

    /// Checks that a task was stored where it was acknowledged, and had its effect no more often than its log says.
    /// Gives its subagent, if one started.
    async fn audit(&self, member: &str, order: &Order, log: &[Value], published: &[&Value]) -> Option<Finished> {
        let Order { task: task @ Task { tag, job }, invocation, seq, is_cancelled } = order;
        let about = format!("{task:?}, the invocation {invocation} of {member}");
        assert_eq!(log[seq - 1]["payload"]["content"], json!(task).to_string(), "{about}");
        let entries_of = |id: &str| Vec::from_iter(log.iter().filter(|entry| entry["invocationId"] == id).cloned());
        let own = entries_of(invocation);
        let ending = own.last().unwrap();
        let is_complete = kind(ending) == "pathway:complete";
        assert!(is_complete || (*is_cancelled && kind(ending) == "pathway:abort"), "{about} ended with {ending}");
        if *job == Job::Talk {
            assert!(!is_complete || crate::rig::answer(&own) == SPEECH.concat(), "{about}");
            return None;
        }

        // A task that was cancelled before its answer stays in the history, where a ping's invocation can take it up.
        let is_its_call = |entry: &&Value| kind(entry) == "tool:call" && entry["payload"].to_string().contains(tag);
        let taken_up = log.iter().find(is_its_call).filter(|_| !is_complete);
        let work = taken_up.map_or(own, |call| entries_of(&text(&call["invocationId"])));
        let (results, children) = (payloads(&work, "tool:result"), payloads(&work, "subagent:start"));
        assert!((usize::from(is_complete)..=1).contains(&results.len()) && children.len() <= 1, "{about}");
        let child = match children.first() {
            // A fault can come between the parent's note of a child and that child's start.
            Some(start) => self.closed_log(&text(&start["id"])).await,
            None => None,
        };
        let results = match job {
            Job::Subagent => child.as_ref().map(|(_, log)| payloads(log, "tool:result")).unwrap_or_default(),
            _ => results,
        };
        let effects = match job {
            Job::Ping(_) => count(published, "content", tag),
            _ => std::fs::read_to_string(self.workspace.join(tag)).unwrap_or_default().lines().count(),
        };
        let allowed = count(&results, "status", "completed")..=results.len().min(1);
        assert!(allowed.contains(&effects), "{about} had {effects} effects, and the results {results:?}");
        self.tally.add("effects", effects);
        self.tally.add("effects whose result a fault or cancel cut off", effects - allowed.start());
        self.tally.add("subagents", child.iter().count());
        child
    }

    fn audit_log(&self, thread: &str, log: &[Value]) {
        assert_eq!(log.last().map(kind), Some("thread:end"), "in {thread}");
        assert_sound(log);
        self.tally.add("entries of agents", log.len());
        for of_kind in ENDINGS.into_iter().chain(["engine:retry", "workspace:moved"]) {
            self.tally.add(of_kind, payloads(log, of_kind).len());
        }
        for result in payloads(log, "tool:result") {
            self.tally.add(&format!("tool:result {}", text(&result["status"])), 1);
        }
    }

    async fn retire(&self, crew: Vec<Finished>) {
        for (thread, log) in crew {
            assert!(self.log(&thread).await == log, "the log of {thread} has changed");
            let path = format!("/v1/threads/{thread}");
            self.doors.insist("DELETE", &path, None).await.ok();
            assert_eq!(self.doors.insist("GET", &path, None).await.status, 410, "{thread}");
            self.tally.add("threads deleted", 1);
        }
    }

    /// `None` if there is no such thread.
    async fn closed_log(&self, thread: &str) -> Option<Finished> {
        let path = format!("/v1/threads/{thread}");
        let settled = async || {
            let answer = self.doors.insist("GET", &path, None).await;
            (answer.status == 404 || answer.body["closed"] == true).then_some(answer.status)
        };
        if crate::rig::until(&format!("{thread} to be closed"), settled).await == 404 {
            return None;
        }
        Some((thread.to_owned(), self.log(thread).await))
    }

    async fn log(&self, thread: &str) -> Vec<Value> {
        let mut page = self.doors.insist("GET", &format!("/v1/threads/{thread}/entries?limit=1000"), None).await.ok();
        assert_eq!(page["hasMore"], false, "{thread} is longer than any crew's");
        std::mem::take(page["entries"].as_array_mut().unwrap())
    }

    async fn post(&self, path: &str, body: &Value) -> Value {
        self.doors.insist("POST", path, Some(body)).await.ok()
    }
}

fn count(values: &[&Value], field: &str, wanted: &str) -> usize {
    values.iter().filter(|value| value[field] == wanted).count()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).to_owned()
}
