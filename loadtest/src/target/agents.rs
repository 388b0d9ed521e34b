//! An agent that a node hosts, for the `agents` scenario.

use std::time::Instant;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use fascicle_client::{Client, SubscribeOptions, Subscription, Update};
use fascicle_wire::api::CreateThread;
use fascicle_wire::{Kind, Payload};
use futures_util::future::try_join_all;

use super::Fascicle;
use crate::scenario::agents::{Agents, Conversation, endless_prompt};
use crate::{Profile, Reading, Subscriber, System, Usage};

const AGENT: &str = "loadtest";

#[async_trait(?Send)]
impl Agents for Fascicle {
    fn profile(&self) -> Profile {
        System::profile(self)
    }

    fn usage(&self) -> Option<Usage> {
        System::usage(self)
    }

    async fn configure(&self, base_url: &str) -> Result<()> {
        self.nodes()?.deploy(AGENT, base_url, "").await
    }

    async fn conversation(&self) -> Result<Box<dyn Conversation>> {
        Ok(Box::new(Thread::create(&self.connect().await?).await?))
    }

    async fn runs(&self, subscribers: Vec<Subscriber>) -> Result<Vec<Reading>> {
        let client = self.connect().await?;
        let start = async |subscriber: Subscriber| {
            let thread = Thread::create(&client).await?;
            client.send(thread.subscription.thread(), &endless_prompt(subscriber.thread()).into()).await?;
            Ok(Box::pin(read(thread.subscription, subscriber)) as Reading)
        };
        try_join_all(subscribers.into_iter().map(start)).await
    }
}

struct Thread {
    client: Client,
    subscription: Subscription,
}

impl Thread {
    async fn create(client: &Client) -> Result<Self> {
        let id = client.create_thread(&CreateThread { agent: Some(AGENT.into()), ..CreateThread::default() }).await?;
        Ok(Self { client: client.clone(), subscription: client.subscribe(&id, SubscribeOptions::default()).await? })
    }
}

#[async_trait(?Send)]
impl Conversation for Thread {
    async fn turn(&mut self, prompt: &str) -> Result<String> {
        self.client.send(self.subscription.thread(), &prompt.into()).await?;
        let mut answer = String::new();
        loop {
            match self.subscription.next().await.context("the thread ended")??.payload {
                Payload::AgentMessage(message) => answer = message.content,
                Payload::PathwayComplete(_) => return Ok(answer),
                ending if ending.kind().is_ending() => bail!("a turn failed: {}", serde_json::to_string(&ending)?),
                _ => {}
            }
        }
    }
}

async fn read(mut subscription: Subscription, mut subscriber: Subscriber) -> Result<()> {
    while let Some(Update::Entries(run)) = subscription.next_update().await.transpose()? {
        for record in run.batch.iter() {
            if let Some(text) = record.delta()? {
                subscriber.check_text(text.as_bytes())?;
            } else if record.kind().is_some_and(|kind| kind.is_ending() || kind == Kind::EngineRetry) {
                bail!("a run broke off: {}", serde_json::to_string(&record.to_new_entry()?)?);
            }
        }
        subscriber.arrived(Instant::now())?;
    }
    bail!("the subscription to {} ended", subscription.thread())
}
