//! Fascicle's entries and frames, as rkyv and as JSON.
