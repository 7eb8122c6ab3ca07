//! Child processes that cannot outlive this process or their deadline, and never inherit the cluster's secret.
//!
//! Each child runs under a [watchdog](super::watchdog). The child leads a process group, so that signals also reach
//! the processes that it starts.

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
use crate::runtime;

/// A variable with a random value, which marks every descendant of one command.
const TREE_VARIABLE: &str = "RINGWAY_PROCESS_TREE";

pub const NO_DEADLINE: Duration = Duration::from_millis(u64::MAX);

/// Which of a command's descendants are killed with the command.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum KillScope {
    /// The processes in the command's process group. The command can leave a daemon running with `setsid`.
    ProcessGroup,
    /// All of the command's descendants. If the watchdog is killed, they are found by the command's session, or by a
    /// variable that they inherit.
    Tree,
}

/// Returns a path that runs this process's binary. On Linux, the path stays valid even if an upgrade replaces the
/// binary.
pub(super) fn own_binary() -> io::Result<std::path::PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

/// Builds a command for [`Group::spawn`], which runs `arguments` under a watchdog. The deadline is a value of
/// [uptime](crate::runtime::uptime).
pub fn command(arguments: &[impl AsRef<OsStr>], scope: KillScope, deadline: Duration) -> io::Result<Command> {
    let mut command = Command::new(own_binary()?);
    command
        .args(["watchdog", &scope.to_string(), &deadline.as_millis().to_string(), "--"])
        .args(arguments)
        .process_group(0);
    for variable in CLUSTER_SECRET_VARIABLES {
        command.env_remove(variable);
    }
    if scope == KillScope::Tree {
        command.env(TREE_VARIABLE, format!("{:032x}", runtime::random::<u128>()));
    }
    Ok(command)
}

/// A child process and the processes that it starts. Dropping the group kills them.
pub struct Group {
    /// The child's process id, which is also the id of its process group.
    id: Pid,
    watchdog: Child,
    /// The socket on which the watchdog receives deadlines. Closing the socket makes the watchdog kill the group.
    control: UnixStream,
    /// The value of [`TREE_VARIABLE`], for a command with [`KillScope::Tree`].
    tree_mark: Option<OsString>,
}

impl Group {
    pub async fn spawn(mut command: Command) -> io::Result<Self> {
        let (mut control, watchdog_end) = UnixStream::pair()?;
        let watchdog_end = watchdog_end.into_std()?;
        watchdog_end.set_nonblocking(false)?;
        let watchdog = command.stdin(OwnedFd::from(watchdog_end)).spawn()?;
        let tree_mark = command.as_std().get_envs().find(|(name, _)| *name == TREE_VARIABLE);
        let tree_mark = tree_mark.and_then(|(_, value)| value).map(OsString::from);
        // Close this process's copy of the watchdog's end, so that the read below ends if the watchdog dies.
        drop(command);
        // The watchdog sends one line: the child's process id, or the reason that the child did not start.
        let mut report = String::new();
        BufReader::new(&mut control).read_line(&mut report).await?;
        let id = report.trim().parse().map_err(|_| io::Error::other(report.trim()))?;
        Ok(Self { id: Pid::from_raw(id), watchdog, control, tree_mark })
    }

    pub fn id(&self) -> i32 {
        self.id.as_raw()
    }

    /// Takes the child's standard output and standard error, if both were piped.
    pub fn take_output(&mut self) -> Option<(ChildStdout, ChildStderr)> {
        self.watchdog.stdout.take().zip(self.watchdog.stderr.take())
    }

    /// Sends a signal to the process group. Does nothing once the group has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            let _ = killpg(self.id, signal);
        }
    }

    /// Works like [`Self::signal`], but signals every descendant of a command that has [`KillScope::Tree`].
    pub fn signal_tree(&mut self, signal: Signal) {
        match self.watchdog.id() {
            Some(watchdog) if cfg!(target_os = "linux") => {
                tree::signal_descendants(Pid::from_raw(watchdog.cast_signed()), signal);
            }
            _ => self.signal(signal),
        }
    }

    /// Replaces the [uptime](crate::runtime::uptime) at which the watchdog kills the group. Does nothing once the group has
    /// ended.
    pub async fn set_deadline(&mut self, deadline: Duration) {
        let _ = self.control.write_all(format!("{}\n", deadline.as_millis()).as_bytes()).await;
    }

    /// Returns the exit status, or `None` while any process of the group is running.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.watchdog.try_wait().ok().flatten()
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        let status = self.watchdog.wait().await?;
        if status.code().is_none() {
            // A signal killed the watchdog itself, so this process must kill the rest of the group.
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
