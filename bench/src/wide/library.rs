//! The agent loop as a library, in this process.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use fascicle_actors::engine::{Engine, Event, EventStream, Request, StopReason};
use fascicle_actors::{Agent, Definition, Entries, Shape};
use fascicle_loadtest::token;
use futures_util::{StreamExt, stream};

use super::stage::Stage;
use super::texts::Texts;

const TOKENS_IN_TURN: u32 = 200;

/// A model whose answers have this many tokens, each going on from the last.
struct Counting {
    tokens: u32,
    next: AtomicU32,
}

impl Engine for Counting {
    fn provider(&self) -> &str {
        "bench"
    }

    fn model(&self) -> &str {
        "counting"
    }

    fn stream(&self, _: Request) -> EventStream {
        let first = self.next.fetch_add(self.tokens, Ordering::Relaxed);
        let text = |index| Event::Text(String::from_utf8_lossy(&token::text(0, index)).into());
        let events = [Event::Connected].into_iter().chain((first..first + self.tokens).map(text));
        stream::iter(events.chain([Event::Finish(StopReason::Stop.into())]).map(Ok)).boxed()
    }
}

pub async fn run(stage: &Stage<'_>, tokens: u32) -> Result<()> {
    // All of them would pass the limit of an entry.
    stage.aside("half, in one answer", async { talk(1, tokens.div_ceil(2)).await.map(drop) }).await;
    let turns = tokens.div_ceil(TOKENS_IN_TURN);
    let agent = stage.step("a conversation, 200 to a turn", talk(turns, TOKENS_IN_TURN)).await?;
    let tokens = turns * TOKENS_IN_TURN;
    stage.aside("read it, entries", read(agent.entries_after(0), tokens)).await;
    stage.aside("read it, events", read(agent.entries_after(0).events(), tokens)).await;
    stage.aside("read it, agent", read(agent.entries_after(0).agent_events(), tokens)).await;
    Ok(())
}

async fn talk(turns: u32, tokens: u32) -> Result<Agent> {
    let agent = Agent::new(Definition::new("counter", Counting { tokens, next: 0.into() })).await?;
    let mut check = Texts::tokens().check_from(0);
    for _ in 0..turns {
        check.take(agent.prompt("Go on.").await?.ended().await?.text.unwrap_or_default().as_bytes())?;
    }
    ensure!(check.next == turns * tokens, "the answers had {} of {} tokens", check.next, turns * tokens);
    agent.close().await?;
    Ok(agent)
}

/// The deltas must give every token. Other values repeat them.
async fn read<E: Shape>(mut values: Entries<E>, tokens: u32) -> Result<()> {
    let mut check = Texts::tokens().check_from(0);
    while let Some(value) = values.recv().await.transpose()? {
        let json = serde_json::to_string(&value)?;
        if json.contains("delta\"") {
            check.take(json.as_bytes())?;
        }
    }
    ensure!(check.next == tokens, "the deltas had {} of {tokens} tokens", check.next);
    Ok(())
}
