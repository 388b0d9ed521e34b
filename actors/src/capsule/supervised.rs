//! An actor whose whole life is one piece of work. Commands and Procs are such actors.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use ractor::{Actor, ActorCell, ActorProcessingErr, ActorRef, ActorRuntime};
use tokio::sync::oneshot;

use crate::pathway::NoMessage;

struct Work(Mutex<Option<BoxFuture<'static, ()>>>);

impl Actor for Work {
    type Msg = NoMessage;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<NoMessage>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    // A kill interrupts this, and a panic in it reaches the parent as a failure.
    async fn post_start(&self, myself: ActorRef<NoMessage>, (): &mut ()) -> Result<(), ActorProcessingErr> {
        let work = self.0.lock().take();
        work.expect("an actor starts once").await;
        myself.stop(None);
        Ok(())
    }
}

/// Runs `work` as a child that dies with `parent`.
pub(crate) fn spawn(parent: ActorCell, work: impl Future<Output = ()> + Send + 'static) -> ActorCell {
    let work = Work(Mutex::new(Some(work.boxed())));
    ActorRuntime::spawn_linked_instant(None, work, (), parent).expect("it has no name to clash").0.get_cell()
}

/// Also waits for the result, and ends the child if the caller stops waiting. `None` if it panicked or was killed.
pub(super) async fn run<T: Send + 'static>(
    parent: ActorCell,
    work: impl Future<Output = T> + Send + 'static,
) -> Option<T> {
    let (mut sender, result) = oneshot::channel();
    spawn(parent, async move {
        tokio::select! {
            output = work => drop(sender.send(output)),
            () = sender.closed() => {}
        }
    });
    result.await.ok()
}
