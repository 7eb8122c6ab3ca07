//! Finds and signals all that a command has started, whatever process groups or sessions those have moved to.

use std::collections::HashSet;
use std::ffi::OsStr;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// A process's place among the others.
struct Relations {
    id: Pid,
    parent: Pid,
    session: Pid,
}

/// `ancestor` must be a subreaper, so that orphans stay in its tree.
pub fn signal_descendants(ancestor: Pid, signal: Signal) {
    signal_trees(|process| process.parent == ancestor, signal);
}

/// Kills what a command left behind when its watchdog died: the processes of its session, those that inherited
/// `variable` with this `value`, and the descendants of both.
pub fn kill_orphans(session: Pid, variable: &str, value: &OsStr) {
    let is_orphan =
        |process: &Relations| process.session == session || has_variable(process.id, variable, value);
    // A stopped process cannot fork, so the search is complete when a pass finds no new process.
    let mut stopped = HashSet::new();
    loop {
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

/// Signals the processes that `is_root` chooses and their descendants, and returns their ids.
fn signal_trees(is_root: impl Fn(&Relations) -> bool, signal: Signal) -> HashSet<Pid> {
    let (mut others, mut found) = (all_processes(), HashSet::new());
    loop {
        let is_in_tree = |process: &mut Relations| is_root(process) || found.contains(&process.parent);
        let generation: Vec<_> = others.extract_if(.., is_in_tree).map(|process| process.id).collect();
        if generation.is_empty() {
            return found;
        }
        for id in generation {
            // It may have ended meanwhile.
            let _ = kill(id, signal);
            found.insert(id);
        }
    }
}

fn has_variable(process: Pid, variable: &str, value: &OsStr) -> bool {
    let wanted = [variable.as_bytes(), b"=", value.as_encoded_bytes()].concat();
    let environment = std::fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
    environment.split(|byte| *byte == 0).any(|entry| entry == wanted)
}

#[cfg(target_os = "linux")]
fn all_processes() -> Vec<Relations> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let relations = |stat: procfs::process::Stat| {
        let [id, parent, session] = [stat.pid, stat.ppid, stat.session].map(Pid::from_raw);
        Relations { id, parent, session }
    };
    processes.filter_map(|process| process.stat().ok()).map(relations).collect()
}

/// Other systems have no subreapers, so only a command's process group is within reach there.
#[cfg(not(target_os = "linux"))]
fn all_processes() -> Vec<Relations> {
    Vec::new()
}
