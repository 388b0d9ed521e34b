//! A cluster node for LLM agents.
