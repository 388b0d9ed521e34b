//! The steps that a token takes, from its encoding to its subscribers: `cargo bench -p fascicle-bench`.

mod node;
mod wire;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

criterion::criterion_group!(
    benches,
    wire::encoding,
    wire::checked_access,
    node::coalescing,
    node::commit,
    node::fan_out,
    node::append_to_subscriber
);
criterion::criterion_main!(benches);
