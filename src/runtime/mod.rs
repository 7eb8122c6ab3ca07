//! The only source of time, randomness, tasks, sockets and files for the cluster's logic.
//!
//! Everything that differs from one run to the next enters through this module, so replacing the module is enough to
//! control a run. A test checks that no other module reaches around it. The exceptions are the command line, the
//! reading of settings, child processes, and the code that opens a node's ports and starts its threads.

mod time;

pub use rand::{random, random_range, rng};
pub use time::{Instant, Sleep, since_epoch, sleep, sleep_until, timeout, timeout_at, uptime, wall_clock};
pub use tokio::runtime::Handle;
pub use tokio::task::{JoinHandle, JoinSet, spawn, spawn_blocking, yield_now};

/// Starts a thread for work that blocks for as long as it runs.
pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}

pub mod net {
    pub use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixStream, lookup_host};
}

pub mod fs {
    pub use std::fs::*;

    pub use tempfile::{Builder as TempBuilder, NamedTempFile, tempfile_in};
}
