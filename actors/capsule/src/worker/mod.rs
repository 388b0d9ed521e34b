//! The process that runs TypeScript. It is single-threaded, and its only way out is its connection to the node.
//!
//! This file is the event loop. What the code sees is in `prelude/`, on top of the few functions in `natives`.

mod command;
mod compile;
mod connection;
mod declarations;
mod imports;
mod natives;
pub mod protocol;

use std::{io, os::unix::net::UnixStream, rc::Rc, time::Duration};

use connection::Connection;
use imports::Imports;
use protocol::{Role, ToNode};
use rquickjs::{Context, Ctx, Function, Object, Persistent, Runtime, Value};

use crate::Config;

/// Half of the stack that Linux gives a main thread, so that deep recursion is an error and not a crash.
const STACK_BYTES: usize = 4 << 20;

/// A JavaScript engine with the prelude loaded. It is made once, knowing nothing of any capsule, and each worker is a
/// fork with a copy of it.
pub struct Engine {
    /// The exports of `prelude/jobs.ts`. They must be dropped before the context.
    jobs: Persistent<Object<'static>>,
    context: Context,
}

impl Engine {
    pub fn new() -> io::Result<Self> {
        let runtime = Runtime::new().map_err(io::Error::other)?;
        let imports = Imports::new(None, Role::Model);
        runtime.set_max_stack_size(STACK_BYTES);
        runtime.set_loader(imports.clone(), imports);
        runtime.set_host_promise_rejection_tracker(Some(Box::new(|ctx, promise, reason, handled| {
            let track = natives::object(&ctx).and_then(|native| native.get::<_, Function>("onRejection"));
            // It fails only when the heap is full, which the run reports by itself.
            let _ = track.and_then(|track| track.call::<_, ()>((promise, reason, handled)));
        })));
        let context = Context::full(&runtime).map_err(io::Error::other)?;
        let jobs = context.with(|ctx| {
            natives::install_common(&ctx)?;
            imports::prelude(&ctx, "jobs").map(|jobs| Persistent::save(&ctx, jobs))
        });
        Ok(Self { jobs: jobs.map_err(io::Error::other)?, context })
    }

    /// Makes this process a worker.
    pub fn work(&self, config: &Config, role: Role, connection: UnixStream) -> ! {
        let (runtime, connection) = (self.context.runtime(), Rc::new(Connection::new(connection)));
        let (imports, watched) = (Imports::new(config.code.clone(), role), connection.clone());
        runtime.set_memory_limit((config.limits.heap_mib as usize).saturating_mul(1 << 20));
        runtime.set_loader(imports.clone(), imports.clone());
        runtime.set_interrupt_handler(Some(Box::new(move || watched.should_interrupt())));
        self.context.with(|ctx| {
            let served = natives::install(&ctx, config, role, &connection, &imports)
                .and_then(|()| serve(&ctx, &self.jobs.clone().restore(&ctx)?, &connection));
            if let Err(error) = served {
                let error = rquickjs::CaughtError::from_error(&ctx, error).to_string();
                // The loop itself fails when the code has filled the heap, or has broken the built-ins that it uses.
                let full = error.contains("out of memory") || error.to_lowercase().contains("null");
                let cause = if full {
                    natives::out_of_memory(config)
                } else {
                    format!("the TypeScript worker failed: {error}")
                };
                connection.say(&ToNode::Fatal(cause));
            }
        });
        // Freeing the heap piece by piece would only delay the end.
        std::process::exit(0)
    }
}

fn serve<'js>(ctx: &Ctx<'js>, jobs: &Object<'js>, connection: &Connection) -> rquickjs::Result<()> {
    let [receive, tick, settle, crashed] =
        ["receive", "tick", "settle", "crashed"].map(|name| jobs.get::<_, Function>(name));
    let (receive, tick, settle, crashed) = (receive?, tick?, settle?, crashed?);
    // What no `catch` can stop, such as an interrupt, arrives here.
    let step = |result: rquickjs::Result<()>| -> rquickjs::Result<()> {
        if result.is_err() {
            crashed.call::<_, ()>((ctx.catch(),))?;
        }
        while let Err(error) = ctx.drain_jobs() {
            crashed.call::<_, ()>((error.into_value(ctx).unwrap_or_else(|_| Value::new_undefined(ctx.clone())),))?;
        }
        Ok(())
    };
    loop {
        let mut wait_ms: Option<f64> = settle.call(())?;
        if wait_ms == Some(0.0) {
            step(tick.call(()))?;
            wait_ms = settle.call(())?;
        }
        match connection.next_line(wait_ms.and_then(|ms| Duration::try_from_secs_f64(ms / 1000.0).ok())) {
            Ok(Some(line)) => step(receive.call((line,)))?,
            Ok(None) => {}
            Err(_) => return Ok(()),
        }
    }
}
