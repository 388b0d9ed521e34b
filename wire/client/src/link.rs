//! Keeps a client connected, to whichever member answers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fascicle_quic::settings::ClientConfig;
use fascicle_quic::{Session, Turn};
use fascicle_wire::frame::{Head, Hello, ToClient};
use fascicle_wire::{Code, Fault};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::Connector;
use crate::exchange::Exchange;

/// How long a node may be silent when there is another to go to, and when there is none.
const PATIENCE: [Duration; 2] = [Duration::from_millis(700), Duration::from_secs(5)];
/// A node that refuses everything for this long may be cut off from the others.
const LEAVE_UNAVAILABLE_AFTER: Duration = Duration::from_secs(4);
const RETRY_AFTER: Duration = Duration::from_millis(50);
const MAX_RECONNECT_AFTER: Duration = Duration::from_secs(2);
/// A node's own limit on entries is far lower. This only guards against nonsense.
const MAX_FRAME_BYTES: usize = 1 << 30;

pub(crate) struct Shared {
    pub exchange: Mutex<Exchange>,
    pub members: Mutex<Vec<String>>,
    pub hello: Hello,
    pub setback: Notify,
}

/// The client's side of one connection.
pub(crate) struct Link {
    shared: Arc<Shared>,
    greeted: bool,
    /// How many attempts before this one have failed. A slow network gets more time with each.
    failures: u32,
    has_alternative: bool,
    welcomed: Option<oneshot::Sender<()>>,
    closed: Option<oneshot::Sender<Fault>>,
}

impl Session for Link {
    fn turn(&mut self, turn: Turn<'_>) -> Result<(), Fault> {
        if turn.room > 0 && !std::mem::replace(&mut self.greeted, true) {
            self.shared.hello.write(turn.output, &[]);
        }
        let mut exchange = self.shared.exchange.lock();
        exchange.ended.clone().map_or(Ok(()), Err)?;
        while let Some(frame) = turn.input.next(MAX_FRAME_BYTES)? {
            match ToClient::decode(&frame)? {
                ToClient::Welcome(welcome) => {
                    self.has_alternative = welcome.members.len() > 1;
                    *self.shared.members.lock() = welcome.members;
                    if let Some(welcomed) = self.welcomed.take() {
                        exchange.connected(turn.waker.clone());
                        let _ = welcomed.send(());
                    }
                }
                head => exchange.receive(head, frame),
            }
        }
        if exchange.setback.is_some() {
            self.shared.setback.notify_one();
        }
        if self.has_alternative
            && exchange.unavailable_since.take_if(|since| since.elapsed() > LEAVE_UNAVAILABLE_AFTER).is_some()
        {
            return Err(Fault::unavailable("the node cannot reach a quorum"));
        }
        exchange.write(turn.output, turn.room);
        Ok(())
    }

    fn patience(&self) -> Option<Duration> {
        let [short, long] = PATIENCE;
        Some(if self.has_alternative { (short * (1 + self.failures / 2)).min(long) } else { long })
    }

    fn closed(&mut self, reason: Fault) {
        self.shared.exchange.lock().disconnected(reason.clone());
        if let Some(closed) = self.closed.take() {
            let _ = closed.send(reason);
        }
    }
}

/// The task behind a client.
pub(crate) struct Keeper {
    pub shared: Arc<Shared>,
    pub connector: Connector,
    pub config: ClientConfig,
    /// The addresses that the user gave. They stay in use, since they may be the only ones that reach the cluster.
    pub seeds: Vec<String>,
    /// Told when the first connection stands, or why none could.
    pub first: Option<oneshot::Sender<Result<(), Fault>>>,
}

impl Keeper {
    pub async fn run(mut self) {
        let (mut failures, mut next) = (0, 0);
        let reason = loop {
            let (targets, unresolved) = self.targets().await;
            let (reason, was_up) = match targets.get(next % targets.len().max(1)) {
                Some(&address) => {
                    let last_chance = self.first.is_some() && next + 1 == targets.len();
                    let (reason, was_up) = self.connect(address, failures, targets.len() > 1 && !last_chance).await;
                    (reason.within(format_args!("the node at {address}")), was_up)
                }
                None => (unresolved, false),
            };
            (failures, next) = (if was_up { 0 } else { failures + 1 }, next + 1);
            let ended = self.shared.exchange.lock().ended.is_some();
            if ended || !reason.code.is_transient() || (self.first.is_some() && next >= targets.len()) {
                break reason;
            }
            tracing::debug!(%reason, "reconnecting");
            {
                let mut exchange = self.shared.exchange.lock();
                exchange.disconnected(reason);
                exchange.retry();
            }
            // Every member gets one quick try. Jitter keeps thousands of clients from returning at the same instant.
            let rounds = failures / targets.len().max(1) as u32;
            let pause = (RETRY_AFTER * 2u32.pow(rounds.min(6))).min(MAX_RECONNECT_AFTER);
            tokio::time::sleep(pause.mul_f32(fastrand::f32())).await;
        };
        self.shared.exchange.lock().end(reason.clone());
        if let Some(first) = self.first {
            let _ = first.send(Err(reason));
        }
    }

    /// The distinct addresses to try, and what to say if there are none.
    async fn targets(&self) -> (Vec<SocketAddr>, Fault) {
        let members = self.shared.members.lock().clone();
        let (mut targets, mut fault) = (Vec::new(), Fault::bad_request("no address was given"));
        for name in self.seeds.iter().chain(&members) {
            match tokio::net::lookup_host(name).await {
                Ok(found) => {
                    found.for_each(|address| targets.extend(Some(address).filter(|new| !targets.contains(new))))
                }
                Err(error) => fault = Fault::unavailable(format_args!("cannot resolve {name:?} as HOST:PORT: {error}")),
            }
        }
        (targets, fault)
    }

    /// Serves one connection until it ends. Says why it did, and whether it had been welcomed.
    async fn connect(&mut self, address: SocketAddr, failures: u32, has_alternative: bool) -> (Fault, bool) {
        let ((welcomed, welcome), (closed, mut closing)) = (oneshot::channel(), oneshot::channel());
        let shared = self.shared.clone();
        let link =
            Link { shared, greeted: false, failures, has_alternative, welcomed: Some(welcomed), closed: Some(closed) };
        if let Err(error) = self.connector.dial(self.config.clone(), address, link) {
            return (Fault::unavailable(format_args!("cannot open a UDP socket: {error}")), false);
        }
        let was_up = welcome.await.is_ok();
        if was_up && let Some(first) = self.first.take() {
            let _ = first.send(Ok(()));
        }
        loop {
            let setback = async {
                self.shared.setback.notified().await;
                tokio::time::sleep(RETRY_AFTER).await;
            };
            tokio::select! {
                reason = &mut closing => {
                    return (reason.unwrap_or_else(|_| Fault::new(Code::Internal, "the client's runtime has stopped")), was_up);
                }
                () = setback => self.shared.exchange.lock().retry(),
            }
        }
    }
}
