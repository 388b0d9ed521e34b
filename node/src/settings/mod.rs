//! What an operator can set. Each setting is declared once, and is a flag, a `FASCICLE_*` variable and a TOML key.

mod depth;
mod file;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use fascicle_capsule::Sandbox;
use fascicle_wire::json::MAX_DEPTH;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

pub(crate) const DEFAULT_PORT: u16 = 7420;

/// How a [`Node`](crate::Node) runs.
#[derive(Clone, Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The node's folder [default: fascicle, in your standard data folder]
    #[arg(long, env = "FASCICLE_DATA", value_name = "DIR")]
    pub data: Option<PathBuf>,

    /// Where clients connect: one port, UDP for QUIC and TCP for HTTP. Port 0 picks a free one and keeps it
    #[arg(long, env = "FASCICLE_LISTEN", value_name = "ADDR", default_value_t = Settings::default().listen)]
    pub listen: SocketAddr,

    /// An agent's folder, to deploy at start and whenever it changes. Repeat it for more
    #[arg(long, env = "FASCICLE_AGENT", value_name = "DIR")]
    pub agent: Vec<PathBuf>,

    /// What confines commands: auto (the strongest that the host allows), landlock (no namespaces) or off
    #[arg(long, env = "FASCICLE_SANDBOX", value_name = "KIND", default_value = "auto")]
    pub sandbox: Sandbox,

    /// Joins the cluster that printed this invitation. A node that is already a member ignores it
    #[arg(long, env = "FASCICLE_JOIN", value_name = "INVITE", hide_env_values = true, help_heading = "Cluster")]
    pub join: Option<String>,

    /// The name or address by which other machines reach this one
    #[arg(long, env = "FASCICLE_ADVERTISE", value_name = "HOST", help_heading = "Cluster")]
    pub advertise: Option<String>,

    /// Where other nodes connect, over UDP [default: the port after --listen]
    #[arg(long, env = "FASCICLE_PEER_LISTEN", value_name = "ADDR", help_heading = "Cluster")]
    pub peer_listen: Option<SocketAddr>,

    /// The HOST:PORT by which other nodes reach --peer-listen, behind NAT or a port mapping
    #[arg(long, env = "FASCICLE_PEER_ADVERTISE", value_name = "ADDR", help_heading = "Cluster")]
    pub peer_advertise: Option<String>,

    /// How long a node may be down before its replicas are made again on others
    #[arg(long, env = "FASCICLE_REPLACE_AFTER_S", value_name = "SECONDS", help_heading = "Cluster")]
    #[arg(default_value_t = Settings::default().replace_after_s)]
    pub replace_after_s: u64,

    /// How many shards a new cluster has. It cannot change later
    #[arg(long, env = "FASCICLE_SHARDS", value_name = "N", default_value_t = Settings::default().shards)]
    #[arg(help_heading = "Cluster")]
    pub shards: u16,

    /// Your own certificate chain for HTTP, as PEM. It is read again when it is renewed
    #[arg(long, env = "FASCICLE_TLS_CERT", value_name = "FILE", help_heading = "HTTP")]
    pub tls_cert: Option<PathBuf>,

    /// The key of --tls-cert, as PEM
    #[arg(long, env = "FASCICLE_TLS_KEY", value_name = "FILE", help_heading = "HTTP")]
    pub tls_key: Option<PathBuf>,

    /// A web origin whose pages may call this node, such as https://app.example.com. Repeat it for more
    #[arg(long, env = "FASCICLE_CORS_ORIGIN", value_name = "ORIGIN", value_delimiter = ',', help_heading = "HTTP")]
    pub cors_origin: Vec<String>,

    /// Deletes a closed thread once it is this old, such as 30days [default: never]
    #[arg(long, env = "FASCICLE_RETAIN_CLOSED", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[arg(help_heading = "Retention")]
    #[serde(deserialize_with = "duration")]
    pub retain_closed: Option<Duration>,

    /// Deletes any thread that has had no entry and no work for this long [default: never]
    #[arg(long, env = "FASCICLE_RETAIN_IDLE", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[arg(help_heading = "Retention")]
    #[serde(deserialize_with = "duration")]
    pub retain_idle: Option<Duration>,

    /// How often the bytes of deleted threads are erased from the disk. It copies each shard that had a deletion
    #[arg(long, env = "FASCICLE_ERASE_EVERY", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[arg(default_value = "24h", help_heading = "Storage")]
    #[serde(deserialize_with = "duration")]
    pub erase_every: Duration,

    /// The time between two scans of stored history for damage. The first follows each start
    #[arg(long, env = "FASCICLE_SCAN_EVERY", value_name = "TIME", value_parser = humantime::parse_duration)]
    #[arg(default_value = "24h", help_heading = "Storage")]
    #[serde(deserialize_with = "duration")]
    pub scan_every: Duration,

    /// Which messages go to stderr: error, warn, info, debug, or a filter such as warn,fascicle=debug
    #[arg(long, env = "FASCICLE_LOG", value_name = "FILTER", default_value_t = Settings::default().log)]
    #[arg(help_heading = "Logs")]
    pub log: String,

    /// The form of those messages
    #[arg(long, env = "FASCICLE_LOG_FORMAT", value_name = "FORMAT", value_enum, default_value_t)]
    #[arg(ignore_case = true, help_heading = "Logs")]
    pub log_format: LogFormat,

    #[command(flatten, next_help_heading = "Limits")]
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    #[serde(alias = "JSON")]
    Json,
}

