use std::fs;
use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::Args;
use fascicle_actors::capsule::DECLARATIONS;

use super::terminal;

const TYPES_FILE: &str = "fascicle.d.ts";

const FILES: [(&str, &str); 9] = [
    ("agent.toml", include_str!("scaffold/agent.toml")),
    ("system.md", include_str!("scaffold/system.md")),
    ("tools/notes.ts", include_str!("scaffold/tools/notes.ts")),
    ("pathways/summarize.ts", include_str!("scaffold/pathways/summarize.ts")),
    ("scripts/hello.ts", include_str!("scaffold/scripts/hello.ts")),
    ("tsconfig.json", include_str!("scaffold/tsconfig.json")),
    (".env", "# Secrets, such as OPENAI_API_KEY=...\n"),
    (".gitignore", ".env\nnode_modules/\n"),
    (TYPES_FILE, DECLARATIONS),
];

/// Makes a folder with a working agent
#[derive(Args)]
pub struct Init {
    /// The folder, whose name becomes the agent's. No file in it is overwritten
    dir: PathBuf,

    /// Write only fascicle.d.ts, the type declarations for editors, in place of an older one
    #[arg(long)]
    types: bool,
}

impl Init {
    pub async fn run(self) -> anyhow::Result<()> {
        let dir = self.dir.display();
        let write = |name: &str, text: &str| {
            let path = self.dir.join(name);
            let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text));
            written.with_context(|| format!("cannot write {}", path.display()))
        };
        if self.types {
            return write(TYPES_FILE, DECLARATIONS);
        }
        if self.dir.join("agent.toml").exists() {
            bail!("{dir} already holds an agent; name another folder");
        }
        fs::create_dir_all(&self.dir).with_context(|| format!("cannot make {dir}"))?;
        let name = agent_name(&self.dir.canonicalize()?.file_name().unwrap_or_default().to_string_lossy());
        for (file, text) in FILES {
            if self.dir.join(file).symlink_metadata().is_ok() {
                terminal::note(format_args!("kept your {file}"));
                continue;
            }
            write(file, &text.replace("name = \"agent\"", &format!("name = \"{name}\"")))?;
            if file == ".env" {
                fs::set_permissions(self.dir.join(file), std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
            }
        }
        let dir = super::serve::quoted(&dir.to_string());
        let next = format!(
            "Made the agent {name}. Choose its model in agent.toml. To try it:\n  fascicle serve --agent {dir}\n  \
             fascicle run {name} hello --name Ada\n  fascicle ask {name} hello\n"
        );
        terminal::write(terminal::safe(&next).as_bytes())
    }
}

fn agent_name(folder: &str) -> String {
    let words = folder.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty());
    let name: String = words.collect::<Vec<_>>().join("-").trim_start_matches(['_', '-']).chars().take(64).collect();
    // Every node has a `demo` already.
    if name.is_empty() || name == "demo" { "agent".to_owned() } else { name }
}
