//! Gossip over TCP. A call opens a new link, sends one packet and reads one packet in reply.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::Packet;
use super::driver::Request;
use super::wire::WirePacket;
use crate::config::Name;
use crate::peer::{LinkError, Links, Purpose, Stream, read_frame, write_frame};
use crate::runtime::timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(10);
/// The largest packet that is read from a link. A full member table with the longest names fits.
const MAX_PACKET_SIZE: u32 = 8 << 20;

/// Sends `packet` and returns the reply. `name` is the member expected at `address`, or `None` for a seed.
pub async fn call(
    links: &Links,
    address: SocketAddr,
    name: Option<&Name>,
    packet: &Packet,
) -> Result<Packet, LinkError> {
    let mut link = timeout(CONNECT_TIMEOUT, links.open(address, name, Purpose::Gossip))
        .await
        .map_err(io::Error::from)??;
    let exchange = async {
        write_frame(&mut link, &WirePacket::from(packet)).await?;
        read_packet(&mut link).await
    };
    Ok(timeout(EXCHANGE_TIMEOUT, exchange).await.map_err(io::Error::from)??)
}

/// Serves another node's call: passes its packet to the driver, and writes the driver's reply.
pub async fn answer(mut link: Stream, driver: &mpsc::Sender<Request>) -> io::Result<()> {
    let exchange = async {
        let (reply_to, reply) = oneshot::channel();
        let call = Request::Call(read_packet(&mut link).await?, reply_to);
        driver.send(call).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
        write_frame(&mut link, &WirePacket::from(&reply.await.map_err(io::Error::other)?)).await
    };
    timeout(EXCHANGE_TIMEOUT, exchange).await?
}

async fn read_packet(link: &mut Stream) -> io::Result<Packet> {
    let packet = read_frame::<WirePacket>(link, MAX_PACKET_SIZE).await?.validate();
    packet.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "a malformed gossip packet"))
}
