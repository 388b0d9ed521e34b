//! A poor network, as a UDP relay on loopback.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tokio::net::UdpSocket;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

/// Past this many on their way, packets are dropped, as a router would.
const QUEUED_PACKETS: usize = 10_000;

pub struct Relay {
    pub address: SocketAddr,
    _tasks: JoinSet<Result<()>>,
}

struct Packet {
    due: Instant,
    bytes: Vec<u8>,
    through: Rc<UdpSocket>,
    to: SocketAddr,
}

#[derive(Clone)]
struct Line {
    queue: mpsc::Sender<Packet>,
    delay: Duration,
    loss: f64,
}

impl Relay {
    /// `delay` and `loss` apply in each direction. Packets keep their order.
    pub fn start(node: SocketAddr, delay: Duration, loss: f64) -> Result<Self> {
        let (front, (queue, mut queued)) = (socket()?, mpsc::channel::<Packet>(QUEUED_PACKETS));
        let (address, mut tasks) = (front.local_addr()?, JoinSet::new());
        tasks.spawn_local(Line { queue, delay, loss }.forward(front, node));
        tasks.spawn_local(async move {
            while let Some(Packet { due, bytes, through, to }) = queued.recv().await {
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                through.send_to(&bytes, to).await?;
            }
            Ok(())
        });
        Ok(Self { address, _tasks: tasks })
    }
}

impl Line {
    /// Gives each caller a socket of its own towards the node, so that the answers can be told apart.
    async fn forward(self, front: Rc<UdpSocket>, node: SocketAddr) -> Result<()> {
        let (mut backs, mut answering, mut bytes) = (HashMap::new(), JoinSet::new(), [0; 2048]);
        loop {
            let (length, caller) = front.recv_from(&mut bytes).await?;
            if !backs.contains_key(&caller) {
                let back = backs.entry(caller).or_insert(socket()?).clone();
                answering.spawn_local(self.clone().answer(back, front.clone(), caller));
            }
            self.pass(&bytes[..length], &backs[&caller], node);
        }
    }

    async fn answer(self, back: Rc<UdpSocket>, front: Rc<UdpSocket>, caller: SocketAddr) {
        let mut bytes = [0; 2048];
        while let Ok(length) = back.recv(&mut bytes).await {
            self.pass(&bytes[..length], &front, caller);
        }
    }

    fn pass(&self, bytes: &[u8], through: &Rc<UdpSocket>, to: SocketAddr) {
        if fastrand::f64() >= self.loss {
            let due = Instant::now() + self.delay;
            let _ = self.queue.try_send(Packet { due, bytes: bytes.to_vec(), through: through.clone(), to });
        }
    }
}

fn socket() -> Result<Rc<UdpSocket>> {
    Ok(UdpSocket::from_std(fascicle_quic::bind((Ipv4Addr::LOCALHOST, 0).into(), 1)?.remove(0))?.into())
}
