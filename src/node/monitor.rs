//! Detects a thread that has stopped making progress, so that the node gives up its keys and roles.
//!
//! A thread that is merely busy still makes progress. The monitor counts checks instead of measuring time, so no
//! thread seems stuck after the whole process was frozen.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tracing::{error, info};

use super::threads;
use crate::gossip::Membership;
use crate::process::spawn_forever;
use crate::runtime::{Handle, JoinHandle, sleep};

const INTERVAL: Duration = Duration::from_millis(500);
/// A thread is stuck after this many checks in a row that found no progress.
const MAX_IDLE_CHECKS: u32 = 6;

struct WatchedThread {
    name: String,
    thread: Handle,
    /// An empty task. A thread that is running at all soon finishes the task.
    ping: JoinHandle<()>,
    /// The runtime's total busy time at the last check. The runtime updates the total every few hundred tasks, so
    /// the total shows progress even while the ping waits behind other work.
    busy_time: Duration,
    idle_checks: u32,
}

/// Starts a thread that watches the named threads. That thread reports each change through `is_stuck` and gossip.
pub fn start(
    threads: Vec<(String, Handle)>,
    is_stuck: Arc<AtomicBool>,
    membership: Membership,
) -> io::Result<()> {
    let mut threads: Vec<_> = threads.into_iter().map(WatchedThread::new).collect();
    let watch = async move {
        loop {
            sleep(INTERVAL).await;
            threads.iter_mut().for_each(WatchedThread::check);
            let stuck = threads.iter().find(|thread| thread.idle_checks >= MAX_IDLE_CHECKS);
            let is_stuck_now = stuck.is_some();
            if is_stuck.swap(is_stuck_now, Relaxed) == is_stuck_now {
                continue;
            }
            membership.update_profile(move |me| me.is_stuck = is_stuck_now);
            match stuck {
                Some(WatchedThread { name, .. }) => {
                    error!(thread = name, "a thread is stuck, so this node gives up its keys and roles")
                }
                None => info!("no thread is stuck any more"),
            }
        }
    };
    spawn_forever(&threads::start("monitor")?, "watching for stuck threads", watch);
    Ok(())
}

impl WatchedThread {
    fn new((name, thread): (String, Handle)) -> Self {
        Self { name, ping: thread.spawn(async {}), thread, busy_time: Duration::ZERO, idle_checks: 0 }
    }

    fn check(&mut self) {
        let busy_time = self.thread.metrics().worker_total_busy_duration(0);
        let has_run = std::mem::replace(&mut self.busy_time, busy_time) != busy_time;
        let has_answered = self.ping.is_finished();
        if has_answered {
            self.ping = self.thread.spawn(async {});
        }
        self.idle_checks = if has_run || has_answered { 0 } else { self.idle_checks.saturating_add(1) };
    }
}
