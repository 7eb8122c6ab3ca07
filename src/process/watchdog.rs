//! The watchdog: a small process that runs a command, and kills all that it started once it must stop.
//!
//! Its standard input is a socket to Ringway, which sends ever later deadlines. If Ringway is killed the
//! socket closes, and if Ringway is frozen the deadline passes.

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
use super::{Reach, tree, uptime};

/// A sleep does not count a suspend, so the clock is read at least this often.
const TICK: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct WatchdogArguments {
    /// Which processes are killed with the command
    reach: Reach,
    /// The first deadline, in milliseconds of uptime
    until: u64,
    /// Become the command, as the watchdog's child
    #[arg(long)]
    exec: bool,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Returns the command's exit code, once every process within its `reach` is dead.
pub fn watch_over(WatchdogArguments { reach, until, exec, command }: WatchdogArguments) -> io::Result<i32> {
    if exec {
        return become_command(&command, reach);
    }
    #[cfg(target_os = "linux")]
    {
        // Under another name, so that `pkill ringway` spares it. Orphans become its own to wait for.
        nix::sys::prctl::set_name(c"watchdog")?;
        nix::sys::prctl::set_child_subreaper(true)?;
    }
    let mut ringway = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut deadline = Duration::from_millis(until);
    let child = match start(&command, reach, deadline) {
        Ok(child) => child,
        Err(error) => return writeln!(ringway, "{error}").map(|()| 1),
    };
    let group = Pid::from_raw(child.id().cast_signed());
    // If Ringway has gone, the read below finds that out.
    let _ = writeln!(ringway, "{group}");

    // A signal for all of Ringway's processes must leave the guard standing. New threads inherit this.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    let (new_deadline, deadlines) = mpsc::channel();
    let ended = new_deadline.clone();
    std::thread::spawn(move || {
        let lines = BufReader::new(ringway).lines().map_while(|line| line.ok()?.parse().ok());
        lines.chain([0]).try_for_each(|until| new_deadline.send(Some(Duration::from_millis(until))))
    });
    let waiter = std::thread::spawn(move || (reap_until(group), ended.send(None)).0);
    while let Some(left) = deadline.checked_sub(uptime()) {
        match deadlines.recv_timeout(left.min(TICK)) {
            Ok(Some(next)) => deadline = next,
            Ok(None) => break,
            Err(_) => {}
        }
    }
    let _ = killpg(group, Signal::SIGKILL);
    if reach == Reach::Tree {
        tree::signal_descendants(Pid::this(), Signal::SIGKILL);
    }
    let code = waiter.join().expect("waiting does not panic")?;
    match reach {
        Reach::ProcessGroup => while waitpid(Pid::from_raw(-group.as_raw()), None).is_ok() {},
        Reach::Tree => kill_until_childless(),
    }
    Ok(code)
}

/// A process may fork just before it is killed. Its orphan then becomes the watchdog's child, so the whole tree is
/// dead exactly when the watchdog has no child left.
fn kill_until_childless() {
    while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG)) {
        if status == WaitStatus::StillAlive {
            tree::signal_descendants(Pid::this(), Signal::SIGKILL);
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn start(command: &[OsString], reach: Reach, deadline: Duration) -> io::Result<Child> {
    if uptime() >= deadline {
        return Err(io::Error::other("its time had already run out"));
    }
    let (mut complaints, theirs) = io::pipe()?;
    let mut child = Command::new(own_binary()?)
        .args(["watchdog", &reach.to_string(), "0", "--exec", "--"])
        .args(command)
        .stdin(theirs)
        .spawn()?;
    let complaint = io::read_to_string(&mut complaints)?;
    if complaint.is_empty() { Ok(child) } else { child.wait().and(Err(io::Error::other(complaint))) }
}

/// Has the kernel kill the command should the watchdog itself be killed. Standard input is a pipe that
/// closes if the command starts, and otherwise carries the reason.
fn become_command(command: &[OsString], reach: Reach) -> io::Result<i32> {
    match reach {
        Reach::ProcessGroup => setpgid(Pid::this(), Pid::this())?,
        Reach::Tree => setsid().map(drop)?,
    }
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    let mut complaints = std::fs::File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let error = Command::new(&command[0]).args(&command[1..]).stdin(Stdio::null()).exec();
    write!(complaints, "{error}").map(|()| 1)
}

/// Waits for the orphans too, and returns the child's exit code.
fn reap_until(child: Pid) -> io::Result<i32> {
    loop {
        match waitpid(None, None)? {
            WaitStatus::Exited(ended, code) if ended == child => return Ok(code),
            WaitStatus::Signaled(ended, signal, _) if ended == child => return Ok(128 + signal as i32),
            _ => {}
        }
    }
}
