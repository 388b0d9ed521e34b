//! Requests that go to any node of a cluster, and move on when one is down.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::{Answer, Http, Node, PATIENCE};

/// A frozen node never answers, so a request moves on to the next one.
pub(super) const TRY_FOR: Duration = Duration::from_secs(3);
pub(super) const PAUSE: Duration = Duration::from_millis(40);

#[derive(Clone, Default)]
pub struct Doors(Arc<Mutex<Vec<Http>>>);

impl Doors {
    pub fn of(nodes: &[Node]) -> Self {
        let doors = Self::default();
        doors.use_nodes(nodes);
        doors
    }

    /// For when nodes have joined or moved.
    pub fn use_nodes(&self, nodes: &[Node]) {
        *self.0.lock().unwrap() = nodes.iter().map(|node| Http::clone(node)).collect();
    }

    pub fn any(&self) -> Http {
        fastrand::choice(self.0.lock().unwrap().iter()).unwrap().clone()
    }

    /// One try, through one node. `None` for no answer and for a passing refusal.
    pub async fn attempt(&self, request: impl FnOnce(Http) -> reqwest::RequestBuilder) -> Option<Answer> {
        let answer = timeout(TRY_FOR, Answer::try_of(request(self.any()))).await.ok()?.ok()?;
        (answer.status != 503).then_some(answer)
    }

    /// Repeats a request, with one idempotency key, until some node answers it.
    pub async fn insist(&self, method: &str, path: &str, body: Option<&Value>) -> Answer {
        let (key, deadline) = (format!("doors-{}", fastrand::u64(..)), Instant::now() + PATIENCE);
        let request =
            |node: Http| body.into_iter().fold(node.with_key(&key).request(method, path), |it, body| it.json(body));
        loop {
            if let Some(answer) = self.attempt(request).await {
                return answer;
            }
            assert!(Instant::now() < deadline, "no node answered {method} {path} within {PATIENCE:?}");
            sleep(PAUSE).await;
        }
    }
}
