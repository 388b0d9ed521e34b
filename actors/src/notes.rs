//! Notes whose values are JSON.

use fascicle_wire::Fault;
use fascicle_wire::journal::{Note, Table};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Journal;

const PAGE_NOTES: usize = 256;

pub(crate) fn put(table: Table, key: impl Into<String>, value: &impl Serialize) -> Note {
    Note { table, key: key.into(), value: Some(serde_json::to_vec(value).expect("it is plain data").into()) }
}

pub(crate) fn remove(table: Table, key: impl Into<String>) -> Note {
    Note { table, key: key.into(), value: None }
}

/// One table of one thread, as it has committed.
#[derive(Clone, Copy)]
pub(crate) struct Notes<'a> {
    pub journal: &'a dyn Journal,
    pub table: Table,
    pub thread: &'a str,
}

impl Notes<'_> {
    pub async fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>, Fault> {
        self.journal.note(self.table, self.thread, key).await?.map(|value| decode(key, &value)).transpose()
    }

    /// The notes whose keys are `prefix` and then something greater than `after`, each with that something.
    pub async fn page<T: DeserializeOwned>(
        self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, T)>, Fault> {
        let notes = self.journal.notes(self.table, self.thread, Some(&format!("{prefix}{after}")), limit).await?;
        let within = notes.iter().map_while(|(key, value)| Some((key, key.strip_prefix(prefix)?, value)));
        within.map(|(key, rest, value)| Ok((rest.to_owned(), decode(key, value)?))).collect()
    }

    pub async fn all<T: DeserializeOwned>(self, prefix: &str) -> Result<Vec<(String, T)>, Fault> {
        let mut all: Vec<(String, T)> = Vec::new();
        loop {
            let after = all.last().map_or_else(String::new, |(key, _)| key.clone());
            let page = self.page(prefix, &after, PAGE_NOTES).await?;
            let is_last = page.len() < PAGE_NOTES;
            all.extend(page);
            if is_last {
                return Ok(all);
            }
        }
    }
}

fn decode<T: DeserializeOwned>(key: &str, value: &[u8]) -> Result<T, Fault> {
    serde_json::from_slice(value).map_err(|error| Fault::internal(error).within(format_args!("the note {key}")))
}

impl crate::Thread {
    pub(crate) fn notes(&self, table: Table) -> Notes<'_> {
        Notes { journal: &**self.journal(), table, thread: self.id() }
    }
}
