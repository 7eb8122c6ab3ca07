//! Child processes that cannot outlive this one, and never see the cluster's secret by inheritance.
//!
//! Each child leads a process group, so that signals reach whatever it started. A watchdog process
//! holds a pipe from us, and kills the group when the pipe closes, even if we die by `kill -9`.

use std::ffi::OsStr;
use std::io;
use std::process::{ExitStatus, Stdio};

pub use nix::sys::signal::Signal;
use nix::sys::signal::killpg;
use nix::unistd::Pid;
use tokio::process::{Child, ChildStderr, ChildStdout, Command};

use crate::config::CLUSTER_SECRET_VARIABLES;

/// A command for [`Group::spawn`].
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.process_group(0).stdin(Stdio::null());
    for variable in CLUSTER_SECRET_VARIABLES {
        command.env_remove(variable);
    }
    command
}

/// A child and all that it starts. Dropping it kills them.
pub struct Group {
    id: Pid,
    leader: Child,
    watchdog: Child,
}

impl Group {
    pub fn spawn(child: &mut Command) -> io::Result<Self> {
        let leader = child.kill_on_drop(true).spawn()?;
        let id = Pid::from_raw(leader.id().expect("not yet waited for").cast_signed());
        let watchdog = command(std::env::current_exe()?)
            .args(["watchdog", &id.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self { id, leader, watchdog })
    }

    pub fn id(&self) -> i32 {
        self.id.as_raw()
    }

    /// Standard output and error, if both were piped.
    pub fn take_output(&mut self) -> Option<(ChildStdout, ChildStderr)> {
        self.leader.stdout.take().zip(self.leader.stderr.take())
    }

    pub fn signal(&self, signal: Signal) {
        // The only possible failure is that the group has already ended.
        let _ = killpg(self.id, signal);
    }

    /// `None` while the child itself still runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.leader.try_wait().ok().flatten()
    }

    /// Kills the group, and waits until the child and its watchdog are gone.
    pub async fn kill(mut self) {
        self.signal(Signal::SIGKILL);
        // These fail only for a process that has already been waited for.
        let _ = tokio::join!(self.leader.wait(), self.watchdog.kill());
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

/// The body of the watchdog process.
pub fn watch_over(group: i32) -> io::Result<()> {
    let waited = io::copy(&mut io::stdin(), &mut io::sink());
    let _ = killpg(Pid::from_raw(group), Signal::SIGKILL);
    waited.map(drop)
}
