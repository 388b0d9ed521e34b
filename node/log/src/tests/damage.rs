//! A lone node never serves what is damaged, says what is, and erases nothing.

use std::fs;

use super::*;

fn history() -> Vec<NewEntry> {
    (0..60).map(|n| if n % 20 == 0 { mark("m") } else { delta(&format!("{n:0100}")) }).collect()
}

/// Half of the thread is in a checkpoint, and half only in the Raft log.
async fn filled() -> Disk {
    let mut disk = Disk::new();
    disk.options.shards = 1;
    let log = disk.open().await;
    log.write(create("a")).await.unwrap();
    log.write(append("a", &history()[..30])).await.unwrap();
    let log = disk.restart(log).await;
    for entry in &history()[30..] {
        log.write(append("a", std::slice::from_ref(entry))).await.unwrap();
    }
    disk.release(log).await;
    disk
}

fn flip(file: &Path, at: impl FnOnce(&[u8]) -> usize) {
    let mut bytes = fs::read(file).unwrap();
    let at = at(&bytes);
    bytes[at] ^= 4;
    fs::write(file, bytes).unwrap();
}

fn cut(file: &Path, keep: impl FnOnce(u64) -> u64) {
    fs::File::options().write(true).open(file).unwrap().set_len(keep(file.metadata().unwrap().len())).unwrap();
}

impl Disk {
    fn segment(&self) -> PathBuf {
        self.files("log/raft").into_iter().rfind(|file| file.extension().is_some_and(|end| end == "wal")).unwrap()
    }

    /// The files that hold entries or say where they are. fjall's journal is always empty.
    fn contents(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let files = [self.files("log/raft"), self.files("log/state/keyspaces")].concat();
        files.into_iter().map(|file| (file.clone(), fs::read(file).unwrap())).collect()
    }

    fn copy(&self) -> Self {
        let copy = Self::new();
        copy_files(&self.options.dir, &copy.options.dir);
        copy
    }
}

#[tokio::test]
async fn a_flipped_bit_or_a_cut_in_the_raft_log_is_named_and_left_as_it_is() {
    let whole = filled().await;
    let harms: [fn(&Disk); 6] = [
        |disk| flip(&disk.segment(), |bytes| bytes.len() / 2),
        |disk| flip(&disk.segment(), |bytes| bytes.len() - 1),
        |disk| cut(&disk.segment(), |length| length - 1),
        |disk| cut(&disk.segment(), |_| 0),
        |disk| fs::remove_file(disk.segment()).unwrap(),
        |disk| fs::remove_file(disk.options.dir.join("log/raft/mark")).unwrap(),
    ];
    for harm in harms {
        let disk = whole.copy();
        harm(&disk);
        let before = disk.contents();
        let Err(OpenError::Damaged(what)) = disk.try_open().await else { panic!("the damage went unnoticed") };
        assert!(what.contains("log/raft/"), "{what}");
        assert!(disk.contents() == before);
    }
}

#[tokio::test]
async fn a_write_that_a_crash_tore_is_no_damage() {
    let disk = filled().await;
    let segment = fs::read(disk.segment()).unwrap();
    fs::write(disk.segment(), [&segment[..], &segment[..100]].concat()).unwrap();
    flip(&disk.options.dir.join("log/raft/mark"), |_| 9);
    let log = disk.open().await;
    log.write(append("a", &[delta("more")])).await.unwrap();
    assert_eq!(stored(&disk.crash(log).await, "a").await, [history(), vec![delta("more")]].concat());
}

