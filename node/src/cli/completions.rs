use clap::{Args, CommandFactory};
use clap_complete::Shell;

/// Prints a completion script for your shell
#[derive(Args)]
#[command(after_help = "Example:\n  fascicle completions bash > ~/.local/share/bash-completion/completions/fascicle")]
pub struct Completions {
    /// Your shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut super::Cli::command(), "fascicle", &mut script);
        super::terminal::write(script)
    }
}
