//! Entries as text: server-sent events, JSON Lines, and pages.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use fascicle_log::Log;
use fascicle_log::tail::Segment;
use fascicle_wire::journal::Read;
use fascicle_wire::{Fault, Projection, Run, View};

/// What stands around each JSON value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Framing {
    Sse,
    Lines,
    /// A comma after each, for a JSON array.
    Items,
}

impl Framing {
    fn write(
        self,
        out: &mut Vec<u8>,
        seq: u64,
        value: impl FnOnce(&mut Vec<u8>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        if self == Self::Sse {
            write!(out, "id: {seq}\ndata: ").map_err(Fault::internal)?;
        }
        value(out)?;
        out.extend_from_slice(match self {
            Self::Sse => b"\n\n",
            Self::Lines => b"\n",
            Self::Items => b",",
        });
        Ok(())
    }
}

/// Renders each segment once, however many readers want it in this form.
pub(super) async fn shared(
    log: &Log,
    thread: &str,
    segments: &[Arc<Segment>],
    projection: &Projection,
    framing: Framing,
) -> Result<Bytes, Fault> {
    // Keyed at random, so that no reader can choose a projection that collides with another's.
    static FORMS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let form = FORMS.hash_one((projection, framing));
    let mut joined = Vec::new();
    for segment in segments {
        let text = match segment.rendering(form) {
            Some(text) => text,
            None => {
                let mut text = Vec::with_capacity(4 * segment.run.batch.bytes().len().min(64 << 10));
                render(log, thread, &projection.filter.apply(&segment.run), projection.view, framing, &mut text)
                    .await?;
                let text = Bytes::from(text);
                segment.keep_rendering(form, text.clone());
                text
            }
        };
        if segments.len() == 1 {
            return Ok(text);
        }
        joined.extend_from_slice(&text);
    }
    Ok(joined.into())
}

/// The JSON body of a page.
pub async fn page(log: &Log, read: Read, view: View) -> Result<Vec<u8>, Fault> {
    let (thread, filter) = (read.thread.clone(), read.filter.clone());
    let mut slice = log.read(read).await?;
    if filter.conversation_only {
        slice.runs = slice.runs.iter().flat_map(|run| filter.apply(run)).collect();
    }
    let mut out = br#"{"entries":["#.to_vec();
    render(log, &thread, &slice.runs, view, Framing::Items, &mut out).await?;
    out.pop_if(|last| *last == b',');
    write!(out, r#"],"nextCursor":{},"hasMore":{}}}"#, slice.through, slice.through < slice.head)
        .map_err(Fault::internal)?;
    Ok(out)
}

async fn render(
    _log: &Log,
    thread: &str,
    runs: &[Run],
    view: View,
    framing: Framing,
    out: &mut Vec<u8>,
) -> Result<(), Fault> {
    if view != View::Entries {
        return Err(Fault::bad_request("only the view `entries` is available"));
    }
    for (seq, record) in runs.iter().flat_map(Run::iter) {
        framing.write(out, seq, |out| record.write_json(out, thread, seq))?;
    }
    Ok(())
}
