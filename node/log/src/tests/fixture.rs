//! Every release must open the logs in `fixtures/`, so they are never written again.

use super::*;
use crate::MetaChange;
use crate::folder::FORMAT;

fn fixture(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/format-{format}"))
}

fn batch() -> Vec<NewEntry> {
    let invoked = |entry| NewEntry { invocation_id: Some("i".into()), ..entry };
    vec![invoked(delta(&"x".repeat(600))), invoked(mark("m")), delta("y")]
}

fn named(id: &str) -> Write {
    create_with(id, ThreadSpec { name: Some("name".into()), name_is_key: true, ..Default::default() })
}

/// The same writes twice: once behind a checkpoint, and once only in the Raft log.
async fn write_fixture() {
    let disk = Disk::new();
    let mut log = disk.open().await;
    log.write(named("named")).await.unwrap();
    for (id, thread) in (1..).zip(["stored", "logged"]) {
        let gone = format!("{thread}-gone");
        for write in [
            create(thread),
            answering(key("k", 1), append(thread, &batch())),
            answering(produced(id, 0, 1), append(thread, &batch())),
            fenced(&log, 7, noting(thread, Table::Outbox, "k", Some("v"))),
            close(thread),
            create(&gone),
            delete(&gone),
        ] {
            log.write(write).await.unwrap();
        }
        log.meta_write(vec![MetaChange { key: thread.into(), value: Some("v".into()), expect: None }]).await.unwrap();
        if id == 1 {
            log = disk.restart(log).await;
        }
    }
    disk.release(log).await;
    copy_files(&disk.options.dir.join("log"), &fixture(FORMAT));
}

#[tokio::test]
async fn the_log_of_every_format_still_opens() {
    if !fixture(FORMAT).exists() {
        write_fixture().await;
        panic!("commit the new {}", fixture(FORMAT).display());
    }
    for format in 1..=FORMAT {
        // A fixture has no keys, so it borrows the identity of a new node.
        let disk = Disk::new();
        disk.release(disk.open().await).await;
        std::fs::remove_dir_all(disk.options.dir.join("log")).unwrap();
        copy_files(&fixture(format), &disk.options.dir.join("log"));
        std::fs::write(disk.options.dir.join("format"), format!("fascicle {format}\n")).unwrap();

        let log = disk.open().await;
        for (id, thread) in (1..).zip(["stored", "logged"]) {
            assert_eq!(stored(&log, thread).await, [batch(), batch(), vec![mark("end")]].concat());
            let filter = Filter { without_deltas: true, invocation: Some("i".into()), ..Filter::default() };
            let outline = log.read(Read { filter, ..page(thread, 0) }).await.unwrap();
            assert!(outline.closed && entries(&outline).iter().map(|(seq, _)| *seq).eq([3, 6]));
            assert_eq!(log.recall(thread, &key("k", 1)).await.unwrap().unwrap().seq, 4);
            assert_eq!(log.recall(thread, &produced(id, 0, 1)).await.unwrap().unwrap().seq, 7);
            assert_eq!(log.note(Table::Outbox, thread, "k").await.unwrap().unwrap(), "v");
            assert_eq!(code(log.thread(&format!("{thread}-gone")).await), Some(Code::Gone));
            assert_eq!(log.meta_get(thread).unwrap(), "v");
        }
        let again = log.write(named(&log.mint_id(Some(log.shard_of("named"))))).await.unwrap();
        assert_eq!(again.existing.as_deref(), Some("named"));
    }
}
