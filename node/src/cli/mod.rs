//! The `fascicle` command. Each subcommand is a file with its arguments and a `run`, and a line in `commands!`.

mod ask;
mod backup;
mod chat;
mod cluster;
mod completions;
mod console;
mod controls;
mod council;
mod deploy;
mod escalations;
mod init;
mod loadtest;
mod run;
mod serve;
mod tail;
mod talk;
mod target;
mod terminal;
mod threads;
mod token;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

/// The help of each comes from the doc comment of its arguments.
macro_rules! commands {
    ($($name:ident($arguments:ty),)*) => {
        #[derive(Subcommand)]
        enum Command { $($name(Box<$arguments>),)* }

        impl Command {
            async fn run(self) -> anyhow::Result<()> {
                match self { $(Self::$name(command) => Box::pin(command.run()).await,)* }
            }
        }
    };
}

commands! {
    Serve(serve::Serve),
    Ask(ask::Ask),
    Chat(chat::Chat),
    Tail(tail::Tail),
    Threads(threads::Threads),
    Cancel(controls::Cancel),
    Hold(controls::Hold),
    Release(controls::Release),
    Close(controls::Close),
    Delete(controls::Delete),
    Console(console::Console),
    Escalations(escalations::Escalations),
    Approve(escalations::Approve),
    Deny(escalations::Deny),
    Init(init::Init),
    Run(run::Run),
    Deploy(deploy::Deploy),
    Undeploy(deploy::Undeploy),
    Agents(deploy::Agents),
    Council(council::Council),
    Cluster(cluster::Cluster),
    Token(token::Token),
    Loadtest(loadtest::Loadtest),
    Backup(backup::Backup),
    Restore(backup::Restore),
    Completions(completions::Completions),
}

/// A cluster node for LLM agents
#[derive(Parser)]
#[command(name = "fascicle", version, max_term_width = 110)]
#[command(after_help = "Start with `fascicle serve`, and in another terminal `fascicle ask demo hello`.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) => return misuse(&error),
    };
    let result = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(command.run());
        // A read of stdin cannot be interrupted, and would hold the exit.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<terminal::ClosedPipe>() => ExitCode::SUCCESS,
        Err(error) => {
            terminal::note(format_args!("fascicle: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn misuse(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let is_cause = |part: &&str| !part.starts_with("Usage:") && !part.starts_with("For more information");
    let parts = text.trim_start_matches("error: ").split("\n\n").take_while(is_cause);
    let cause: Vec<_> = parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    terminal::note(format_args!("fascicle: {}; see --help", cause.join("; ")));
    ExitCode::from(2)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_command_and_argument_has_help() {
        fn check(command: &clap::Command) {
            assert!(command.get_about().is_some(), "{}", command.get_name());
            command.get_arguments().for_each(|argument| assert!(argument.get_help().is_some(), "{argument:?}"));
            command.get_subcommands().for_each(check);
        }
        super::Cli::command().debug_assert();
        check(&super::Cli::command());
    }
}
