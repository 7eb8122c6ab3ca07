//! Opens and accepts TCP links between nodes.
//!
//! A link is set up in three steps:
//!
//! 1. A plaintext preamble states the link's purpose, so that the right thread can take over early.
//! 2. If the cluster has a secret, the two sides perform a mutual TLS handshake.
//! 3. Each side sends a greeting with its cluster and name, and checks the other side's greeting.

use std::io;
use std::net::SocketAddr;

use prost::Message;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::frame::{read_frame, write_frame};
use super::keys::{MutualTls, TLS_NAME};
use super::{Keys, Stream, tune};
use crate::config::Name;
use crate::runtime::net::TcpStream;

/// The start of the preamble. The last byte is the version of the peer protocol.
const MAGIC: &[u8; 5] = b"RWAY\x01";
const MAX_GREETING_SIZE: u32 = 1024;

/// What a link carries. The discriminant is sent in the preamble.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Gossip = 1,
    /// Users' requests, forwarded as HTTP.
    Requests = 2,
    Store = 3,
}

/// The reason that a link could not be set up. No data beyond the greeting was sent, so a retry is safe.
#[derive(Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum LinkError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(
        "the other side does not speak this version's peer protocol; use the address of a --peer-listen port"
    )]
    NotRingway,
    #[error("only one side has a secret; give every node the same RINGWAY_SECRET")]
    OneSidedSecret,
    #[error("TLS failed ({0}); give every node the same --cluster and RINGWAY_SECRET")]
    Tls(io::Error),
    #[error("the other node is in the cluster {0:?}; give every node the same --cluster")]
    OtherCluster(String),
    #[error("the address now belongs to another member, {0:?}")]
    OtherMember(String),
}

#[derive(Clone, PartialEq, Message)]
struct Greeting {
    #[prost(string, tag = "1")]
    cluster: String,
    #[prost(string, tag = "2")]
    name: String,
}

/// Opens and accepts links under this node's identity.
pub struct Links {
    greeting: Greeting,
    /// The TLS configuration, or `None` if the cluster has no secret.
    tls: Option<MutualTls>,
}

impl Links {
    pub fn new(cluster: &Name, me: &Name, keys: &Keys) -> anyhow::Result<Self> {
        let greeting = Greeting { cluster: cluster.to_string(), name: me.to_string() };
        Ok(Self { greeting, tls: keys.mutual_tls()? })
    }

    /// Opens a link to the member `expected` at the address `to`. With `None`, any member of the cluster is
    /// accepted, as when contacting a seed.
    pub async fn open(
        &self,
        to: SocketAddr,
        expected: Option<&Name>,
        purpose: Purpose,
    ) -> Result<Stream, LinkError> {
        let mut socket = TcpStream::connect(to).await?;
        tune(&socket)?;
        socket.write_all(&self.preamble(purpose)).await?;
        self.read_preamble(&mut socket).await?;
        let mut stream: Stream = match &self.tls {
            Some(tls) => {
                let name = ServerName::try_from(TLS_NAME).expect("a valid DNS name");
                Box::new(
                    TlsConnector::from(tls.client.clone()).connect(name, socket).await.map_err(tls_error)?,
                )
            }
            None => Box::new(socket),
        };
        let name = self.greet(&mut stream).await?;
        if expected.is_some_and(|expected| expected.as_str() != name) {
            return Err(LinkError::OtherMember(name));
        }
        Ok(stream)
    }

    /// Exchanges preambles, which is the cheap first step of accepting a link. The other side is not yet
    /// authenticated.
    pub async fn exchange_preambles(&self, socket: &mut TcpStream) -> Result<Purpose, LinkError> {
        // The connecting side ignores the purpose in this reply, so any valid purpose will do.
        socket.write_all(&self.preamble(Purpose::Gossip)).await?;
        self.read_preamble(socket).await
    }

    /// Finishes accepting a link after [`Self::exchange_preambles`]. Fails unless the other side is a node of this cluster.
    pub async fn admit(&self, socket: TcpStream) -> Result<Stream, LinkError> {
        tune(&socket)?;
        let mut stream: Stream = match &self.tls {
            Some(tls) => {
                Box::new(TlsAcceptor::from(tls.server.clone()).accept(socket).await.map_err(tls_error)?)
            }
            None => Box::new(socket),
        };
        self.greet(&mut stream).await?;
        Ok(stream)
    }

    fn preamble(&self, purpose: Purpose) -> Vec<u8> {
        [MAGIC, &[self.tls.is_some().into(), purpose as u8][..]].concat()
    }

    async fn read_preamble(&self, socket: &mut TcpStream) -> Result<Purpose, LinkError> {
        let mut preamble = [0; MAGIC.len() + 2];
        socket.read_exact(&mut preamble).await?;
        let [magic @ .., has_secret, purpose] = preamble;
        let purpose = [Purpose::Gossip, Purpose::Requests, Purpose::Store]
            .into_iter()
            .find(|known| *known as u8 == purpose);
        let purpose = purpose.filter(|_| magic == *MAGIC).ok_or(LinkError::NotRingway)?;
        if has_secret == u8::from(self.tls.is_some()) { Ok(purpose) } else { Err(LinkError::OneSidedSecret) }
    }

    /// Exchanges greetings, checks the other side's cluster, and returns the other side's name.
    async fn greet(&self, stream: &mut Stream) -> Result<String, LinkError> {
        write_frame(stream, &self.greeting).await?;
        let theirs: Greeting = read_frame(stream, MAX_GREETING_SIZE).await?;
        if theirs.cluster == self.greeting.cluster {
            Ok(theirs.name)
        } else {
            Err(LinkError::OtherCluster(theirs.cluster))
        }
    }
}

fn tls_error(error: io::Error) -> LinkError {
    if error.kind() == io::ErrorKind::InvalidData { LinkError::Tls(error) } else { LinkError::Io(error) }
}
