use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use super::{console, terminal};
use crate::settings::LogFormat;
use crate::{Node, Settings};

/// Keeps the arguments as they were given, to tell them from the defaults that a file may replace.
pub struct Serve(ArgMatches);

impl Args for Serve {
    fn augment_args(command: Command) -> Command {
        let config = Arg::new("config")
            .long("config")
            .env("FASCICLE_CONFIG")
            .value_name("FILE")
            .value_parser(value_parser!(PathBuf))
            .help("A TOML file of settings. Flags win over variables, and variables over the file");
        Settings::augment_args(command.arg(config)).about("Runs a node").long_about(None)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Serve {
    fn from_arg_matches(given: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(given.clone()))
    }

    fn update_from_arg_matches(&mut self, given: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(given).map(|serve| *self = serve)
    }
}

impl Serve {
    pub async fn run(self) -> anyhow::Result<()> {
        let file = self.0.get_one::<PathBuf>("config").map(|path| Settings::from_file(path)).transpose()?;
        let settings = file.unwrap_or_default().overlay(self.0)?;
        start_logging(&settings)?;
        raise_open_file_limit();

        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        let node = tokio::select! {
            node = Node::start(settings.clone()) => node?,
            () = signalled() => return Ok(()),
        };
        greet(&node, &settings);
        tokio::select! {
            // No shutdown: nothing more may be written to storage that has failed.
            cause = node.failure() => return Err(anyhow!(cause)),
            () = signalled() => tracing::info!("stopping"),
        }
        tokio::select! {
            () = node.shutdown() => Ok(()),
            () = signalled() => Err(anyhow!("stopped at once, on a second signal; nothing acknowledged is lost")),
        }
    }
}

fn start_logging(settings: &Settings) -> anyhow::Result<()> {
    let filter = EnvFilter::try_new(&settings.log).context("--log is not a filter such as warn,fascicle=debug")?;
    let colours = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    let logs = logs.log_internal_errors(false);
    match settings.log_format {
        LogFormat::Text => logs.with_ansi(colours).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    Ok(())
}

/// Each SSE reader takes a descriptor, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}

fn greet(node: &Node, settings: &Settings) {
    let (http, data) = (node.http_url(), node.data_dir().display());
    if settings.log_format == LogFormat::Json {
        return tracing::info!(http, %data, "serving");
    }
    let program = std::env::args().next().unwrap_or_else(|| "fascicle".into());
    let folder = settings.data.as_ref().map(|dir| format!(" --data {}", quoted(&dir.to_string_lossy())));
    let (program, folder) = (quoted(&program), folder.unwrap_or_default());
    // The link holds the root token, and whatever is not a terminal may be a log.
    let console = match node.access() {
        Ok(access) if std::io::stdout().is_terminal() => format!("Its console is at {}", console::link(&access)),
        _ => format!("For a link to its console, run: {program} console{folder}"),
    };
    let greeting = format!(
        "Fascicle {} is serving {http}, and QUIC on the same port.\nIts data and client.json are in {data}\n{console}\n\n\
         Try, in another terminal:\n  {program} ask demo hello{folder}\n  {program} threads{folder}\n\n",
        env!("CARGO_PKG_VERSION"),
    );
    // A node goes on serving whether or not anyone reads this.
    terminal::write(terminal::safe(&greeting).as_bytes()).ok();
}

/// As one word of a shell command.
pub(super) fn quoted(word: &str) -> String {
    if word.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
