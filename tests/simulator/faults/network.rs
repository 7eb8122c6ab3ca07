//! Faults of the network between the nodes. Callers always reach every machine that has power.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::Fault;
use crate::cluster::cluster;
use crate::host::Host;
use crate::trace;
use crate::world::network::{Impairment, impair};
use crate::world::{Machine, now, random, tcp, wait};

type Links = BTreeSet<(Machine, Machine)>;

fn from_to(senders: &[Machine], receivers: &[Machine]) -> Links {
    senders.iter().flat_map(|sender| receivers.iter().map(|receiver| (*sender, *receiver))).collect()
}

fn between(one: &[Machine], other: &[Machine]) -> Links {
    &from_to(one, other) | &from_to(other, one)
}

pub async fn inflict(fault: Fault, host: &Rc<Host>, duration: Duration) -> bool {
    let others =
        cluster().hosts().into_iter().map(|host| host.machine).filter(|machine| *machine != host.machine);
    let everyone = Vec::from_iter([host.machine].into_iter().chain(random::shuffled(others)));
    let is_lone = fault == Fault::Isolation || random::chance(0.4);
    let (near, far) = everyone.split_at(if is_lone { 1 } else { random::within(1..=everyone.len() - 1) });
    let (links, shape) = match fault {
        Fault::OneWayPartition if random::chance(0.5) => {
            (from_to(near, far), format!("from {} to {}", names(near), names(far)))
        }
        Fault::OneWayPartition => (from_to(far, near), format!("from {} to {}", names(far), names(near))),
        Fault::Isolation if random::chance(0.2) => (from_to(near, far), format!("from {}", names(near))),
        Fault::Isolation if random::chance(0.25) => (from_to(far, near), format!("to {}", names(near))),
        // The first machine is the bridge, which reaches both sides.
        Fault::BridgedPartition => {
            let (one, other) = everyone[1..].split_at(random::within(1..=everyone.len() - 2));
            (between(one, other), format!("between {} and {}", names(one), names(other)))
        }
        Fault::PacketLoss | Fault::PacketDelay | Fault::Duplicates | Fault::Resets if !is_lone => {
            (between(&everyone, &everyone), "between all nodes".into())
        }
        _ => (between(near, far), format!("between {} and {}", names(near), names(far))),
    };
    let unharmed = Impairment { links, ..Impairment::default() };
    let impairment = match fault {
        Fault::PacketLoss => Impairment { loss: random::one_of([0.02, 0.1, 0.3]), ..unharmed },
        Fault::PacketDelay => Impairment { delay: random::seconds(0.01..=1.5), ..unharmed },
        Fault::Duplicates => Impairment { duplicates: 0.5, delay: random::seconds(0.001..=0.1), ..unharmed },
        Fault::Resets => unharmed,
        _ => Impairment { loss: 1.0, ..unharmed },
    };
    let Impairment { loss, delay, .. } = impairment;
    trace::count(
        fault,
        format_args!("{shape} for {duration:.2?}, losing {loss} and delaying up to {delay:.2?}"),
    );
    if fault == Fault::Resets {
        keep_resetting(&impairment.links, duration).await;
    } else {
        impair(impairment, wait(duration)).await;
    }
    trace::note(format_args!("the {fault} {shape} ends"));
    true
}

async fn keep_resetting(links: &Links, duration: Duration) {
    let end = now() + duration;
    while now() < end {
        tcp::reset_connections(|one, other| {
            (one == other || links.contains(&(one, other))) && random::chance(0.5)
        });
        wait(random::seconds(0.01..=1.0)).await;
    }
}

fn names(machines: &[Machine]) -> String {
    Vec::from_iter(machines.iter().map(|machine| format!("n{}", machine.0))).join("+")
}
