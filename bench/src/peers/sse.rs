//! Fascicle as a browser reads it: JSON over SSE, in plain HTTP on loopback.

use anyhow::{Context, Result};
use async_trait::async_trait;
use fascicle_loadtest::target::Fascicle;
use fascicle_loadtest::{Plan, Profile, Reading, Subscriber, System, Usage, Writer};

use super::endpoint::Endpoint;
use super::http;

pub struct FascicleSse {
    node: Fascicle,
    endpoint: Endpoint,
}

impl FascicleSse {
    pub fn new(node: Fascicle) -> Result<Self> {
        let address = node.access().http.strip_prefix("http://").context("the node's HTTP is not plain")?.parse()?;
        Ok(Self { node, endpoint: Endpoint { address, tls: None } })
    }
}

#[async_trait(?Send)]
impl System for FascicleSse {
    fn profile(&self) -> Profile {
        Profile { name: "Fascicle, SSE".into(), synced: true, encrypted: false }
    }

    fn usage(&self) -> Option<Usage> {
        self.node.usage()
    }

    async fn create(&self, plan: &Plan) -> Result<()> {
        self.node.create(plan).await
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        self.node.writer().await
    }

    async fn reader(&self, subscribers: Vec<Subscriber>) -> Result<Vec<Reading>> {
        let authorization = format!("authorization: Bearer {}\r\n", self.node.access().token);
        let mut readings = Vec::<Reading>::new();
        for subscriber in subscribers {
            let path = format!("/v1/threads/{}/stream?after=1", self.node.thread(subscriber.thread()));
            let mut pipe = self.endpoint.connect().await?;
            http::request(&mut pipe, "GET", &path, &authorization).await?;
            readings.push(Box::pin(http::read_events(pipe, subscriber, |subscriber, json| {
                Ok(subscriber.check_json(json)?)
            })));
        }
        Ok(readings)
    }
}
