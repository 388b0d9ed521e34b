//! Many small tests on one cluster of three nodes, with one kill for all of them.
//!
//! A scene has a Council group of its own. It sets things up, calls [`Scene::kill`], and checks what holds afterwards.
//! The node that owns the shard [`DYING`] is killed once every scene has got that far.

use std::cell::RefCell;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use rustix::process::Signal;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::LocalSet;

use super::*;

/// Shards. The owner of the first is killed.
pub const DYING: u8 = 0;
pub const LIVING: u8 = 1;

/// More scenes at once would starve unoptimised nodes into elections.
const AT_ONCE: usize = 3;

/// The agents, each with what follows [`POLICY`] in its `agent.toml`.
const AGENTS: [(&str, &str); 4] = [
    ("helper", "proc = true\n"),
    ("reader", "proc = { allow = [\"ls *\", \"echo *\"] }\n"),
    ("hasty", "proc = true\n[capsule]\ntime_s = 1\n"),
    ("wary", "proc = \"escalate\"\n[limits]\nsubagent_children = 3\n"),
];

#[derive(Clone, Copy)]
pub struct Act {
    pub name: &'static str,
    /// The shard of its group's log.
    pub shard: u8,
    pub play: fn(Scene) -> LocalBoxFuture<'static, ()>,
}

/// Lists scenes, after the shard of their groups' logs.
macro_rules! acts {
    ($shard:ident: $($scene:ident),* $(,)?) => {
        vec![$(Act { name: stringify!($scene), shard: $shard, play: |scene| Box::pin($scene(scene)) }),*]
    };
}
pub(super) use acts;

/// It dereferences to a node that stays alive.
pub struct Scene {
    pub group: String,
    pub provider: Arc<Provider>,
    number: usize,
    node: Http,
    model: Model,
    turn: RefCell<Option<OwnedSemaphorePermit>>,
    turns: Arc<Semaphore>,
    /// The kill waits until all of these are dropped.
    not_ready: RefCell<Option<mpsc::Sender<()>>>,
    killed: tokio_util::sync::CancellationToken,
}

pub async fn perform(acts: Vec<Act>) {
    let model = Model::default();
    let provider = Arc::new(model.provider().await);
    let served = provider.clone();
    let mut cluster = Cluster::start_with(3, move |launch| with_agents(launch, &served)).await;
    let doomed = in_shard("", DYING);
    let gateway = (cluster.owner(&doomed).await + 1) % 3;

    let (turns, killed) = (Arc::new(Semaphore::new(AT_ONCE)), tokio_util::sync::CancellationToken::new());
    let ((not_ready, mut all_ready), scenes) = (mpsc::channel(1), LocalSet::new());
    let mut playing = Vec::new();
    for (number, Act { name, shard, play }) in acts.into_iter().enumerate() {
        let scene = Scene {
            group: in_shard(&format!("council:g{number}"), shard)["council:".len()..].to_owned(),
            provider: provider.clone(),
            number,
            node: cluster.nodes[gateway].clone(),
            model: model.clone(),
            turn: RefCell::default(),
            turns: turns.clone(),
            not_ready: Some(not_ready.clone()).into(),
            killed: killed.clone(),
        };
        let played = scenes.spawn_local(async move {
            scene.take_turn().await;
            play(scene).await;
        });
        playing.push((name, played));
    }
    drop(not_ready);
    let direct = async {
        all_ready.recv().await;
        let victim = owner_other_than(&cluster, &doomed, gateway).await;
        cluster.nodes[victim].kill();
        killed.cancel();
        let mut failed = Vec::new();
        for (name, played) in playing {
            failed.extend(played.await.is_err().then_some(name));
        }
        assert!(failed.is_empty(), "these scenes failed, each with its panic above: {failed:#?}");
    };
    scenes.run_until(direct).await;
}

fn with_agents(mut launch: Launch, provider: &Provider) -> Launch {
    for (name, toml) in AGENTS {
        let (toml, folder) = (provider.agent_toml(name) + POLICY + toml, launch.root().join(name));
        write_files(&folder, &[("agent.toml", &toml), (".env", "TOKEN=a-secret-value\n")]);
        launch = launch.flags([Path::new("--agent"), &folder]);
    }
    launch.env(Provider::KEY_ENV, Provider::KEY)
}

