//! Binds the node's ports, and chooses the address to advertise to other nodes.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, bail, ensure};

use crate::config::{Config, HostPort};
use crate::runtime::net::{StdTcpListener, StdUdpSocket, bind_udp, listen};

pub struct Ports {
    pub gateway: StdTcpListener,
    pub api: StdTcpListener,
    pub peer: StdTcpListener,
    pub gossip: StdUdpSocket,
}

impl Ports {
    pub fn bind(config: &Config) -> Result<Self> {
        let cannot_listen = |address, flag| format!("cannot listen on {address}; choose another with {flag}");
        let (peer, gossip) = bind_both(config.peer_listen)
            .with_context(|| cannot_listen(config.peer_listen, "--peer-listen"))?;
        Ok(Self {
            gateway: listen(config.listen).with_context(|| cannot_listen(config.listen, "--listen"))?,
            api: listen(config.api_listen)
                .with_context(|| cannot_listen(config.api_listen, "--api-listen"))?,
            peer,
            gossip,
        })
    }
}

pub fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// The address at which other nodes reach a peer port that is bound to `bound`.
pub fn advertised(advertise: Option<&HostPort>, bound: SocketAddr) -> Result<SocketAddr> {
    let Some(HostPort { host, port }) = advertise else {
        if !bound.ip().is_unspecified() {
            return Ok(bound);
        }
        let interfaces =
            if_addrs::get_if_addrs().context("cannot list this host's addresses; set --advertise")?;
        let usable =
            interfaces.iter().filter(|interface| !interface.is_loopback() && !interface.is_link_local());
        return sole_address(usable.map(if_addrs::Interface::ip), bound);
    };
    let found = (host.as_str(), port.unwrap_or(bound.port())).to_socket_addrs();
    let mut found = found.with_context(|| format!("cannot resolve --advertise {host}"))?;
    let address = found.find(|address| address.is_ipv4() == bound.is_ipv4());
    let address =
        address.with_context(|| format!("--advertise {host} has no address in the IP version of {bound}"))?;
    ensure!(
        !address.ip().is_unspecified(),
        "nobody can reach --advertise {host}; give an address of this host"
    );
    Ok(address)
}

/// Returns the host's only address of the same IP version as `bound`. Several addresses are an error, because a
/// wrong guess would make the node unreachable.
fn sole_address(addresses: impl Iterator<Item = IpAddr>, bound: SocketAddr) -> Result<SocketAddr> {
    match addresses.filter(|ip| ip.is_ipv4() == bound.is_ipv4()).collect::<Vec<_>>()[..] {
        [only] => Ok(SocketAddr::new(only, bound.port())),
        ref others => bail!(
            "the peer port is bound to {bound}, and this host's addresses are {others:?}; \
             set --advertise to the one that other nodes can reach"
        ),
    }
}

/// Binds TCP and UDP to the same port number. With port 0 the function retries, because the port that the system
/// picks for TCP may be in use for UDP.
fn bind_both(address: SocketAddr) -> io::Result<(StdTcpListener, StdUdpSocket)> {
    let attempt = || {
        let listener = listen(address)?;
        let socket = bind_udp(listener.local_addr()?)?;
        Ok((listener, socket))
    };
    let spare_attempts = if address.port() == 0 { 16 } else { 0 };
    (0..spare_attempts).fold(attempt(), |result, _| result.or_else(|_| attempt()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(addresses: &[&str]) -> Result<SocketAddr> {
        sole_address(addresses.iter().map(|ip| ip.parse().unwrap()), "0.0.0.0:7946".parse().unwrap())
    }

    #[test]
    fn a_host_with_one_address_advertises_it() {
        assert_eq!(choose(&["192.0.2.7", "2001:db8::7"]).unwrap().to_string(), "192.0.2.7:7946");
    }

    #[test]
    fn a_host_with_no_address_or_several_must_set_advertise() {
        for addresses in [&[][..], &["192.0.2.7", "198.51.100.7"]] {
            assert!(choose(addresses).unwrap_err().to_string().contains("set --advertise"));
        }
    }
}
