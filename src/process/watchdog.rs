//! The watchdog: a small process that runs a command, and kills the command and its descendants when they must
//! stop.
//!
//! The watchdog's standard input is a socket on which Ringway keeps extending a deadline. If Ringway is killed, the
//! socket closes. If Ringway freezes, the deadline passes. In both cases the watchdog kills the command.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, setpgid, setsid};

use super::group::own_binary;
use super::{KillScope, tree};
use crate::runtime::uptime;

/// The longest time between two readings of the clock. A single long sleep would not count time spent suspended.
const TICK: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct WatchdogArguments {
    /// Which processes are killed with the command
    scope: KillScope,
    /// The first deadline, in milliseconds of uptime
    until: u64,
    /// Replace this process with the command (used by the watchdog's child)
    #[arg(long)]
    exec: bool,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Runs the watchdog. Returns the command's exit code once every process within `scope` is dead.
pub fn run_watchdog(WatchdogArguments { scope, until, exec, command }: WatchdogArguments) -> io::Result<i32> {
    if exec {
        return exec_command(&command, scope);
    }
    #[cfg(target_os = "linux")]
    {
        // Take another name, so that `pkill ringway` does not kill the watchdog.
        nix::sys::prctl::set_name(c"watchdog")?;
        // Adopt the command's orphans, so that the watchdog can find them and wait for them.
        nix::sys::prctl::set_child_subreaper(true)?;
    }
    let mut ringway = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut deadline = Duration::from_millis(until);
    let child = match start(&command, scope, deadline) {
        Ok(child) => child,
        Err(error) => return writeln!(ringway, "{error}").map(|()| 1),
    };
    let group = Pid::from_raw(child.id().cast_signed());
    // Ignore a failure. If Ringway has gone, the reader thread below sees the closed socket.
    let _ = writeln!(ringway, "{group}");

    // The watchdog must survive a signal that is sent to all of Ringway's processes. New threads inherit this mask.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    // The channel carries `Some` for a new deadline, and `None` when the command has exited.
    let (deadline_sender, deadlines) = mpsc::channel();
    let exit_sender = deadline_sender.clone();
    std::thread::spawn(move || {
        let lines = BufReader::new(ringway).lines().map_while(|line| line.ok()?.parse().ok());
        // When the socket closes, a final deadline of 0 kills the command.
        lines.chain([0]).try_for_each(|until| deadline_sender.send(Some(Duration::from_millis(until))))
    });
    let waiter = std::thread::spawn(move || {
        let code = reap_until(group);
        let _ = exit_sender.send(None);
        code
    });
    while let Some(time_left) = deadline.checked_sub(uptime()) {
        match deadlines.recv_timeout(time_left.min(TICK)) {
            Ok(Some(next)) => deadline = next,
            Ok(None) => break,
            Err(_) => {}
        }
    }
    let _ = killpg(group, Signal::SIGKILL);
    if scope == KillScope::Tree {
        tree::signal_descendants(Pid::this(), Signal::SIGKILL);
    }
    let code = waiter.join().expect("waiting does not panic")?;
    match scope {
        KillScope::ProcessGroup => while waitpid(Pid::from_raw(-group.as_raw()), None).is_ok() {},
        KillScope::Tree => kill_until_childless(),
    }
    Ok(code)
}

/// Kills and reaps descendants until the watchdog has no children.
///
/// One round is not enough, because a process may fork just before it is killed. Its orphan then becomes the
/// watchdog's child. So the whole tree is dead exactly when the watchdog has no child left.
fn kill_until_childless() {
    while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG)) {
        if status == WaitStatus::StillAlive {
            tree::signal_descendants(Pid::this(), Signal::SIGKILL);
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Starts the command through a second copy of this binary, which runs [`exec_command`].
fn start(command: &[OsString], scope: KillScope, deadline: Duration) -> io::Result<Child> {
    if uptime() >= deadline {
        return Err(io::Error::other("the deadline passed before the command could start"));
    }
    let (mut error_pipe, child_end) = io::pipe()?;
    let mut child = Command::new(own_binary()?)
        .args(["watchdog", &scope.to_string(), "0", "--exec", "--"])
        .args(command)
        .stdin(child_end)
        .spawn()?;
    let exec_error = io::read_to_string(&mut error_pipe)?;
    if exec_error.is_empty() { Ok(child) } else { child.wait().and(Err(io::Error::other(exec_error))) }
}

/// Replaces this process with the command, in a new process group or session. On Linux, the kernel kills the
/// command if the watchdog dies.
///
/// Standard input is the write end of a pipe to the watchdog. The pipe closes if the command starts, and otherwise
/// carries the error.
fn exec_command(command: &[OsString], scope: KillScope) -> io::Result<i32> {
    match scope {
        KillScope::ProcessGroup => setpgid(Pid::this(), Pid::this())?,
        KillScope::Tree => setsid().map(drop)?,
    }
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    let mut error_pipe = std::fs::File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let error = Command::new(&command[0]).args(&command[1..]).stdin(Stdio::null()).exec();
    write!(error_pipe, "{error}").map(|()| 1)
}

/// Reaps children, including adopted orphans, until `child` ends. Returns its exit code, or 128 plus the number of
/// the signal that killed it.
fn reap_until(child: Pid) -> io::Result<i32> {
    loop {
        match waitpid(None, None)? {
            WaitStatus::Exited(pid, code) if pid == child => return Ok(code),
            WaitStatus::Signaled(pid, signal, _) if pid == child => return Ok(128 + signal as i32),
            _ => {}
        }
    }
}
