//! The sandbox, the TypeScript worker and policy.
