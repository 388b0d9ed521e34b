//! What a pump asks of the protocol above it.

use std::task::Waker;
use std::time::Duration;

use fascicle_wire::Fault;
use fascicle_wire::frame::Decoder;

/// One side of one connection. It never blocks: it does what it can in a turn, and wakes the pump for the next.
pub trait Session: Send + 'static {
    /// Takes the frames that have arrived and writes what is ready. A fault closes the connection, and the other side
    /// is told why.
    fn turn(&mut self, turn: Turn<'_>) -> Result<(), Fault>;

    /// While this is false, nothing more is read, and flow control holds the other side back.
    fn wants_input(&self) -> bool {
        true
    }

    /// Until this is true, the other side can make us hold only a little.
    fn is_trusted(&self) -> bool {
        true
    }

    /// How long the other side may leave a packet unanswered, beyond a few round trips. With a limit, a quiet connection
    /// is also probed, which keeps it alive.
    fn patience(&self) -> Option<Duration> {
        None
    }

    /// The connection is over.
    fn closed(&mut self, _reason: Fault) {}
}

pub struct Turn<'a> {
    pub input: &'a mut Decoder,
    pub output: &'a mut Vec<u8>,
    /// Stop starting frames once `output` is this long. With 0, the session gets another turn when there is room.
    pub room: usize,
    /// Asks for another turn, from any thread.
    pub waker: &'a Waker,
}
