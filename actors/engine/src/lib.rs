//! Model providers, as one stream of typed events.
