//! Reading a thread, for every gateway: as a page, or from a cursor that follows it.

mod reader;
mod render;

pub use reader::{Flow, Reader};
pub use render::{Framing, page};
