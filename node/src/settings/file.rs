//! Lays flags and variables over the settings of a TOML file.

use std::path::Path;

use anyhow::{Context, anyhow};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};

use super::Settings;

impl Settings {
    /// Reads a TOML file. The paths in it are relative to its folder.
    pub fn from_file(path: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut settings: Self = toml::from_str(&text).map_err(|error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
            let line = before.iter().filter(|&&byte| byte == b'\n').count() + 1;
            anyhow!("{}, line {line}: {}", path.display(), error.message())
        })?;
        let folder = path.parent().unwrap_or(path);
        let single = [&mut settings.data, &mut settings.tls_cert, &mut settings.tls_key];
        for named in single.into_iter().flatten().chain(&mut settings.agent) {
            *named = folder.join(&*named);
        }
        Ok(settings)
    }

    /// Takes over what the command line and the environment gave, and leaves the rest.
    pub(crate) fn overlay(mut self, mut given: ArgMatches) -> anyhow::Result<Self> {
        let is_default = |id: &&clap::Id| given.value_source(id.as_str()) == Some(ValueSource::DefaultValue);
        for id in given.ids().filter(is_default).cloned().collect::<Vec<_>>() {
            given.try_clear_id(id.as_str())?;
        }
        self.update_from_arg_matches(&given)?;
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command};

    use super::*;

    fn load(text: &str, flags: &[&str]) -> anyhow::Result<Settings> {
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("node.toml"), text)?;
        let given = Settings::augment_args(Command::new("serve").no_binary_name(true)).get_matches_from(flags);
        Settings::from_file(&folder.path().join("node.toml"))?.overlay(given)
    }

    #[test]
    fn a_flag_wins_over_the_file_and_the_file_over_the_default() {
        let file = "shards = 3\nretain_idle = \"2h\"\n[limits]\nentry_bytes = 600\nidle_s = 7\n";
        let settings = load(file, &["--idle-s", "9"]).unwrap();
        assert_eq!((settings.shards, settings.limits.entry_bytes, settings.limits.idle_s), (3, 600, 9));
        assert_eq!(settings.retain_idle.unwrap().as_secs(), 7200);
        assert_eq!(settings.limits.request_bytes, 32 << 20);
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        assert_eq!(load("\u{feff}shards = 3\r\n\r\n[limits]\r\nidle_s = 7\r\n", &[]).unwrap().shards, 3);
    }

    #[test]
    fn paths_start_from_the_folder_of_the_file() {
        let settings = load("data = \"d\"\nagent = [\"/agents/a\"]", &[]).unwrap();
        assert!(settings.data.unwrap().is_absolute());
        assert_eq!(settings.agent, [Path::new("/agents/a")]);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let error = load("shards = 3\n\nlistn = \"x\"\n", &[]).err().unwrap().to_string();
        assert!(error.contains("node.toml, line 3: unknown field `listn`"), "{error}");
    }
}
