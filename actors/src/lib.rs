//! Threads, pathways and the agent loop, as supervised actors.
