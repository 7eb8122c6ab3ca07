//! Stands in front of a node's peer port, to watch and disturb what others send it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::{Launch, Node};

/// A link's preamble and greeting, which ends with a name such as `n1`. Reads may split or join them.
const OPENING_SIZE: usize = 24;

#[derive(Clone, Copy)]
pub enum Udp {
    Dropped = 0,
    Passed = 1,
    Doubled = 2,
}

/// What the relays of one cluster share. To cut a node off, they must know who is sending, which they
/// read from a link's greeting. So the nodes must have no secret.
#[derive(Default)]
pub struct Network {
    overheard: Mutex<Vec<u8>>,
    /// A node's name, and the address that its packets come from.
    cut_off: Mutex<Option<(String, SocketAddr)>>,
}

pub struct Relay {
    pub address: SocketAddr,
    pub network: Arc<Network>,
}

impl Network {
    /// Swallows all that goes to or from the node, with no reset.
    pub fn cut_off(&self, node: &Node) {
        *self.cut_off.lock().unwrap() = Some((node.name.clone(), node.peer));
    }

    pub fn heal(&self) {
        *self.cut_off.lock().unwrap() = None;
    }

    pub fn overheard(&self, text: &str) -> bool {
        self.overheard.lock().unwrap().windows(text.len()).any(|bytes| bytes == text.as_bytes())
    }

    fn is_cut(&self, is_involved: impl Fn(&str, SocketAddr) -> bool) -> bool {
        self.cut_off.lock().unwrap().as_ref().is_some_and(|(name, address)| is_involved(name, *address))
    }
}

impl Relay {
    /// Starts a node that advertises the relay's address as its own.
    pub async fn start(launch: Launch, udp: Udp) -> (Self, Node) {
        Self::start_in(Arc::default(), launch, udp).await
    }

    pub async fn start_in(network: Arc<Network>, launch: Launch, udp: Udp) -> (Self, Node) {
        let (listener, socket) = loop {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            if let Ok(socket) = UdpSocket::bind(listener.local_addr().unwrap()).await {
                break (listener, socket);
            }
        };
        let relay = Self { address: listener.local_addr().unwrap(), network: network.clone() };
        let node = launch.flag("--advertise", relay.address).start().await;
        let to = node.peer;
        tokio::spawn(async move {
            let mut packet = [0; 2048];
            loop {
                tokio::select! {
                    Ok((near, _)) = listener.accept() => drop(tokio::spawn(relay_link(near, to, network.clone()))),
                    Ok((size, from)) = socket.recv_from(&mut packet) => {
                        let copies = if network.is_cut(|_, cut| cut == from || cut == to) { 0 } else { udp as u8 };
                        for _ in 0..copies {
                            network.overheard.lock().unwrap().extend(&packet[..size]);
                            socket.send_to(&packet[..size], to).await.unwrap();
                        }
                    }
                }
            }
        });
        (relay, node)
    }
}

async fn relay_link(near: TcpStream, to: SocketAddr, network: Arc<Network>) -> std::io::Result<()> {
    let far = TcpStream::connect(to).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let (near, far, opening) = (near.into_split(), far.into_split(), Mutex::new(Vec::new()));
    let is_from = |name: &str| opening.lock().unwrap().ends_with(name.as_bytes());
    let is_cut = || network.is_cut(|name, cut| cut == to || is_from(name));
    let note = |bytes: &[u8]| {
        let mut opening = opening.lock().unwrap();
        let missing = OPENING_SIZE - opening.len();
        opening.extend(bytes.iter().take(missing));
    };
    tokio::join!(copy(near.0, far.1, &network, note, is_cut), copy(far.0, near.1, &network, |_| (), is_cut));
    Ok(())
}

async fn copy(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    network: &Network,
    note: impl Fn(&[u8]),
    is_cut: impl Fn() -> bool,
) {
    let mut bytes = [0; 16_384];
    while let Ok(size @ 1..) = from.read(&mut bytes).await {
        note(&bytes[..size]);
        network.overheard.lock().unwrap().extend(&bytes[..size]);
        // As TCP would, it delivers late what it could not deliver at once.
        while is_cut() {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
        if to.write_all(&bytes[..size]).await.is_err() {
            break;
        }
    }
}
