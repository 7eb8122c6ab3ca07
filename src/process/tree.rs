//! Finds and signals a command's descendants, even if they have moved to other process groups or sessions.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Ends the search for orphans even if one of them belongs to another user, cannot be stopped, and keeps forking.
const MAX_PASSES: usize = 20;
/// The longest wait, in milliseconds, for a process to finish replacing its program.
const MAX_EXEC_WAIT_MS: usize = 100;

/// The ids of a process, its parent and its session.
struct ProcessIds {
    id: Pid,
    parent: Pid,
    session: Pid,
}

/// Signals every descendant of `ancestor`. `ancestor` must be a subreaper, so that orphans stay in its tree.
pub fn signal_descendants(ancestor: Pid, signal: Signal) {
    signal_trees(|process| process.parent == ancestor, signal);
}

/// Kills what a command left behind when its watchdog died: the processes of its session, those that inherited
/// `variable` with this `value`, and the descendants of both.
pub fn kill_orphans(session: Pid, variable: &str, value: &OsStr) {
    let is_orphan =
        |process: &ProcessIds| process.session == session || has_variable(process.id, variable, value);
    // A stopped process cannot fork, so the search is complete when a pass finds no new process.
    let mut stopped = HashSet::new();
    for _ in 0..MAX_PASSES {
        let found = signal_trees(is_orphan, Signal::SIGSTOP);
        if found.is_subset(&stopped) {
            break;
        }
        stopped.extend(found);
    }
    for id in stopped {
        let _ = kill(id, Signal::SIGKILL);
    }
}

/// Signals the processes that match `is_root`, and then their descendants, one generation at a time.
/// Returns their ids.
fn signal_trees(is_root: impl Fn(&ProcessIds) -> bool, signal: Signal) -> HashSet<Pid> {
    let mut remaining = all_processes();
    let mut found = HashSet::new();
    loop {
        let is_in_tree = |process: &mut ProcessIds| is_root(process) || found.contains(&process.parent);
        let generation: Vec<_> = remaining.extract_if(.., is_in_tree).map(|process| process.id).collect();
        if generation.is_empty() {
            return found;
        }
        for id in generation {
            // The process may have ended since it was listed.
            let _ = kill(id, signal);
            found.insert(id);
        }
    }
}

fn has_variable(process: Pid, variable: &str, value: &OsStr) -> bool {
    let wanted = [variable.as_bytes(), b"=", value.as_encoded_bytes()].concat();
    let read = || std::fs::read(format!("/proc/{process}/environ"));
    // A process has no environment for a moment while it replaces its program.
    for _ in 0..MAX_EXEC_WAIT_MS {
        let was_in_exec = is_in_exec(process);
        match read() {
            Ok(environment) if environment.is_empty() && (was_in_exec || is_in_exec(process)) => {
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(environment) => return environment.split(|byte| *byte == 0).any(|entry| entry == wanted),
            Err(_) => break,
        }
    }
    false
}

/// Whether the process has memory, but the kernel has not yet put an environment there.
#[cfg(target_os = "linux")]
fn is_in_exec(process: Pid) -> bool {
    let stat = procfs::process::Process::new(process.as_raw()).and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.vsize > 0 && stat.env_end == Some(0))
}

#[cfg(not(target_os = "linux"))]
fn is_in_exec(_: Pid) -> bool {
    false
}

#[cfg(target_os = "linux")]
fn all_processes() -> Vec<ProcessIds> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let ids_of = |stat: procfs::process::Stat| {
        let [id, parent, session] = [stat.pid, stat.ppid, stat.session].map(Pid::from_raw);
        ProcessIds { id, parent, session }
    };
    processes.filter_map(|process| process.stat().ok()).map(ids_of).collect()
}

/// Returns no processes. Other systems have no subreapers, so only a command's process group can be signalled
/// there.
#[cfg(not(target_os = "linux"))]
fn all_processes() -> Vec<ProcessIds> {
    Vec::new()
}
