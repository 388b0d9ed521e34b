//! The QUIC client for Fascicle.
//!
//! One [`Client`] is one connection, which carries any number of subscriptions and requests. When it drops, the client
//! connects again by itself, to any member of the cluster: each subscription goes on from its cursor, and each
//! unanswered write is repeated in such a way that it is stored once.
//!
//! ```no_run
//! # async fn example() -> Result<(), fascicle_client::Fault> {
//! use fascicle_client::wire::{NewEntry, Payload, api::CreateThread};
//! use fascicle_client::{Client, SubscribeOptions};
//!
//! let client = Client::from_data_dir("data").await?;
//! let thread = client.create_thread(&CreateThread::default()).await?;
//! client.append(&thread, &[NewEntry::new(Payload::MessageDelta("Hello".into())).with_id("m1")]).await?;
//!
//! let mut subscription = client.subscribe(&thread, SubscribeOptions::default()).await?;
//! while let Some(entry) = subscription.next().await {
//!     println!("{:?}", entry?.payload);
//! }
//! # Ok(()) }
//! ```

mod appends;
mod client;
mod connector;
mod exchange;
mod link;
mod subscription;
mod tree;

pub use client::{Client, PendingAppend, path_segment};
pub use connector::Connector;
pub use fascicle_wire::api::Access;
pub use fascicle_wire::{self as wire, Fault};
pub use subscription::{SubscribeOptions, Subscription, Update};
pub use tree::{Entries, Tree};
