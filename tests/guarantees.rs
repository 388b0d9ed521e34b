//! The page of guarantees may name only tests that exist.

use std::path::Path;

use crate::rig::files_under;

#[test]
fn every_test_that_the_guarantees_name_exists_and_runs() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let files = ["actors", "node", "tests", "wire"].into_iter().flat_map(|folder| files_under(&root.join(folder)));
    let sources = files.filter(|file| file.extension().is_some_and(|extension| extension == "rs"));
    let tests: Vec<_> = sources.flat_map(|file| tests_in(&std::fs::read_to_string(file).unwrap())).collect();

    let page = std::fs::read_to_string(root.join("docs/guarantees.md")).unwrap();
    let tables = page.split("\n\n").filter(|block| block.starts_with("| Promise |"));
    let rows: Vec<_> = tables.flat_map(|table| table.lines().skip(2)).collect();
    assert!(!rows.is_empty());
    for row in rows {
        let named: Vec<_> = row.rsplit('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect();
        assert!(!named.is_empty(), "no test holds this promise: {row}");
        for name in named {
            assert!(tests.iter().any(|test| test == name), "docs/guarantees.md names {name}, which is no test");
        }
    }
}

/// The functions that directly follow a test attribute, which leaves out those that are then marked as ignored, and the
/// teams' scenarios, which share their tests' clusters.
fn tests_in(source: &str) -> Vec<String> {
    let lines = source.lines().map(str::trim);
    let marked = lines.clone().zip(lines.skip(1)).filter(|(above, line)| {
        *above == "#[test]" || above.starts_with("#[tokio::test") || line.ends_with("(scene: Scene) {")
    });
    marked.filter_map(|(_, line)| Some(line.split_once("fn ")?.1.split_once('(')?.0.to_owned())).collect()
}
