//! One group, from any node.

use std::time::Duration;

use fascicle_wire::Fault;
use fascicle_wire::payload::CouncilEntry;

use super::courier::{self, Errand, Submission};
use super::draft::Author;
use super::improve::Amendment;
use super::pages::{Reader, or_empty};
use super::{
    Annotation, Complaint, ComplaintQuery, Draft, MembersQuery, Page, Participant, ReadQuery, SessionPage, Settings,
    ThreadRoot, ThreadsQuery, check_group, log_id,
};
use crate::Actors;

/// Long enough for an election.
const PATIENCE: Duration = Duration::from_secs(15);

/// Reads a group, and writes to it as a person. A member writes through its [`Seat`](super::Seat).
#[derive(Clone)]
pub struct Council {
    actors: Actors,
    group: String,
    log: String,
    account: Option<String>,
}

impl Actors {
    pub fn council(&self, group: &str) -> Result<Council, Fault> {
        check_group(group)?;
        Ok(Council { actors: self.clone(), group: group.to_owned(), log: log_id(group), account: None })
    }
}

impl Council {
    pub(super) fn reader(&self) -> Reader<'_> {
        Reader::new(&**self.actors.journal(), &self.group, &self.log)
    }

    /// Refuses a caller who names another group than this.
    pub fn check_is(&self, group_id: Option<&str>) -> Result<(), Fault> {
        super::pages::check_own_group(group_id, &self.group)
    }

    /// Puts the work that its pings start, and all that follows from it, on a token's account.
    pub fn charged_to(self, account: Option<String>) -> Self {
        Self { account, ..self }
    }

    /// Stores the entry and its pings, or refuses it whole.
    pub async fn publish(&self, person: &str, draft: Draft) -> Result<CouncilEntry, Fault> {
        self.submit(Author { account: self.account.clone(), ..Author::person(person) }, draft, None).await
    }

    /// The entry that the same publication made before, if its idempotency key is known.
    pub async fn recall(&self, person: &str, draft: Draft) -> Result<Option<CouncilEntry>, Fault> {
        let author = Author::person(person);
        let (_, request) = draft.checked(&author, &self.group)?.request(&author, &None::<Amendment>);
        match or_empty(self.actors.journal().recall(&self.log, &request).await)? {
            Some(earlier) => self.get(earlier.seq).await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn annotate(&self, person: &str, entry_id: u64, annotation: Annotation) -> Result<CouncilEntry, Fault> {
        let (draft, amendment) = annotation.split(entry_id)?;
        self.submit(Author::person(person), draft, Some(amendment)).await
    }

    pub(super) async fn submit(
        &self,
        author: Author,
        draft: Draft,
        amendment: Option<Amendment>,
    ) -> Result<CouncilEntry, Fault> {
        let draft = draft.checked(&author, &self.group)?;
        let errand = Errand::Publish(Box::new(Submission { author, draft, amendment }));
        let entry = courier::send(&self.actors, &self.log, &errand, PATIENCE).await?;
        entry.ok_or_else(|| Fault::internal("the group answered without the entry"))
    }

    pub async fn configure(&self, settings: Settings) -> Result<(), Fault> {
        courier::send(&self.actors, &self.log, &Errand::Configure(settings), PATIENCE).await.map(drop)
    }

    pub async fn settings(&self) -> Result<Settings, Fault> {
        self.reader().settings().await
    }

    /// The whole entry, with the present state of the replies that it requires.
    pub async fn get(&self, entry_id: u64) -> Result<CouncilEntry, Fault> {
        self.reader().get(entry_id).await
    }

    pub async fn read(&self, query: ReadQuery) -> Result<Page<CouncilEntry>, Fault> {
        self.reader().read(query).await
    }

    pub async fn threads(&self, query: ThreadsQuery) -> Result<Page<ThreadRoot>, Fault> {
        self.reader().threads(query).await
    }

    pub async fn members(&self, query: MembersQuery) -> Result<Vec<Participant>, Fault> {
        self.reader().members(query).await
    }

    pub async fn complaints(&self, query: ComplaintQuery) -> Result<Page<Complaint>, Fault> {
        self.reader().complaints(query).await
    }

    /// The log of one of this group's threads, and of no other.
    pub async fn read_session(&self, session_id: &str, query: ThreadsQuery) -> Result<SessionPage, Fault> {
        self.reader().session(session_id, query).await
    }
}
