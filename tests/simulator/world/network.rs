//! The wires between machines, which delay, lose and duplicate packets, and the names of machines.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Machine, random};

const LOOPBACK_LATENCY: Duration = Duration::from_micros(20);

/// A fault of the network. A partition is an impairment that loses every packet.
#[derive(Clone, Default)]
pub struct Impairment {
    /// The affected directions, each from a sender to a receiver.
    pub links: BTreeSet<(Machine, Machine)>,
    /// The share of packets that is lost.
    pub loss: f64,
    /// The share of datagrams that arrives twice.
    pub duplicates: f64,
    /// The most that a packet is delayed.
    pub delay: Duration,
}

#[derive(Default)]
struct Network {
    /// The least time that a packet takes between two machines. A packet takes up to twice as long.
    latency: Duration,
    impairments: BTreeMap<u64, Impairment>,
    last_impairment: u64,
    powered_off: BTreeSet<Machine>,
    names: BTreeMap<String, Vec<Machine>>,
}

thread_local! {
    static NETWORK: RefCell<Network> = RefCell::default();
}

pub fn set_latency(latency: Duration) {
    NETWORK.with_borrow_mut(|network| network.latency = latency);
}

/// Applies an impairment for as long as `during` runs.
pub async fn impair(impairment: Impairment, during: impl Future<Output = ()>) {
    let number = NETWORK.with_borrow_mut(|network| {
        network.last_impairment += 1;
        network.impairments.insert(network.last_impairment, impairment);
        network.last_impairment
    });
    during.await;
    NETWORK.with_borrow_mut(|network| network.impairments.remove(&number));
}

pub(super) fn set_power(machine: Machine, is_on: bool) {
    NETWORK.with_borrow_mut(|network| {
        if is_on { network.powered_off.remove(&machine) } else { network.powered_off.insert(machine) }
    });
}

pub fn has_power(machine: Machine) -> bool {
    NETWORK.with_borrow(|network| !network.powered_off.contains(&machine))
}

/// Returns how long a packet that is sent now takes to arrive, or `None` if it is lost.
pub(super) fn transit_time(from: Machine, to: Machine) -> Option<Duration> {
    if !has_power(from) || !has_power(to) {
        return None;
    }
    if from == to {
        return Some(LOOPBACK_LATENCY);
    }
    let up_to = |most: Duration| Duration::from_micros(random::within(0..=most.as_micros() as usize) as u64);
    NETWORK.with_borrow(|network| {
        let mut time = network.latency + up_to(network.latency);
        for impairment in network.impairments_of(from, to) {
            if random::chance(impairment.loss) {
                return None;
            }
            time += up_to(impairment.delay);
        }
        Some(time)
    })
}

pub(super) fn is_cut(from: Machine, to: Machine) -> bool {
    from != to && NETWORK.with_borrow(|network| network.impairments_of(from, to).any(|it| it.loss >= 1.0))
}

pub(super) fn is_duplicated(from: Machine, to: Machine) -> bool {
    NETWORK.with_borrow(|network| network.impairments_of(from, to).any(|it| random::chance(it.duplicates)))
}

impl Network {
    fn impairments_of(&self, from: Machine, to: Machine) -> impl Iterator<Item = &Impairment> {
        self.impairments.values().filter(move |impairment| impairment.links.contains(&(from, to)))
    }
}

pub fn set_name(name: &str, machines: Vec<Machine>) {
    NETWORK.with_borrow_mut(|network| network.names.insert(name.into(), machines));
}

pub fn resolve(name: &str) -> Vec<Machine> {
    NETWORK.with_borrow(|network| network.names.get(name).cloned().unwrap_or_default())
}
