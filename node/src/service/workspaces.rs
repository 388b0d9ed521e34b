//! Moves workspaces between nodes, as tar archives that the new owner pulls piece by piece.

use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use dashmap::DashMap;
use fascicle_actors::capsule::{Peers, Workspaces};
use fascicle_log::Log;
use fascicle_wire::{Code, Fault};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::{Operation, Service, owner};

const PULL: u8 = 0x33;
const PIECE_BYTES: usize = 512 << 10;
/// After this long, a transfer that nobody pulls is given up.
const STALL: Duration = Duration::from_secs(60);

/// Asks for the next piece of a transfer.
#[derive(Clone, Serialize, Deserialize)]
struct Pull {
    thread: String,
    transfer: String,
    is_first: bool,
}

type Transfers = Arc<DashMap<String, flume::Receiver<io::Result<Bytes>>>>;

pub(super) struct Cluster(pub Log);

#[async_trait]
impl Peers for Cluster {
    fn this_node(&self) -> u64 {
        self.0.identity().node_id()
    }

    async fn fetch(&self, node: u64, thread: &str, into: &Path) -> Result<(), Fault> {
        // The last owner may not have heard yet that it no longer is.
        let start = || async {
            let pull = Pull { thread: thread.to_owned(), transfer: self.0.mint_id(None), is_first: true };
            let piece = pull.send(&self.0, node).await?;
            Ok((Pull { is_first: false, ..pull }, piece))
        };
        let (pull, piece) = owner::patiently(true, start).await?;
        let (download, into) =
            (Download { log: self.0.clone(), runtime: Handle::current(), node, pull, piece }, into.to_owned());
        let unpack = move || {
            tar::Archive::new(download).unpack(&into)?;
            // The other node removes its copy next.
            io::Result::Ok(rustix::fs::syncfs(std::fs::File::open(&into)?)?)
        };
        tokio::task::spawn_blocking(unpack).await.map_err(Fault::internal)?.map_err(Fault::unavailable)
    }

    async fn release(&self, node: u64, thread: &str) {
        let request = serde_json::to_vec(&Release(thread.to_owned())).unwrap_or_default();
        // A node that misses this finds later that its copy is out of date, and sets it aside.
        let _ = self.0.call(node, Release::SERVICE, request.into()).await;
    }
}

impl Pull {
    async fn send(&self, log: &Log, node: u64) -> Result<Bytes, Fault> {
        log.call(node, PULL, serde_json::to_vec(self).map_err(Fault::internal)?.into()).await
    }
}

struct Download {
    log: Log,
    runtime: Handle,
    node: u64,
    pull: Pull,
    piece: Bytes,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.is_empty() {
            self.piece = self.runtime.block_on(self.pull.send(&self.log, self.node)).map_err(io::Error::other)?;
        }
        (&mut self.piece).reader().read(buffer)
    }
}

struct Upload(flume::Sender<io::Result<Bytes>>);

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.send_timeout(Ok(Bytes::copy_from_slice(bytes)), STALL);
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::TimedOut.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Links are packed as links. Sockets and pipes mean nothing without their processes, and are left out.
fn pack(folder: &Path, upload: Upload) -> io::Result<()> {
    let mut archive = tar::Builder::new(BufWriter::with_capacity(PIECE_BYTES, upload));
    archive.follow_symlinks(false);
    let packed = (|| {
        let mut left: Vec<_> =
            Workspaces::PARTS.into_iter().map(PathBuf::from).filter(|part| folder.join(part).exists()).collect();
        while let Some(name) = left.pop() {
            let path = folder.join(&name);
            let kind = path.symlink_metadata()?.file_type();
            if kind.is_dir() || kind.is_file() || kind.is_symlink() {
                archive.append_path_with_name(&path, &name)?;
            }
            for entry in kind.is_dir().then(|| path.read_dir()).transpose()?.into_iter().flatten() {
                left.push(name.join(entry?.file_name()));
            }
        }
        Ok(())
    })();
    match packed {
        Ok(()) => archive.into_inner()?.flush(),
        // Before the builder is dropped: it would end the archive as if it were whole.
        Err(error) => {
            archive.get_ref().get_ref().0.send_timeout(Err(error), STALL).map_err(|_| io::ErrorKind::TimedOut.into())
        }
    }
}

impl Service {
    pub(super) fn offer_workspaces(&self) {
        self.offer::<Release>();
        self.offer_handover();
        let (service, transfers) = (self.downgrade(), Transfers::default());
        self.log().serve(PULL, move |request: Bytes| {
            let (service, transfers) = (service.upgrade(), transfers.clone());
            async move { service?.next_piece(serde_json::from_slice(&request).map_err(Fault::internal)?, transfers).await }
        });
    }

    pub(super) fn owns(&self, thread: &str) -> bool {
        self.log().ownership(self.log().shard_of(thread)).borrow().is_some()
    }

    async fn next_piece(&self, pull: Pull, transfers: Transfers) -> Result<Bytes, Fault> {
        if pull.is_first {
            let folder = self.capsules().workspaces().folder(&pull.thread);
            if self.owns(&pull.thread) {
                return Err(Fault::unavailable("that node still runs the thread"));
            }
            if !folder.is_dir() {
                return Err(Fault::new(Code::NotFound, "that node no longer has it"));
            }
            let ((sender, pieces), transfers, id) = (flume::bounded(2), transfers.clone(), pull.transfer.clone());
            transfers.insert(id.clone(), pieces);
            self.0.runtime.spawn(async move {
                let _ = tokio::task::spawn_blocking(move || pack(&folder, Upload(sender))).await;
                sleep(STALL).await;
                transfers.remove(&id);
            });
        }
        let pieces = transfers.get(&pull.transfer).map(|pieces| pieces.clone());
        let piece = pieces.ok_or_else(|| Fault::unavailable("the transfer was given up"))?.into_recv_async().await;
        // A whole archive ends by itself, so that nobody asks past its last piece.
        piece.map_err(|_| Fault::unavailable("the transfer broke off"))?.map_err(Fault::internal)
    }
}

/// To a workspace's last holder: it has arrived.
#[derive(Clone, Serialize, Deserialize)]
struct Release(String);

impl Operation for Release {
    const SERVICE: u8 = 0x35;
    type Output = ();

    async fn perform(self, service: &Service) -> Result<(), Fault> {
        if !service.owns(&self.0) {
            service.capsules().workspaces().remove(&self.0).await;
        }
        Ok(())
    }
}
