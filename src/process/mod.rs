//! This process's signals, output, clocks, panics and child processes.

mod detach;
mod group;
mod supervise;
mod tree;
mod watchdog;

use std::io::{self, Write};

pub use detach::run_to_completion;
pub use group::{Group, KillScope, NO_DEADLINE, Signal, command};
pub use supervise::{
    PANICS, catch_panic, end_process_on_panic, exit, exit_on_panic, spawn_forever, survive_panics,
};
use tokio::signal::unix::{self, SignalKind};
pub use watchdog::{WatchdogArguments, run_watchdog};

/// A listener for the signals that ask the process to stop: SIGTERM, and SIGINT from Ctrl-C.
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

/// Prints a line. Unlike `println!`, this does not panic if the pipe is closed, as with `| head`.
pub fn print(line: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{line}");
}