#[tokio::test]
async fn whatever_happens_to_a_file_of_the_store_no_wrong_entry_is_served() {
    let whole = filled().await;
    let harms: [fn(&Path); 4] = [
        |file| flip(file, |bytes| bytes.len() / 9),
        |file| flip(file, |bytes| bytes.len() * 3 / 4),
        |file| cut(file, |length| length / 2),
        |file| fs::remove_file(file).unwrap(),
    ];
    let mut noticed = 0;
    for (file, _) in whole.contents().iter().filter(|(file, _)| !file.starts_with(whole.options.dir.join("log/raft"))) {
        for (kind, harm) in harms.iter().enumerate() {
            let disk = whole.copy();
            harm(&disk.options.dir.join(file.strip_prefix(&whole.options.dir).unwrap()));
            let is_data = |file: &Path| ["tables", "blobs"].iter().any(|dir| file.parent().unwrap().ends_with(dir));
            let data: Vec<_> = disk.contents().into_iter().filter(|(file, _)| is_data(file)).collect();
            let read = async { disk.try_open().await.map_err(Fault::internal)?.read(page("a", 1)).await };
            match read.await {
                Ok(slice) => assert!(entries(&slice).into_iter().eq((2..).zip(history())), "{file:?} {kind}"),
                Err(fault) => {
                    assert!(
                        fault.message.contains("damaged") && fault.message.contains("log/state"),
                        "{file:?} {kind}: {fault}"
                    );
                    disk.released().await;
                    assert!(
                        data.iter().all(|(file, bytes)| fs::read(file).is_ok_and(|now| now == *bytes)),
                        "{file:?} {kind}"
                    );
                    noticed += 1;
                }
            }
        }
    }
    assert!(noticed > 20, "{noticed}");
}

#[tokio::test]
async fn a_missing_part_is_never_taken_for_an_empty_one() {
    let whole = filled().await;
    let last_file = whole.files("log/state/keyspaces").into_iter().rfind(|file| file.ends_with("current")).unwrap();
    let keyspace = last_file.parent().unwrap().strip_prefix(&whole.options.dir).unwrap();
    for part in ["format", "log", "log/raft", "log/state", keyspace.to_str().unwrap()] {
        let disk = whole.copy();
        fs::rename(disk.options.dir.join(part), disk.options.dir.join("lost")).unwrap();
        assert!(matches!(disk.try_open().await, Err(OpenError::Damaged(_))), "{part}");
    }
}

#[tokio::test]
async fn damaged_deltas_do_not_stop_a_read_without_them() {
    let disk = filled().await;
    let holds_deltas = |(file, _): &(PathBuf, _)| file.parent().unwrap().ends_with("blobs");
    flip(&disk.contents().into_iter().filter(holds_deltas).max_by_key(|(_, bytes)| bytes.len()).unwrap().0, |_| 999);
    let log = disk.open().await;
    assert_eq!(code(log.read(page("a", 0)).await), Some(Code::Internal));
    let outline = Read { filter: Filter { without_deltas: true, ..Filter::default() }, ..page("a", 1) };
    assert_eq!(entries(&log.read(outline).await.unwrap()), [2, 22, 42].map(|seq| (seq, mark("m"))));
    log.write(append("a", &[delta("more")])).await.unwrap();
}

#[tokio::test]
async fn the_scan_names_any_changed_cut_or_missing_file_of_history_that_nobody_reads() {
    let whole = filled().await;
    let harms: [fn(&Path); 3] = [
        |file| flip(file, |bytes| bytes.len() / 2),
        |file| cut(file, |length| length - 1),
        |file| fs::remove_file(file).unwrap(),
    ];
    for (folder, harm) in ["tables", "blobs"].into_iter().flat_map(|folder| harms.map(|harm| (folder, harm))) {
        let disk = whole.copy();
        let log = disk.open().await;
        let machine = log.local.group(0).unwrap().machine.clone();
        assert_eq!((crate::scan::scan(&machine), machine.storage.health.damage()), (2, None));
        let is_history = |file: &&PathBuf| file.parent().unwrap().ends_with(folder);
        let file = disk.files("log/state/keyspaces").iter().rfind(is_history).unwrap().clone();
        harm(&file);
        let store = || Vec::from_iter(disk.files("log/state/keyspaces").iter().map(|file| fs::read(file).unwrap()));
        let before = store();
        log.local.groups().iter().for_each(|group| _ = crate::scan::scan(&group.machine));
        assert!(log.status().await.summary.contains(file.to_str().unwrap()), "{file:?}");
        assert!(!machine.storage.health.has_failed() && store() == before);
    }
}
