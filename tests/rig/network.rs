//! A network between nodes that a test can cut, slow down and make lossy: a UDP proxy on loopback in front of each
//! node's peer port.

use std::collections::{HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::task::JoinSet;

/// Nodes are numbered in the order of their [`Network::attach`].
pub struct Network {
    state: Arc<Mutex<State>>,
    tasks: JoinSet<()>,
}

struct State {
    /// Each node's own peer port, once it is known.
    ports: Vec<Option<u16>>,
    /// `(from, to)`
    cut: HashSet<(usize, usize)>,
    loss: f64,
    delay: Duration,
    random: fastrand::Rng,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        let state = State { ports: Vec::new(), cut: HashSet::new(), loss: 0.0, delay: Duration::ZERO, random };
        Self { state: Arc::new(Mutex::new(state)), tasks: JoinSet::new() }
    }

    /// Makes room for one more node, and gives its `--peer-advertise`. Nothing reaches it before [`Self::locate`].
    pub fn attach(&mut self) -> String {
        let front = socket();
        let address = front.local_addr().unwrap().to_string();
        let mut state = self.state.lock().unwrap();
        self.tasks.spawn(relay(self.state.clone(), front, state.ports.len()));
        state.ports.push(None);
        address
    }

    /// Says on which port a node really listens.
    pub fn locate(&self, node: usize, port: u16) {
        self.state.lock().unwrap().ports[node] = Some(port);
    }

    /// Drops what `from` sends to `to`, and not the reverse.
    pub fn cut(&self, from: usize, to: usize) {
        self.state.lock().unwrap().cut.insert((from, to));
    }

    /// Cuts a node off from all the others, both ways.
    pub fn isolate(&self, node: usize) {
        let state = &mut *self.state.lock().unwrap();
        state.cut.extend((0..state.ports.len()).flat_map(|other| [(node, other), (other, node)]));
    }

    /// Loses this share of all packets, and delays the rest by up to `delay`, which reorders them.
    pub fn degrade(&self, loss: f64, delay: Duration) {
        let mut state = self.state.lock().unwrap();
        (state.loss, state.delay) = (loss, delay);
    }

    pub fn heal(&self) {
        self.degrade(0.0, Duration::ZERO);
        self.state.lock().unwrap().cut.clear();
    }
}

impl State {
    /// When a packet between two ports arrives, if it does.
    fn fate(&mut self, from: u16, to: u16) -> Option<Duration> {
        let node = |port| self.ports.iter().position(|known| *known == Some(port));
        let is_cut = node(from).zip(node(to)).is_some_and(|pair| self.cut.contains(&pair));
        (!is_cut && self.random.f64() >= self.loss).then(|| self.delay.mul_f64(0.5 + self.random.f64() / 2.0))
    }
}

fn socket() -> Arc<UdpSocket> {
    let socket = fascicle_quic::bind((Ipv4Addr::LOCALHOST, 0).into(), 1).unwrap().remove(0);
    Arc::new(UdpSocket::from_std(socket).unwrap())
}

/// Gives each caller a socket of its own towards the node, so that the answers can be told apart.
async fn relay(state: Arc<Mutex<State>>, front: Arc<UdpSocket>, node: usize) {
    let (mut backs, mut answering, mut packet) = (HashMap::new(), JoinSet::new(), [0; 2048]);
    while let Ok((length, caller)) = front.recv_from(&mut packet).await {
        let Some(port) = state.lock().unwrap().ports[node] else { continue };
        let back = backs.entry(caller).or_insert_with(|| {
            let back = socket();
            answering.spawn(answer(state.clone(), back.clone(), front.clone(), caller));
            back
        });
        pass(&state, &packet[..length], caller.port(), back, (Ipv4Addr::LOCALHOST, port).into()).await;
    }
}

async fn answer(state: Arc<Mutex<State>>, back: Arc<UdpSocket>, front: Arc<UdpSocket>, caller: SocketAddr) {
    let mut packet = [0; 2048];
    while let Ok((length, node)) = back.recv_from(&mut packet).await {
        pass(&state, &packet[..length], node.port(), &front, caller).await;
    }
}

async fn pass(state: &Mutex<State>, packet: &[u8], from: u16, through: &Arc<UdpSocket>, to: SocketAddr) {
    let fate = state.lock().unwrap().fate(from, to.port());
    match fate {
        None => {}
        Some(Duration::ZERO) => _ = through.send_to(packet, to).await,
        Some(delay) => {
            let (packet, through) = (packet.to_vec(), through.clone());
            tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                through.send_to(&packet, to).await
            });
        }
    }
}
