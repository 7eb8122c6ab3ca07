//! Faults of one machine's disk.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use super::{Fault, budget};
use crate::cluster::cluster;
use crate::host::Host;
use crate::run::{TIME_TO_HEAL, until_well};
use crate::trace::{self, DURABLE};
use crate::workloads::call_until;
use crate::world::disk::{self, Disk, Names, SECTOR, Sickness};
use crate::world::{random, wait};

pub async fn sicken(fault: Fault, host: &Rc<Host>, duration: Duration) -> bool {
    // A replica whose reads keep failing is set aside.
    if fault == Fault::FailedReads && !spend_replica(host) {
        return false;
    }
    let healthy = Sickness::default();
    let sickness = match fault {
        Fault::FailedSyncs => Sickness { failed_syncs: random::one_of([0.05, 0.3, 1.0]), ..healthy },
        Fault::FailedReads => Sickness { failed_reads: random::one_of([0.05, 1.0]), ..healthy },
        Fault::SlowDisk => Sickness { delay: random::seconds(0.05..=3.0), ..healthy },
        Fault::HangingDisk => Sickness { is_hanging: true, ..healthy },
        _ => {
            let room = random::one_of([0, 64 << 10, 1100 << 10]);
            Sickness { capacity: Some(disk::of(host.machine, |disk| disk.space_taken()) + room), ..healthy }
        }
    };
    trace::count(fault, format_args!("on {} for {duration:.2?}: {sickness:?}", host.name));
    disk::of(host.machine, |disk| disk.sickness = sickness);
    wait(duration).await;
    disk::of(host.machine, |disk| disk.sickness = healthy);
    trace::note(format_args!("the {fault} on {} ends", host.name));
    true
}

fn spend_replica(host: &Rc<Host>) -> bool {
    let can_spare = budget::spend(host);
    if can_spare {
        host.damaged_replica.set(host.replica_id());
    }
    can_spare
}

/// Destroys a sector or the whole disk, while the node runs or while it is down.
pub async fn damage(fault: Fault, host: &Rc<Host>, duration: Duration) -> bool {
    if !spend_replica(host) {
        return false;
    }
    let stays_up = fault != Fault::WipedDisk && random::chance(0.3);
    if !stays_up {
        host.kill();
    }
    let state =
        if stays_up { "which keeps running".into() } else { format!("which is down for {duration:.2?}") };
    if fault == Fault::WipedDisk {
        disk::of(host.machine, |disk| disk.replace_files(Names::new()));
        trace::count(fault, format_args!("on {}, {state}", host.name));
    } else {
        // The manual tells an operator what to do about a damaged `ringway.json`, so the fault spares that file.
        let prefix = random::one_of(["/data/journal-", "/data/replica.redb"]);
        let is_chosen = |path: &Path| path.to_string_lossy().starts_with(prefix);
        let change = |sector: &mut [u8], bit: usize| match fault {
            Fault::ZeroedSector => sector.fill(0),
            _ => sector[bit / 8] ^= 1 << (bit % 8),
        };
        let bit = random::within(0..=8 * SECTOR - 1);
        let place = disk::of(host.machine, |disk| disk.damage(is_chosen, |sector| change(sector, bit)));
        match place {
            Some((file, offset)) => {
                trace::count(fault, format_args!("in {file:?} at {offset} on {}, {state}", host.name))
            }
            None if stays_up => return false,
            None => trace::count(Fault::Crash, format_args!("of {}, {state}", host.name)),
        }
    }
    wait(duration).await;
    host.boot();
    true
}

/// Restarts a follower on a copy of its directory from before it acknowledged more entries.
pub async fn restore_old_copy(host: &Rc<Host>) -> bool {
    if !spend_replica(host) {
        return false;
    }
    let replica = host.replica_id();
    let copy = disk::of(host.machine, |disk| Disk::copy(disk));
    call_until(&[200, 201], "PUT", "/v1/roles/written-after-the-copy", "{}").await;
    wait(random::seconds(0.3..=2.0)).await;
    trace::count(Fault::OldCopy, format_args!("on {}", host.name));
    host.kill();
    disk::of(host.machine, |disk| disk.replace_files(copy));
    host.has_old_copy.set(true);
    host.boot();
    let is_replaced = async || host.replica_id().is_some_and(|now| Some(now) != replica);
    cluster().until(DURABLE, "the old copy is set aside", TIME_TO_HEAL / 3, is_replaced).await;
    host.has_old_copy.set(false);
    until_well("the old copy has been replaced").await;
    true
}
