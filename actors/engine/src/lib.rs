//! Model providers, as one stream of typed events.
//!
//! An [`Engine`] takes a provider-neutral [`Request`] and makes **one attempt** at answering it. It never retries,
//! stores nothing and knows nothing of threads: the caller decides what a failure means, with [`RetryPolicy`].
//!
//! ```
//! use fascicle_engine::{Answer, Engine, Message, Request, Scripted, scripted::says};
//!
//! # tokio::runtime::Runtime::new().unwrap().block_on(async {
//! let engine = Scripted::new([says("Hello there.")]);
//! let answer = Answer::collect(engine.stream(Request::new([Message::user("Hi")]))).await.unwrap();
//! assert_eq!(answer.message.text, "Hello there.");
//! # });
//! ```

mod billing;
mod catalog;
mod config;
mod demo;
mod engine;
mod error;
mod estimate;
mod event;
mod http;
mod message;
mod protocol;
mod provider;
pub mod proxy;
mod request;
mod retry;
pub mod scripted;

pub use billing::{Bill, Cost, Price, Usage, nano_usd};
pub use config::{ConfigError, EngineConfig, Provider, build};
pub use demo::Demo;
pub use engine::{Engine, EventStream};
pub use error::{EngineError, ErrorKind};
pub use estimate::{estimate_message, estimate_request, estimate_text};
pub use event::{Answer, Event, Finish, StopReason};
pub use http::http_client;
pub use message::{Assistant, Media, Message, Opaque, Part, Source, ToolCall, ToolResult};
pub use proxy::Proxy;
pub use request::{Request, Secret, ThinkingBudgets, ThinkingLevel, ToolSpec};
pub use retry::RetryPolicy;
pub use scripted::Scripted;
