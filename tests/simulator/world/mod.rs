//! The simulated world: machines with clocks and disks, the processes on them, and the network between them.
//!
//! A world lives in the thread-local state of one real thread. Nothing here knows
//! about Ringway. `crate::runtime` presents the world to Ringway, and `crate::faults` breaks parts of it.

pub mod clock;
pub mod disk;
pub mod file;
pub mod network;
pub mod random;
pub mod scheduler;
pub mod tcp;
pub mod udp;

use std::net::{IpAddr, Ipv4Addr};

pub use scheduler::{Process, Thread, now, spawn, wait};

/// A machine, which is identified by the last byte of its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Machine(pub u8);

impl Machine {
    /// The machine of the callers and of the simulator's own tasks. No fault affects it.
    pub const OUTSIDE: Self = Self(0);

    pub fn current() -> Self {
        Process::current().machine
    }

    /// The address is a loopback address, so a node needs neither a secret nor TLS to listen on it.
    pub fn address(self) -> IpAddr {
        Ipv4Addr::new(127, 0, 1, self.0).into()
    }

    pub fn at(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self(address.octets()[3]),
            IpAddr::V6(_) => panic!("the simulated network has no IPv6"),
        }
    }

    /// Ends the machine's processes without a word to their peers, and loses some of what its disk has not synced.
    pub fn power_off(self) {
        network::set_power(self, false);
        scheduler::processes_on(self).into_iter().for_each(Process::kill);
        disk::of(self, disk::Disk::lose_power);
    }

    pub fn power_on(self) {
        network::set_power(self, true);
    }
}
