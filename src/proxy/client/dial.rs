//! Connects to a host that may have several addresses, of which some are down.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::config::HostPort;
use crate::peer::tune;
use crate::runtime::net::{TcpStream, lookup_host};
use crate::runtime::timeout;

/// How long to wait for one address before also trying the next (RFC 8305, section 5).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

pub async fn dial(address: &HostPort, default_port: u16) -> io::Result<TcpStream> {
    let addresses = lookup_host((address.host.as_str(), address.port.unwrap_or(default_port))).await?;
    let socket = connect_to_any(alternate_versions(addresses)).await?;
    tune(&socket)?;
    Ok(socket)
}

/// Interleaves the IPv4 and IPv6 addresses, because a network that drops one version drops all its addresses.
fn alternate_versions(addresses: impl Iterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let mut counts = [0, 0];
    let with_rank = |address: SocketAddr| {
        let count = &mut counts[usize::from(address.is_ipv6())];
        *count += 1;
        (*count, address)
    };
    let mut ranked: Vec<_> = addresses.map(with_rank).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, address)| address).collect()
}

async fn connect_to_any(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut untried = addresses.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut last_error = io::Error::other("the name has no address");
    loop {
        attempts.extend(untried.next().map(TcpStream::connect));
        match timeout(ATTEMPT_DELAY, attempts.next()).await {
            Ok(Some(Ok(socket))) => return Ok(socket),
            Ok(Some(Err(error))) => last_error = error,
            Ok(None) => return Err(last_error),
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    #[tokio::test]
    async fn an_address_that_is_silent_or_refuses_is_passed_over() {
        let [refusing, silent] = [(); 2].map(|()| {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, 1], 0).into()).map(|()| socket).unwrap()
        });
        // A listener whose backlog is full silently drops further handshakes.
        let silent = silent.listen(0).unwrap();
        let mut backlog = Vec::new();
        while let Ok(socket) = timeout(ATTEMPT_DELAY, TcpStream::connect(silent.local_addr().unwrap())).await
        {
            backlog.push(socket.unwrap());
        }
        let working = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addresses =
            [silent.local_addr(), refusing.local_addr(), working.local_addr()].map(Result::unwrap);

        let socket =
            timeout(Duration::from_secs(40), connect_to_any(addresses.into())).await.unwrap().unwrap();
        assert_eq!(socket.peer_addr().unwrap(), addresses[2]);
        let error = connect_to_any(vec![addresses[1]]).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
    }

    #[test]
    fn the_versions_of_ip_take_turns() {
        let found = ["[::1]:1", "[::1]:2", "[::1]:3", "127.0.0.1:4"].map(|text| text.parse().unwrap());
        let ports = alternate_versions(found.into_iter()).iter().map(SocketAddr::port).collect::<Vec<_>>();
        assert_eq!(ports, [1, 4, 2, 3]);
    }
}
