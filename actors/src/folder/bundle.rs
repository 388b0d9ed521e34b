//! An agent's published files, as one value.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{CONFIG_FILE, DOTENV_FILE, Dotenv, FolderError, SYSTEM_FILE, text};

/// With base64, a bundle this large still fits the default request limit.
const MAX_BYTES: usize = 20 << 20;
const MAX_FILES: usize = 20_000;
/// Ends a cycle of symbolic links.
const MAX_DEPTH: usize = 32;

/// What is published. Anything else in the folder, such as a workspace or a data folder, stays where it is.
const FILES: [&str; 4] = [CONFIG_FILE, SYSTEM_FILE, "hooks.ts", "package.json"];
const FOLDERS: [&str; 6] = ["tools", "pathways", "middleware", "scripts", "lib", PACKAGES];
const PACKAGES: &str = "node_modules";
/// A package's code, and its declarations in `.d.ts` files, are all that a capsule loads of it.
const PACKAGE_EXTENSIONS: [&str; 3] = ["js", "mjs", "json"];

/// Files by their paths, with `/` between the parts. Its JSON form maps each path to base64. It never holds `.env`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bundle {
    pub files: BTreeMap<String, Bytes>,
}

impl Bundle {
    /// Reads a folder's published files and, apart from them, its `.env`.
    pub fn read(dir: impl AsRef<Path>) -> Result<(Self, Dotenv), FolderError> {
        let dir = dir.as_ref();
        let mut reader = Reader { dir, bundle: Self::default(), bytes: 0 };
        let mut dotenv = Dotenv::default();
        for name in reader.list("")? {
            let known = Self::published_names().find(|known| known.eq_ignore_ascii_case(&name));
            match known {
                // It would work on the author's machine, and be missing on another.
                Some(known) if known != name => return Err(reader.error(&name, format_args!("rename it to {known}"))),
                Some(DOTENV_FILE) => dotenv = Dotenv::parse(&text(DOTENV_FILE, &reader.read_file(&name)?)?)?,
                Some(_) => reader.add(name, 0)?,
                None => {}
            }
        }
        if !reader.bundle.files.contains_key(CONFIG_FILE) {
            return Err(reader.error(CONFIG_FILE, "there is no such file; `fascicle init` makes one"));
        }
        Ok((reader.bundle, dotenv))
    }

    /// The names in a folder that [`read`](Self::read) looks at.
    pub fn published_names() -> impl Iterator<Item = &'static str> {
        FILES.into_iter().chain(FOLDERS).chain([DOTENV_FILE])
    }

    /// A hash of the paths and contents. Since `.env` is no part of it, it tells nothing of a secret.
    pub fn version(&self) -> String {
        let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
        for part in self.files.iter().flat_map(|(path, content)| [path.as_bytes(), content]) {
            hash.update(&(part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        hash.finish().as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// A text file, with no byte-order mark and with `\n` for every line end.
    pub fn text(&self, path: &str) -> Result<Option<String>, FolderError> {
        self.files.get(path).map(|bytes| text(path, bytes)).transpose()
    }

    /// For a bundle that came from elsewhere: its paths are safe to write under a folder, and it is within the limits.
    pub(super) fn check(&self) -> Result<(), FolderError> {
        let mut bytes = 0;
        for (count, (path, content)) in self.files.iter().enumerate() {
            if path.split('/').any(|part| part.is_empty() || part.starts_with('.') || part.contains(['\\', '\0'])) {
                return Err(FolderError::new(
                    path.escape_debug(),
                    "a path must be relative, with no part that starts with a dot",
                ));
            }
            bytes += content.len();
            check_limits(count + 1, bytes).map_err(|problem| FolderError::new(path, problem))?;
        }
        Ok(())
    }
}

fn check_limits(files: usize, bytes: usize) -> Result<(), String> {
    if files > MAX_FILES || bytes > MAX_BYTES {
        return Err(format!("with it the agent is past the limit of {MAX_FILES} files or {} MiB", MAX_BYTES >> 20));
    }
    Ok(())
}

struct Reader<'a> {
    dir: &'a Path,
    bundle: Bundle,
    bytes: usize,
}

impl Reader<'_> {
    fn error(&self, path: &str, problem: impl std::fmt::Display) -> FolderError {
        FolderError::new(self.dir.join(path).display(), problem)
    }

    fn list(&self, path: &str) -> Result<Vec<String>, FolderError> {
        let names = || -> io::Result<_> {
            fs::read_dir(self.dir.join(path))?
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
                .collect()
        };
        names().map_err(|error| self.error(path, error))
    }

    fn add(&mut self, path: String, depth: usize) -> Result<(), FolderError> {
        let metadata = fs::metadata(self.dir.join(&path)).map_err(|error| self.error(&path, error))?;
        if metadata.is_dir() {
            if depth == MAX_DEPTH {
                return Err(self.error(&path, format_args!("folders are nested more than {MAX_DEPTH} deep")));
            }
            // Hidden files are editors' and tools' own, or hold secrets.
            let mut names = self.list(&path)?.into_iter().filter(|name| !name.starts_with('.'));
            return names.try_for_each(|name| self.add(format!("{path}/{name}"), depth + 1));
        }
        let is_code = path.ends_with(".d.ts")
            || path.rsplit_once('.').is_some_and(|(_, extension)| PACKAGE_EXTENSIONS.contains(&extension));
        if metadata.is_file() && (is_code || !path.starts_with(PACKAGES)) {
            let content = self.read_file(&path)?;
            self.bundle.files.insert(path, content.into());
        }
        Ok(())
    }

    fn read_file(&mut self, path: &str) -> Result<Vec<u8>, FolderError> {
        let mut content = Vec::new();
        let read =
            File::open(self.dir.join(path)).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut content));
        self.bytes += read.map_err(|error| self.error(path, error))?;
        check_limits(self.bundle.files.len() + 1, self.bytes).map_err(|problem| self.error(path, problem))?;
        Ok(content)
    }
}

impl Serialize for Bundle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.files.iter().map(|(path, content)| (path, BASE64.encode(content))))
    }
}

impl<'de> Deserialize<'de> for Bundle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let decode = |(path, content): (String, String)| match BASE64.decode(content) {
            Ok(content) => Ok((path, content.into())),
            Err(error) => Err(D::Error::custom(format_args!("{path}: {error}"))),
        };
        let files = BTreeMap::<String, String>::deserialize(deserializer)?.into_iter().map(decode);
        Ok(Self { files: files.collect::<Result<_, _>>()? })
    }
}