/// The ceilings that keep a node's memory bounded.
#[derive(Clone, Debug, Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The largest request body
    #[arg(long, env = "FASCICLE_REQUEST_BYTES", value_name = "N", default_value_t = Limits::default().request_bytes)]
    pub request_bytes: usize,

    /// The largest entry, as it is stored
    #[arg(long, env = "FASCICLE_ENTRY_BYTES", value_name = "N", default_value_t = Limits::default().entry_bytes)]
    pub entry_bytes: usize,

    /// How deeply the free-form JSON in an entry, a message or a context may nest. 128 is also the most
    #[arg(long, env = "FASCICLE_JSON_DEPTH", value_name = "N", default_value_t = Limits::default().json_depth)]
    pub json_depth: usize,

    /// The longest id, name or group of a thread
    #[arg(long, env = "FASCICLE_THREAD_ID_BYTES", value_name = "N")]
    #[arg(default_value_t = Limits::default().thread_id_bytes)]
    pub thread_id_bytes: usize,

    /// Seconds that a command may run, unless its agent sets capsule.time_s
    #[arg(long, env = "FASCICLE_COMMAND_S", value_name = "N", default_value_t = Limits::default().command_s)]
    pub command_s: u64,

    /// The memory for request bodies, all together. Past it the answer is "busy"
    #[arg(long, env = "FASCICLE_BODIES_BYTES", value_name = "N", default_value_t = Limits::default().bodies_bytes)]
    pub bodies_bytes: usize,

    /// The memory for the newest entries of watched threads, all together
    #[arg(long, env = "FASCICLE_TAILS_BYTES", value_name = "N", default_value_t = Limits::default().tails_bytes)]
    pub tails_bytes: usize,

    /// How much the log takes in between checkpoints. It bounds the memory for new entries, and the replay at start
    #[arg(long, env = "FASCICLE_CHECKPOINT_BYTES", value_name = "N")]
    #[arg(default_value_t = Limits::default().checkpoint_bytes)]
    pub checkpoint_bytes: u64,

    /// How many HTTP connections are served at once. Past it the answer is "busy"
    #[arg(long, env = "FASCICLE_HTTP_CONNECTIONS", value_name = "N")]
    #[arg(default_value_t = Limits::default().http_connections)]
    pub http_connections: usize,

    /// Seconds that an HTTP connection has to show a token, and that a request body may stall
    #[arg(long, env = "FASCICLE_STALL_S", value_name = "N", default_value_t = Limits::default().stall_s)]
    pub stall_s: u64,

    /// Seconds after which a silent HTTP connection is closed. Streams send keep-alives well within it
    #[arg(long, env = "FASCICLE_IDLE_S", value_name = "N", default_value_t = Limits::default().idle_s)]
    pub idle_s: u64,
}

