//! The faults. Each fault is a future that breaks something, waits, and mends it.
//!
//! Faults may overlap in any way, with one limit: the replicas that have lost data stay a minority ([`budget`]).

mod app;
mod budget;
mod disk;
mod network;
mod node;
pub mod openings;
pub mod storm;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use crate::host::Host;
use crate::world::Machine;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumIter,
    serde::Serialize,
    serde::Deserialize,
)]
#[strum(serialize_all = "snake_case")]
pub enum Fault {
    PacketLoss,
    PacketDelay,
    Duplicates,
    Resets,
    Isolation,
    Partition,
    OneWayPartition,
    BridgedPartition,

    FailedSyncs,
    FailedReads,
    SlowDisk,
    HangingDisk,
    FullDisk,
    ZeroedSector,
    FlippedBit,
    WipedDisk,
    OldCopy,

    Crash,
    PowerLoss,
    Freeze,
    StuckThread,
    ClockJump,
    Restart,
    RestartOfAll,
    Join,
    Drain,
    Retirement,
    Replacement,
    RoleTransfer,

    SlowApp,
    HungApp,
    AppRestart,
    FailingKeys,
    Flood,
}

/// The part of a host that a fault changes. One fault at a time may hold each part.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Process,
    Disk,
    App,
}

thread_local! {
    static HELD: RefCell<BTreeSet<(Machine, Part)>> = RefCell::default();
}

/// Runs `fault` with sole use of these parts. Returns false at once if another fault holds one of them.
async fn holding(hosts: &[Rc<Host>], part: Part, fault: impl Future<Output = bool>) -> bool {
    let parts = BTreeSet::from_iter(hosts.iter().map(|host| (host.machine, part)));
    if !HELD.with_borrow(|held| held.is_disjoint(&parts)) {
        return false;
    }
    HELD.with_borrow_mut(|held| held.extend(&parts));
    let has_happened = fault.await;
    HELD.with_borrow_mut(|held| held.retain(|part| !parts.contains(part)));
    has_happened
}

impl Fault {
    /// An old copy can be detected only while the leader stays up, so it never meets another fault.
    pub fn joins_storms(self) -> bool {
        self != Self::OldCopy
    }

    /// Inflicts this fault on `host`, or on a part of the cluster that includes it, for about `duration`. Returns once
    /// the fault has been mended, or returns false at once if it cannot happen now.
    pub async fn inflict(self, host: &Rc<Host>, duration: Duration) -> bool {
        use Fault::*;
        let hosts = std::slice::from_ref(host);
        match self {
            PacketLoss | PacketDelay | Duplicates | Resets | Isolation | Partition | OneWayPartition
            | BridgedPartition => network::inflict(self, host, duration).await,
            FailedSyncs | FailedReads | SlowDisk | HangingDisk | FullDisk => {
                holding(hosts, Part::Disk, disk::sicken(self, host, duration)).await
            }
            ZeroedSector | FlippedBit | WipedDisk => {
                holding(hosts, Part::Process, disk::damage(self, host, duration)).await
            }
            OldCopy => holding(hosts, Part::Process, disk::restore_old_copy(host)).await,
            Crash | PowerLoss => holding(hosts, Part::Process, node::crash(self, host, duration)).await,
            Freeze | StuckThread => holding(hosts, Part::Process, node::freeze(self, host, duration)).await,
            Restart => holding(hosts, Part::Process, node::restart(host, duration)).await,
            RestartOfAll => node::restart_all(duration).await,
            Retirement | Replacement => holding(hosts, Part::Process, node::remove(self, host)).await,
            Drain => holding(hosts, Part::App, node::drain(host, duration)).await,
            ClockJump => node::jump_clock(host),
            Join => node::join(),
            RoleTransfer => node::transfer_role(host).await,
            SlowApp | HungApp | AppRestart | FailingKeys => {
                holding(hosts, Part::App, app::sicken(self, host, duration)).await
            }
            Flood => app::flood(duration / 16).await,
        }
    }
}
