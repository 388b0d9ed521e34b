//! From a response's bytes to events, with no IO and no clock.

use super::failure;
use super::sse::Framer;
use crate::protocol::{Decoder, Output};
use crate::{EngineError, ErrorKind, Event};

/// Text, thinking, arguments and opaque blocks together. It leaves the answer room in one entry.
const MAX_ANSWER_BYTES: usize = 8 << 20;
/// The stream itself, in which each token has an envelope of a few hundred bytes.
const MAX_STREAM_BYTES: usize = 512 << 20;

pub(crate) struct Reader {
    framer: Framer,
    decoder: Box<dyn Decoder>,
    pub output: Output,
    stream_bytes: usize,
    saw_event: bool,
}

impl Reader {
    pub(crate) fn new(decoder: Box<dyn Decoder>, output: Output) -> Self {
        Self { framer: Framer::default(), decoder, output, stream_bytes: 0, saw_event: false }
    }

    pub(crate) fn feed(&mut self, chunk: &[u8]) -> Result<(), EngineError> {
        let Self { framer, decoder, output, saw_event, .. } = self;
        self.stream_bytes += chunk.len();
        if self.stream_bytes > MAX_STREAM_BYTES {
            return Err(EngineError::new(ErrorKind::TooLarge, "the provider's stream passed 512 MiB"));
        }
        framer.feed(chunk, |data| {
            if output.finished {
                return Ok(());
            }
            *saw_event = true;
            let data = str::from_utf8(data)
                .map_err(|_| EngineError::new(ErrorKind::Malformed, "the provider sent an event that is not UTF-8"))?;
            if output.request.raw_events && data != "[DONE]" {
                output.events.push_back(Event::Raw(data.to_owned()));
            }
            decoder.event(data, output)?;
            if output.answer_bytes > MAX_ANSWER_BYTES {
                return Err(EngineError::new(ErrorKind::TooLarge, "the model's answer passed 8 MiB"));
            }
            Ok(())
        })
    }

    /// No more bytes will come, for the reason `otherwise`. That is the error, unless the answer was complete anyway
    /// or the bytes so far give a better one.
    pub(crate) fn close(&mut self, otherwise: EngineError) -> Result<(), EngineError> {
        let had_events = self.saw_event;
        // Some servers end without the last blank line. If the event does not parse, it was cut.
        match self.feed(b"\n\n") {
            Err(error) if !matches!(error.kind, ErrorKind::Malformed) => return Err(error),
            _ => {}
        }
        if !self.output.finished {
            self.decoder.close(&mut self.output);
        }
        if self.output.finished {
            return Ok(());
        }
        let stray = String::from_utf8_lossy(&self.framer.stray);
        Err(failure::of_stray_text(&stray, had_events).unwrap_or(otherwise))
    }
}
