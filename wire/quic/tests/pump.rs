use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fascicle_quic::pinned::{self, Fingerprint};
use fascicle_quic::{Acceptor, Pump, Session, Turn, bind, settings};
use fascicle_wire::frame::{Head, Lines};
use fascicle_wire::{Code, Fault};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// Sends each body back, and refuses the body "no".
struct Echo;

impl Session for Echo {
    fn turn(&mut self, turn: Turn<'_>) -> Result<(), Fault> {
        while turn.output.len() < turn.room {
            let Some(frame) = turn.input.next(usize::MAX)? else { return Ok(()) };
            match frame.into_body() {
                body if body == "no" => return Err(Fault::new(Code::Forbidden, "not that")),
                body => Lines { id: 0, through: 0 }.write(turn.output, &body),
            }
        }
        if turn.room > 0 {
            turn.waker.wake_by_ref();
        }
        Ok(())
    }
}

/// Sends one body, and reports what comes back.
struct Caller(Option<Bytes>, UnboundedSender<Result<Bytes, Fault>>, Duration);

impl Session for Caller {
    fn turn(&mut self, turn: Turn<'_>) -> Result<(), Fault> {
        if let Some(body) = self.0.take_if(|_| turn.room > 0) {
            Lines { id: 0, through: 0 }.write(turn.output, &body);
        }
        while let Some(frame) = turn.input.next(usize::MAX)? {
            let _ = self.1.send(Ok(frame.into_body()));
        }
        Ok(())
    }

    fn patience(&self) -> Option<Duration> {
        Some(self.2)
    }

    fn closed(&mut self, reason: Fault) {
        let _ = self.1.send(Err(reason));
    }
}

/// A server's settings, with the fingerprint of the CA in its chain. A forger shows a CA that did not sign its leaf.
fn identity(forged: bool) -> (settings::ServerConfig, Fingerprint) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let [signer, other] =
        [(); 2].map(|()| CertifiedIssuer::self_signed(params.clone(), KeyPair::generate().unwrap()).unwrap());
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["node".into()]).unwrap().signed_by(&key, &signer).unwrap();
    let shown = if forged { other.der() } else { signer.der() };
    let chain = vec![leaf.der().clone(), shown.clone()];
    let key = CertifiedKey::from_der(chain, key.serialize_der().try_into().unwrap(), &pinned::provider()).unwrap();
    (settings::server(Arc::new(SingleCertAndKey::from(key))), pinned::fingerprint(shown))
}

fn serve(config: &settings::ServerConfig, socket: std::net::UdpSocket) -> (Pump<Echo>, tokio::task::JoinHandle<()>) {
    let acceptor = Acceptor { config: config.clone(), secret: b"secret".into(), session: Box::new(|| Echo) };
    let (pump, task) = Pump::new(socket, Some(acceptor)).unwrap();
    (pump, tokio::spawn(task))
}

fn socket() -> (std::net::UdpSocket, SocketAddr) {
    let socket = bind("127.0.0.1:0".parse().unwrap(), 1).unwrap().remove(0);
    let address = socket.local_addr().unwrap();
    (socket, address)
}

struct Client(Pump<Caller>, Duration);

impl Client {
    fn new() -> Self {
        let (pump, task) = Pump::new(socket().0, None).unwrap();
        tokio::spawn(task);
        Self(pump, Duration::from_secs(25))
    }

    fn call(
        &self,
        address: SocketAddr,
        fingerprint: Fingerprint,
        body: impl Into<Bytes>,
    ) -> UnboundedReceiver<Result<Bytes, Fault>> {
        let (sender, answers) = unbounded_channel();
        self.0.connect(settings::client(fingerprint), address, Caller(Some(body.into()), sender, self.1));
        answers
    }
}

#[tokio::test]
async fn many_connections_on_one_socket_carry_small_and_large_frames() {
    let ((config, fingerprint), (socket, address), client) = (identity(false), socket(), Client::new());
    let _server = serve(&config, socket);
    let body = |index: usize| {
        (0..if index == 0 { 6 << 20 } else { index * 97 }).map(|at| (at % 251) as u8).collect::<Vec<_>>()
    };
    let calls: Vec<_> = (0..100).map(|index| client.call(address, fingerprint, body(index))).collect();
    for (index, mut answers) in calls.into_iter().enumerate() {
        assert!(answers.recv().await.unwrap().unwrap() == body(index), "connection {index}");
    }
}

#[tokio::test]
async fn a_sessions_fault_reaches_the_other_side() {
    let ((config, fingerprint), (socket, address), client) = (identity(false), socket(), Client::new());
    let _server = serve(&config, socket);
    assert_eq!(
        client.call(address, fingerprint, "no").recv().await.unwrap(),
        Err(Fault::new(Code::Forbidden, "not that"))
    );
}

#[tokio::test]
async fn a_node_of_another_cluster_is_refused_even_if_it_shows_our_ca() {
    for forged in [false, true] {
        let ((config, shown), (socket, address), client) = (identity(forged), socket(), Client::new());
        let _server = serve(&config, socket);
        let fault = client.call(address, if forged { shown } else { [0; 16] }, "hi").recv().await.unwrap().unwrap_err();
        assert_eq!(fault.code, Code::Unauthorized, "{fault}");
    }
}

#[tokio::test]
async fn a_restarted_node_resets_its_old_connections() {
    let ((config, fingerprint), (socket, address), client) = (identity(false), socket(), Client::new());
    let (_killed, task) = serve(&config, socket.try_clone().unwrap());
    let mut answers = client.call(address, fingerprint, "hi");
    assert_eq!(answers.recv().await.unwrap().unwrap(), "hi");
    task.abort();
    let _ = task.await;
    let _restarted = serve(&config, socket);
    assert_eq!(answers.recv().await.unwrap().unwrap_err().message, "reset by peer");
}

#[tokio::test]
async fn a_silent_node_is_given_up() {
    let ((_silent, address), mut client) = (socket(), Client::new());
    client.1 = Duration::from_millis(1);
    assert_eq!(client.call(address, [0; 16], "hi").recv().await.unwrap(), Err(Fault::unavailable("no answer")));
}

#[test]
fn a_port_that_another_node_shares_among_its_sockets_is_taken() {
    let sockets = bind("127.0.0.1:0".parse().unwrap(), 3).unwrap();
    let address = sockets[0].local_addr().unwrap();
    assert_eq!(sockets[2].local_addr().unwrap(), address);
    assert_eq!(bind(address, 3).unwrap_err().kind(), std::io::ErrorKind::AddrInUse);
}
