//! The `fascicle` binary.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // A capsule is this same binary, started again.
    fascicle::capsule::dispatch();
    fascicle::cli::main()
}
