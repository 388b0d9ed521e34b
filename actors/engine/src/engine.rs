use futures_util::stream::BoxStream;

use crate::{Bill, Cost, EngineError, Event, Request, Usage};

/// One attempt. It ends with exactly one [`Event::Finish`] or one error; dropping it closes the provider request.
pub type EventStream = BoxStream<'static, Result<Event, EngineError>>;

/// A source of model answers. Implement it to bring your own.
pub trait Engine: Send + Sync {
    /// The provider's name, as bills show it.
    fn provider(&self) -> &str;

    /// The model that answers a request which names none.
    fn model(&self) -> &str;

    /// Makes one attempt. Nothing is sent until the stream is polled.
    fn stream(&self, request: Request) -> EventStream;

    /// How many tokens `model` can hold, if that is known.
    fn context_window(&self, _model: &str) -> Option<u64> {
        None
    }

    /// What `usage` of `model` costs. `None` means that the price is unknown, not that it is free.
    fn cost(&self, _model: &str, _usage: &Usage) -> Option<Cost> {
        None
    }

    /// The bill for one attempt; `model` is the request's override.
    fn bill(&self, model: Option<&str>, usage: Usage) -> Bill {
        let model = model.unwrap_or_else(|| self.model());
        Bill { provider: self.provider().to_owned(), model: model.to_owned(), cost: self.cost(model, &usage), usage }
    }
}
