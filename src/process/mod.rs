//! This process's signals and output, and its children.

mod clock;
mod detach;
mod group;
mod supervise;
mod tree;
mod watchdog;

use std::io::{self, Write};

pub use clock::{uptime, wall_clock};
pub use detach::see_through;
pub use group::{Group, NO_DEADLINE, Reach, Signal, command};
pub use supervise::{PANICS, catch_panic, end_process_on_panic, exit, spawn_forever, survive_panics, vital};
use tokio::signal::unix::{self, SignalKind};
pub use watchdog::{WatchdogArguments, watch_over};

/// Requests to stop: SIGTERM, or Ctrl-C.
pub struct Interrupts([unix::Signal; 2]);

impl Interrupts {
    pub fn new() -> io::Result<Self> {
        Ok(Self([unix::signal(SignalKind::terminate())?, unix::signal(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone, as after `| head`.
pub fn print(line: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{line}");
}
