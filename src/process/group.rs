//! Child processes that cannot outlive this one or their deadline, and never inherit the cluster's secret.
//!
//! Each runs under a [watchdog](super::watchdog) and leads a process group, so that signals reach whatever
//! it started.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::process::ExitStatus;
use std::time::Duration;

pub use nix::sys::signal::Signal;
use nix::sys::signal::killpg;
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, ChildStderr, ChildStdout, Command};

use super::tree;
use crate::config::CLUSTER_SECRET_VARIABLES;

/// A variable with a random value, which marks every descendant of one command.
const TREE_VARIABLE: &str = "RINGWAY_PROCESS_TREE";

pub const NO_DEADLINE: Duration = Duration::from_millis(u64::MAX);

/// Which of the processes that a command has started are killed with it.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Reach {
    /// Those in its process group, so that it can leave a daemon behind with `setsid`.
    ProcessGroup,
    /// All its descendants. If the watchdog is killed, they are found by the command's session, or by a variable that
    /// they inherit.
    Tree,
}

/// Unlike its path, this stays valid while an upgrade replaces the binary.
pub(super) fn own_binary() -> io::Result<std::path::PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

/// A command for [`Group::spawn`]. The deadline is in [uptime](super::uptime).
pub fn command(arguments: &[impl AsRef<OsStr>], reach: Reach, deadline: Duration) -> io::Result<Command> {
    let mut command = Command::new(own_binary()?);
    command
        .args(["watchdog", &reach.to_string(), &deadline.as_millis().to_string(), "--"])
        .args(arguments)
        .process_group(0);
    for variable in CLUSTER_SECRET_VARIABLES {
        command.env_remove(variable);
    }
    if reach == Reach::Tree {
        command.env(TREE_VARIABLE, format!("{:032x}", rand::random::<u128>()));
    }
    Ok(command)
}

/// A child and all that it starts. Dropping it kills them.
pub struct Group {
    id: Pid,
    watchdog: Child,
    orders: UnixStream,
    /// The value of [`TREE_VARIABLE`], for a command with [`Reach::Tree`].
    tree_mark: Option<OsString>,
}

impl Group {
    pub async fn spawn(mut command: Command) -> io::Result<Self> {
        let (mut orders, theirs) = UnixStream::pair()?;
        let theirs = theirs.into_std()?;
        theirs.set_nonblocking(false)?;
        let watchdog = command.stdin(OwnedFd::from(theirs)).spawn()?;
        let tree_mark = command.as_std().get_envs().find(|(name, _)| *name == TREE_VARIABLE);
        let tree_mark = tree_mark.and_then(|(_, value)| value).map(OsString::from);
        drop(command);
        let mut report = String::new();
        BufReader::new(&mut orders).read_line(&mut report).await?;
        let id = report.trim().parse().map_err(|_| io::Error::other(report.trim()))?;
        Ok(Self { id: Pid::from_raw(id), watchdog, orders, tree_mark })
    }

    pub fn id(&self) -> i32 {
        self.id.as_raw()
    }

    /// Standard output and error, if both were piped.
    pub fn take_output(&mut self) -> Option<(ChildStdout, ChildStderr)> {
        self.watchdog.stdout.take().zip(self.watchdog.stderr.take())
    }

    /// Like all that follows, it does nothing once the group has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            let _ = killpg(self.id, signal);
        }
    }

    /// Like [`Self::signal`], for every descendant of a command with [`Reach::Tree`].
    pub fn signal_tree(&mut self, signal: Signal) {
        match self.watchdog.id() {
            Some(watchdog) if cfg!(target_os = "linux") => {
                tree::signal_descendants(Pid::from_raw(watchdog.cast_signed()), signal);
            }
            _ => self.signal(signal),
        }
    }

    pub async fn set_deadline(&mut self, deadline: Duration) {
        let _ = self.orders.write_all(format!("{}\n", deadline.as_millis()).as_bytes()).await;
    }

    /// `None` while any of the group runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.watchdog.try_wait().ok().flatten()
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        let status = self.watchdog.wait().await?;
        if status.code().is_none() {
            // The watchdog itself was killed.
            if let Some(mark) = &self.tree_mark {
                tree::kill_orphans(self.id, TREE_VARIABLE, mark);
            }
            let _ = killpg(self.id, Signal::SIGKILL);
        }
        Ok(status)
    }

    pub async fn kill(mut self) {
        self.set_deadline(Duration::ZERO).await;
        let _ = self.wait().await;
    }
}