impl Default for Settings {
    fn default() -> Self {
        let log = fascicle_log::Options::new("");
        Self {
            data: None,
            listen: (Ipv4Addr::LOCALHOST, DEFAULT_PORT).into(),
            agent: Vec::new(),
            sandbox: Sandbox::Auto,
            join: None,
            advertise: None,
            peer_listen: None,
            peer_advertise: None,
            replace_after_s: 300,
            shards: 12,
            tls_cert: None,
            tls_key: None,
            cors_origin: Vec::new(),
            retain_closed: None,
            retain_idle: None,
            erase_every: log.erase_every,
            scan_every: log.scan_every,
            // openraft warns of races that are routine for it.
            log: "warn,fascicle=info,openraft=error,rmcp=off".into(),
            log_format: LogFormat::default(),
            limits: Limits::default(),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        let log = fascicle_log::Options::new("");
        Self {
            request_bytes: 32 << 20,
            entry_bytes: 16 << 20,
            json_depth: MAX_DEPTH,
            thread_id_bytes: 200,
            command_s: 300,
            bodies_bytes: 256 << 20,
            tails_bytes: log.tail_budget_bytes,
            checkpoint_bytes: log.checkpoint_bytes,
            http_connections: 50_000,
            stall_s: 10,
            idle_s: 120,
        }
    }
}

impl Settings {
    /// A node in `data`, on a free loopback port.
    pub fn local(data: impl Into<PathBuf>) -> Self {
        Self { data: Some(data.into()), listen: (Ipv4Addr::LOCALHOST, 0).into(), ..Self::default() }
    }

    pub(crate) fn check(&self) -> anyhow::Result<()> {
        let limits = &self.limits;
        let ranges = [
            ("shards", self.shards.into(), 1, 256),
            ("request-bytes", limits.request_bytes as u64, 1024, 512 << 20),
            ("entry-bytes", limits.entry_bytes as u64, 512, 256 << 20),
            ("json-depth", limits.json_depth as u64, 1, MAX_DEPTH as u64),
            ("thread-id-bytes", limits.thread_id_bytes as u64, 64, 255),
            ("bodies-bytes", limits.bodies_bytes as u64, limits.request_bytes as u64, 1 << 40),
            ("checkpoint-bytes", limits.checkpoint_bytes, 1024, 1 << 40),
            ("http-connections", limits.http_connections as u64, 1, 1 << 24),
            ("command-s", limits.command_s, 1, 1_000_000_000),
            ("stall-s", limits.stall_s, 1, 86_400),
            ("idle-s", limits.idle_s, 1, 86_400),
        ];
        for (name, value, least, most) in ranges {
            anyhow::ensure!((least..=most).contains(&value), "--{name} is {value}; set it from {least} to {most}");
        }
        for (name, time) in [("retain-closed", self.retain_closed), ("retain-idle", self.retain_idle)] {
            // Elsewhere a zero often means "for ever", and here it would delete everything.
            let is_sound = time.is_none_or(|time| time >= Duration::from_secs(1));
            anyhow::ensure!(is_sound, "--{name} must be at least 1s; leave it out to keep threads for ever");
        }
        for (name, time) in [("erase-every", self.erase_every), ("scan-every", self.scan_every)] {
            anyhow::ensure!(time >= Duration::from_secs(1), "--{name} must be at least 1s");
        }
        anyhow::ensure!(self.tls_cert.is_some() == self.tls_key.is_some(), "give both --tls-cert and --tls-key");
        Ok(())
    }
}

/// The folder that `--data` names, or else the user's standard one.
pub(crate) fn data_dir(given: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    given
        .or_else(|| Some(directories::BaseDirs::new()?.data_dir().join("fascicle")))
        .ok_or_else(|| anyhow::anyhow!("this user has no home folder; name a data folder with --data DIR"))
}

fn duration<'de, D: Deserializer<'de>, T: From<Duration>>(deserializer: D) -> Result<T, D::Error> {
    humantime::parse_duration(&String::deserialize(deserializer)?).map(T::from).map_err(D::Error::custom)
}
