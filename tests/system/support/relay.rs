//! Stands in front of a node's peer port, to watch and disturb what others send it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::{Launch, Node};

#[derive(Clone, Copy)]
pub enum Udp {
    Dropped = 0,
    Passed = 1,
    Doubled = 2,
}

pub struct Relay {
    pub address: SocketAddr,
    overheard: Arc<Mutex<Vec<u8>>>,
}

impl Relay {
    /// Starts a node that advertises the relay's address as its own.
    pub async fn start(launch: Launch, udp: Udp) -> (Self, Node) {
        let (listener, socket) = loop {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            if let Ok(socket) = UdpSocket::bind(listener.local_addr().unwrap()).await {
                break (listener, socket);
            }
        };
        let relay = Self { address: listener.local_addr().unwrap(), overheard: Arc::default() };
        let node = launch.flag("--advertise", relay.address).start().await;
        let (to, overheard) = (node.peer, relay.overheard.clone());
        tokio::spawn(async move {
            let mut packet = [0; 2048];
            loop {
                tokio::select! {
                    Ok((near, _)) = listener.accept() => if let Ok(far) = TcpStream::connect(to).await {
                        let (near, far) = (near.into_split(), far.into_split());
                        tokio::spawn(copy(near.0, far.1, overheard.clone()));
                        tokio::spawn(copy(far.0, near.1, overheard.clone()));
                    },
                    Ok(size) = socket.recv(&mut packet) => for _ in 0..udp as u8 {
                        overheard.lock().unwrap().extend(&packet[..size]);
                        socket.send_to(&packet[..size], to).await.unwrap();
                    },
                }
            }
        });
        (relay, node)
    }

    pub fn overheard(&self, text: &str) -> bool {
        self.overheard.lock().unwrap().windows(text.len()).any(|bytes| bytes == text.as_bytes())
    }
}

async fn copy(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, overheard: Arc<Mutex<Vec<u8>>>) {
    let mut bytes = [0; 16_384];
    while let Ok(size @ 1..) = from.read(&mut bytes).await {
        overheard.lock().unwrap().extend(&bytes[..size]);
        if to.write_all(&bytes[..size]).await.is_err() {
            break;
        }
    }
}
