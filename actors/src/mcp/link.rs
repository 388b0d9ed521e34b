//! A server that is connected when it is needed, again after it has failed, and no longer once it is idle.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use super::{Catalog, Server};
use crate::Thread;
use crate::capsule::{Capsules, supervised};

/// How long invocations go without an optional server before one of them waits for it again.
const OPTIONAL_RETRY: Duration = Duration::from_secs(30);

/// What a program needs for as long as it runs, such as the agent's files.
type Hold = Arc<dyn Any + Send + Sync>;

#[derive(Default)]
pub struct Links(Mutex<HashMap<String, Arc<Link>>>);

impl Links {
    /// A link whose settings have changed is replaced. Its running calls end as usual.
    pub fn get(&self, key: String, server: Server) -> Arc<Link> {
        let mut links = self.0.lock();
        if let Some(link) = links.get(&key).filter(|link| *link.server == server) {
            return link.clone();
        }
        links.retain(|_, link| Arc::strong_count(link) > 1 || link.is_wanted());
        let link = Arc::new(Link {
            server: Arc::new(server),
            live: Mutex::default(),
            listed: Mutex::default(),
            failure: Default::default(),
            dropped: CancellationToken::new(),
        });
        links.insert(key, link.clone());
        link
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

pub struct Link {
    server: Arc<Server>,
    live: Mutex<Weak<Connection>>,
    /// What a new connection listed, and when that was last tried.
    listed: Mutex<Option<(Instant, Arc<Catalog>)>>,
    /// The last attempt to connect, if it failed. The lock is held during an attempt.
    failure: tokio::sync::Mutex<Failure>,
    dropped: CancellationToken,
}

type Failure = Option<(Instant, String)>;

impl Drop for Link {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

impl Link {
    pub fn live(&self) -> Option<Arc<Connection>> {
        self.live.lock().upgrade().filter(|connection| !connection.broken.is_cancelled())
    }

    fn fresh_list(&self) -> Option<Arc<Catalog>> {
        self.listed.lock().clone().filter(|(at, _)| at.elapsed() < self.server.idle).map(|(_, catalog)| catalog)
    }

    async fn known_catalog(&self) -> Option<Arc<Catalog>> {
        match self.live() {
            Some(connection) => Some(connection.catalog().await),
            None => self.fresh_list(),
        }
    }

    fn is_wanted(&self) -> bool {
        self.live().is_some() || self.fresh_list().is_some()
    }

    /// The tools, from a connection that is kept only if the server is shared.
    pub async fn catalog(&self, capsules: &Capsules, hold: Hold) -> Result<Arc<Catalog>, String> {
        if let Some(catalog) = self.known_catalog().await {
            return Ok(catalog);
        }
        let asked = Instant::now();
        let mut failure = self.failure.lock().await;
        if let Some(catalog) = self.known_catalog().await {
            return Ok(catalog);
        }
        let rest = if self.server.settings.optional { OPTIONAL_RETRY } else { Duration::ZERO };
        let catalog = match self.open(&mut failure, asked, rest, capsules).await {
            Ok(connection) if self.server.settings.shared => self.keep(connection, None, hold).catalog().await,
            Ok(connection) => connection.catalog().await,
            // With the last list an invocation can go on, and a call tells the model what is wrong.
            Err(error) => self.listed.lock().take().ok_or(error)?.1,
        };
        *self.listed.lock() = Some((Instant::now(), catalog.clone()));
        Ok(catalog)
    }

    /// A connection for `thread` keeps it awake, and ends with it.
    pub async fn connect(
        &self,
        capsules: &Capsules,
        thread: Option<&Thread>,
        hold: Hold,
    ) -> Result<Arc<Connection>, String> {
        if let Some(connection) = self.live() {
            if connection.is_usable().await {
                return Ok(connection);
            }
            connection.broken.cancel();
        }
        let asked = Instant::now();
        let mut failure = self.failure.lock().await;
        match self.live() {
            Some(connection) => Ok(connection),
            None => Ok(self.keep(self.open(&mut failure, asked, Duration::ZERO, capsules).await?, thread, hold)),
        }
    }

    /// Those who waited for an attempt share its failure, as do those who ask within `rest` of it.
    async fn open(
        &self,
        failure: &mut Failure,
        asked: Instant,
        rest: Duration,
        capsules: &Capsules,
    ) -> Result<Connection, String> {
        if let Some((_, error)) = failure.as_ref().filter(|(at, _)| *at + rest >= asked) {
            return Err(error.clone());
        }
        let opened = Box::pin(Connection::open(self.server.clone(), capsules)).await;
        *failure = opened.as_ref().err().map(|error| (Instant::now(), error.clone()));
        opened
    }

    fn keep(&self, connection: Connection, thread: Option<&Thread>, hold: Hold) -> Arc<Connection> {
        let connection = Arc::new(connection);
        *self.live.lock() = Arc::downgrade(&connection);
        let (kept, idle, dropped) = (connection.clone(), self.server.idle, self.dropped.clone());
        let holds = (hold, thread.map(Thread::keep_awake));
        let keeper = async move {
            let _holds = holds;
            tokio::select! {
                () = until_idle(&kept, idle) => {}
                () = kept.broken.cancelled() => {}
                () = dropped.cancelled() => {}
            }
        };
        match thread {
            Some(thread) => drop(supervised::spawn(thread.supervisor(), keeper)),
            None => drop(tokio::spawn(keeper)),
        }
        connection
    }
}

async fn until_idle(connection: &Arc<Connection>, idle: Duration) {
    loop {
        let is_in_use = Arc::strong_count(connection) > 1;
        let left = if is_in_use { idle } else { idle.saturating_sub(connection.last_used.lock().elapsed()) };
        if left.is_zero() {
            return;
        }
        tokio::time::sleep(left).await;
    }
}
