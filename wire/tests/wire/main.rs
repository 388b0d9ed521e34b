mod entries;
mod frames;
mod properties;
mod views;

use fascicle_wire::NewEntry;

/// One entry of each type, and one of each error kind.
const SAMPLES: &str = include_str!("samples.jsonl");

fn samples() -> impl Iterator<Item = NewEntry> {
    SAMPLES.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{line}: {error}")))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
