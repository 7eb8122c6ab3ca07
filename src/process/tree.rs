//! Finds and signals all that a command has started, whatever process groups or sessions those have moved to.

use std::collections::HashSet;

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

/// Signals the session's processes, and their descendants.
pub fn signal_session(session: Pid, signal: Signal) {
    signal_trees(|process| process.session == session, signal);
}

fn signal_trees(is_root: impl Fn(&Relations) -> bool, signal: Signal) {
    let (mut others, mut found) = (all_processes(), HashSet::new());
    loop {
        let is_in_tree = |process: &mut Relations| is_root(process) || found.contains(&process.parent);
        let generation: Vec<_> = others.extract_if(.., is_in_tree).map(|process| process.id).collect();
        if generation.is_empty() {
            return;
        }
        for id in generation {
            // It may have ended meanwhile.
            let _ = kill(id, signal);
            found.insert(id);
        }
    }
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
