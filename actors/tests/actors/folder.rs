use std::fs;

use fascicle_actors::{Bundle, Definition, Dotenv, Folder};
use tempfile::TempDir;

const TOML: &str = "name = \"helper\"\n\n[engine]\nprovider = \"demo\"\nmodel = \"demo\"\n";

fn folder(files: &[(&str, impl AsRef<[u8]>)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    for (path, content) in files {
        let path = dir.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    dir
}

fn error(files: &[(&str, impl AsRef<[u8]>)]) -> String {
    Definition::load(folder(files)).err().expect("it loaded").to_string()
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let toml = format!("{TOML}[env]\nset = {{ CITY = \"Zürich\" }}\n[limits]\nturns = 7\ntime_s = 60\n");
    let files = [("agent.toml", &*toml), ("system.md", "Sé breve.\n\nAlways.\n"), (".env", "A=x#y\nB=\"é\n2\"\n")];
    let saves: [fn(&str) -> String; 5] = [
        str::to_owned,
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")),
        |text| text.replace('\n', "\r"),
        |text| format!("\n\n{text}\n \n"),
        |text| text.trim_end().to_owned(),
    ];
    for save in saves {
        let agent = Definition::load(folder(&files.map(|(path, text)| (path, save(text))))).unwrap();
        let folder = agent.folder.unwrap();
        assert_eq!(
            (&*agent.system_prompt, agent.limits.turns, &*folder.config.env.set["CITY"]),
            ("Sé breve.\n\nAlways.", 7, "Zürich")
        );
        assert_eq!(folder.dotenv.iter().collect::<Vec<_>>(), [("A", "x#y"), ("B", "é\n2")]);
    }
}

#[test]
fn a_mistake_in_agent_toml_names_the_line_and_the_remedy() {
    let cases = [
        (
            format!("{TOML}base_ulr = \"x\"\n"),
            "agent.toml, line 6: unknown key \"base_ulr\"; the nearest is `base_url`",
        ),
        (format!("{TOML}\n[Limits]\n"), "agent.toml, line 7: unknown key \"Limits\"; the nearest is `limits`"),
        (
            format!("{TOML}[loop]\nthinking = \"High\"\n"),
            "agent.toml, line 7: unknown value \"High\"; the nearest is `high`",
        ),
        (TOML.replace("model = \"demo\"\n", ""), "agent.toml, line 3: missing key `model`"),
        (TOML.replace("helper", "my helper"), "agent.toml, line 1: name must be"),
        (format!("{TOML}price = {{ in = -1, out = 1 }}\n"), "agent.toml, line 6: engine.price"),
        (format!("{TOML}[limits]\n\nturns = 0\n"), "agent.toml, line 8: limits.turns must be at least 1"),
        (format!("{TOML}model = \"again\"\n"), "agent.toml, line 6: duplicate key"),
        (String::new(), "agent.toml: missing key `name`"),
    ];
    for (toml, expected) in cases {
        let error = error(&[("agent.toml", toml)]);
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_file_that_would_be_misread_or_missed_is_named() {
    let utf16: Vec<u8> = "Be brief.".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for prompt in [&utf16[..], b"ok\ncaf\xe9"] {
        assert!(error(&[("agent.toml", TOML.as_bytes()), ("system.md", prompt)]).contains("save it as UTF-8"));
    }
    assert!(error(&[("agent.toml", TOML), ("System.md", "x")]).ends_with("System.md: rename it to system.md"));
    assert!(error(&[("system.md", "x")]).contains("agent.toml: there is no such file"));
}

#[test]
fn a_bundle_ships_the_published_files_and_no_secret() {
    let read = |secret: &str, tool: &str| {
        let files = [
            ("agent.toml", TOML),
            (".env", secret),
            ("tools/a/b.ts", tool),
            ("tools/.env", secret),
            ("data/log", secret),
        ];
        Bundle::read(folder(&files)).unwrap()
    };
    let (bundle, dotenv) = read("KEY=hunter2", "one");
    assert_eq!(bundle.files.keys().collect::<Vec<_>>(), ["agent.toml", "tools/a/b.ts"]);
    assert_eq!(bundle.version(), read("KEY=other", "one").0.version());
    assert_ne!(bundle.version(), read("KEY=hunter2", "two").0.version());

    let shipped: Bundle = serde_json::from_str(&serde_json::to_string(&bundle).unwrap()).unwrap();
    assert_eq!(shipped, bundle);
    assert!(!format!("{:?}", Folder::open(shipped, dotenv).unwrap()).contains("hunter2"));
}

#[test]
fn a_bundle_whose_paths_leave_its_folder_is_refused() {
    for path in ["../x", "/x", "tools/../../x", ".env"] {
        let bundle = Bundle { files: [("agent.toml".into(), TOML.into()), (path.into(), "".into())].into() };
        assert!(Folder::open(bundle, Dotenv::default()).unwrap_err().problem.contains("must be relative"));
    }
}

#[test]
fn named_engines_are_built_and_a_missing_key_or_need_does_not_stop_the_load() {
    let engines = "[engines.big]\nprovider = \"anthropic\"\nmodel = \"m\"\napi_key_env = \"NO_SUCH_KEY\"\n";
    let toml = format!("{TOML}{engines}[env]\nneeds = [\"A\", \"B\", \"C\"]\nset = {{ B = \"1\" }}\n");
    let agent = Definition::load(folder(&[("agent.toml", &*toml), (".env", "A=1")])).unwrap();
    assert_eq!(agent.named_engine("big").unwrap().provider(), "anthropic");
    assert_eq!(agent.named_engine("small").err().unwrap().kind(), "engine:not-found");
    assert_eq!(agent.folder.unwrap().missing_needs(), ["C"]);
}
