//! Notices a thread that has stopped making progress, so that the node gives up its keys and roles.
//!
//! A thread that is merely busy still makes progress. Looks are counted and not timed, so a process that was frozen
//! as a whole finds none of its threads stuck.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tracing::{error, info};

use crate::gossip::Membership;

const INTERVAL: Duration = Duration::from_millis(500);
/// A thread is stuck after this many looks in a row that found no progress.
const MAX_IDLE_LOOKS: u32 = 6;

struct Watched {
    name: String,
    thread: Handle,
    /// An empty task, which a thread that runs at all soon finishes.
    ping: JoinHandle<()>,
    /// The runtime adds to this every few hundred tasks, even while pings wait behind other work.
    busy_time: Duration,
    idle_looks: u32,
}

/// Watches the named threads from a thread of its own, and keeps `is_stuck` and gossip told.
pub fn start(
    threads: Vec<(String, Handle)>,
    is_stuck: Arc<AtomicBool>,
    membership: Membership,
) -> io::Result<()> {
    let mut threads: Vec<_> = threads.into_iter().map(Watched::new).collect();
    let watch = move || {
        loop {
            std::thread::sleep(INTERVAL);
            threads.iter_mut().for_each(Watched::look);
            let stuck = threads.iter().find(|thread| thread.idle_looks >= MAX_IDLE_LOOKS);
            let is_stuck_now = stuck.is_some();
            if is_stuck.swap(is_stuck_now, Relaxed) == is_stuck_now {
                continue;
            }
            membership.describe(move |me| me.is_stuck = is_stuck_now);
            match stuck {
                Some(Watched { name, .. }) => {
                    error!(thread = name, "a thread is stuck, so this node gives up its keys and roles")
                }
                None => info!("all threads run again"),
            }
        }
    };
    std::thread::Builder::new().name("monitor".into()).spawn(watch).map(drop)
}

impl Watched {
    fn new((name, thread): (String, Handle)) -> Self {
        Self { name, ping: thread.spawn(async {}), thread, busy_time: Duration::ZERO, idle_looks: 0 }
    }

    fn look(&mut self) {
        let busy_time = self.thread.metrics().worker_total_busy_duration(0);
        let has_run = std::mem::replace(&mut self.busy_time, busy_time) != busy_time;
        let has_answered = self.ping.is_finished();
        if has_answered {
            self.ping = self.thread.spawn(async {});
        }
        self.idle_looks = if has_run || has_answered { 0 } else { self.idle_looks.saturating_add(1) };
    }
}
