use super::*;

#[test]
fn a_merge_rewrites_only_a_part_of_a_long_history() {
    const THREADS: u8 = 100;
    const CHECKPOINTS: u8 = 200;
    let dir = tempfile::tempdir().unwrap();
    Store::create(dir.path()).unwrap();
    let space = Store::open(dir.path()).unwrap().new_space(0).unwrap();
    let row = |thread: u8, checkpoint: u8| {
        let mut value = vec![0; 400];
        fastrand::Rng::with_seed(u64::from(thread) << 8 | u64::from(checkpoint)).fill(&mut value);
        (Bytes::from(vec![thread, checkpoint]), Some(Bytes::from(value)))
    };
    let tables = || -> BTreeMap<_, _> {
        let list = space.keyspace.tree.current_version();
        list.iter_tables().map(|table| (table.id(), table.metadata.file_size)).collect()
    };
    let mut written = Vec::new();
    for checkpoint in 0..CHECKPOINTS {
        space.ingest((0..THREADS).map(|thread| Ok(row(thread, checkpoint)))).unwrap();
        let before = tables();
        space.compact(|| false).unwrap();
        written.push(tables().iter().filter(|(id, _)| !before.contains_key(id)).map(|(_, bytes)| bytes).sum::<u64>());
    }
    // Five merges, each of which would write nearly everything if there were one level.
    let (lately, stored) = (written.iter().rev().take(20).sum::<u64>(), tables().values().sum::<u64>());
    assert!(lately > 0 && lately < stored * 5 / 2, "{lately} of {stored}");
    for (key, value) in (0..THREADS).flat_map(|thread| (0..CHECKPOINTS).map(move |at| row(thread, at))) {
        assert_eq!(space.get(&key).unwrap(), value);
    }
}