/// An id of the length of a minted one names its shard as that does.
fn in_shard(name: &str, shard: u8) -> String {
    format!("{name:_<20}-{shard:02x}")
}

/// An election that nobody planned may have given the shard to the node that the scenes talk to.
async fn owner_other_than(cluster: &Cluster, thread: &str, spared: usize) -> usize {
    let owner = async || {
        let owner = cluster.owner(thread).await;
        if owner == spared {
            cluster.nodes[spared].signal(Signal::STOP);
            let is_other = |leader| leader != spared as u64 + 1;
            cluster
                .status("another owner", |status| status.shards[shard_of(thread)].leader.is_some_and(is_other))
                .await;
            cluster.nodes[spared].signal(Signal::CONT);
        }
        (owner != spared).then_some(owner)
    };
    until("an owner to kill", owner).await
}

impl Deref for Scene {
    type Target = Http;

    fn deref(&self) -> &Http {
        &self.node
    }
}

impl Scene {
    async fn take_turn(&self) {
        let turn = self.turns.clone().acquire_owned().await.ok();
        self.turn.replace(turn);
    }

    /// Returns once the node has been killed. Its shard has no owner yet.
    pub async fn kill(&self) {
        drop((self.turn.take(), self.not_ready.take()));
        self.killed.cancelled().await;
        self.take_turn().await;
    }

    /// Creates a thread with these fields. Ids sort as their names do.
    pub async fn create(&self, name: &str, shard: u8, fields: Value) -> String {
        let id = in_shard(&format!("s{}-{name}", self.number), shard);
        self.patiently("/v1/threads", merged(json!({"id": id, "agent": "helper"}), fields)).await;
        id
    }

    pub async fn member(&self, name: &str, shard: u8) -> String {
        self.create(name, shard, json!({"group": self.group})).await
    }

    /// Creates a token, and gives its id and a client that uses it.
    pub async fn token(&self, fields: Value) -> (String, Http) {
        let issued = self.patiently("/v1/tokens", merged(json!({"scopes": ["read", "send"]}), fields)).await;
        (field([&issued], "id")[0].to_owned(), self.with_token(field([&issued], "token")[0]))
    }

    pub fn open(&self, gate: &str) {
        self.model.gate(gate).open();
    }

    /// Returns once the member's model has begun to answer.
    pub async fn answering(&self, member: &str) {
        self.wait_for(member, "axon:agent:message:delta").await;
    }

    pub fn route(&self, rest: &str) -> String {
        format!("/v1/councils/{}/{rest}", self.group)
    }

    pub async fn try_read(&self, rest: &str) -> Answer {
        self.insist("GET", &self.route(rest), None).await
    }

    pub async fn read(&self, rest: &str) -> Value {
        self.try_read(rest).await.ok()
    }

    pub async fn publish_as(&self, person: &Http, content: &str, fields: Value) -> Answer {
        let body = merged(json!({"content": content, "kind": "informational"}), fields);
        person.insist("POST", &self.route("entries"), Some(body)).await
    }

    pub async fn try_publish(&self, content: &str, fields: Value) -> Answer {
        self.publish_as(self, content, fields).await
    }

    /// Publishes as a person, and gives the `entry_id`.
    pub async fn publish(&self, content: &str, fields: Value) -> u64 {
        self.try_publish(content, fields).await.ok()["entry_id"].as_u64().unwrap()
    }

    /// Has a member publish, and gives the entry.
    pub async fn say(&self, member: &str, content: &str, options: Value) -> Value {
        self.value(member, &format!("await say({}, {options})", json!(content))).await
    }

    /// Waits until a request's replies are in these states.
    pub async fn reaches(&self, request: &Value, states: &[&str]) {
        let entry = format!("entries/{request}");
        let is_there = async || field(self.read(&entry).await["replies"].as_array().unwrap(), "state") == states;
        until(&format!("{entry} of {} to be {states:?}", self.group), async || is_there().await.then_some(())).await;
    }
}

fn merged(mut defaults: Value, fields: Value) -> Value {
    defaults.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    defaults
}
