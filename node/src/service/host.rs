//! Lets a program that embeds a node drive its threads through the library's `Agent`.

use std::sync::Arc;

use async_trait::async_trait;
use fascicle_actors::{Control, Host, Journal, Outcome};
use fascicle_wire::Fault;
use fascicle_wire::api::CreateThread;

use super::Service;

#[async_trait]
impl Host for Service {
    fn journal(&self) -> Arc<dyn Journal> {
        self.actors().journal().clone()
    }

    async fn create_thread(&self, wish: CreateThread) -> Result<String, Fault> {
        self.create_thread(&self.root().await?, &wish, None).await
    }

    async fn control(&self, thread: &str, control: Control) -> Result<Outcome, Fault> {
        self.control(&self.root().await?, thread, control, None).await
    }
}
