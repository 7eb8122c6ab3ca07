//! Faults of nodes and their machines, and operators' changes to the cluster.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;

use super::{Fault, Part, budget, holding};
use crate::client::Call;
use crate::cluster::cluster;
use crate::host::Host;
use crate::run::TIME_TO_HEAL;
use crate::trace::{self, Milestone, WORK_FINISHES};
use crate::workloads::call_until;
use crate::world::{Thread, clock, disk, now, random, wait};

const MAX_NODES: usize = 7;

/// Kills the node or cuts its machine's power, often in the middle of a job on the disk.
pub async fn crash(fault: Fault, host: &Rc<Host>, duration: Duration) -> bool {
    let victim = host.clone();
    let strike = move || {
        trace::count(fault, format_args!("of {} for {duration:.2?}", victim.name));
        if fault == Fault::PowerLoss { victim.power_off() } else { victim.kill() }
    };
    if random::chance(0.7) {
        let strike = strike.clone();
        let strike = Box::new(move || {
            trace::reach(Milestone::CrashedDuringDiskJob);
            strike();
        });
        let operations = random::within(0..=random::one_of([3, 30]));
        let trap = disk::Trap { operations, counts_only_syncs: random::chance(0.5), strike };
        disk::of(host.machine, |disk| disk.trap = Some(trap));
        let deadline = now() + Duration::from_secs(1);
        while host.should_run.get() && now() < deadline {
            wait(Duration::from_millis(20)).await;
        }
        disk::of(host.machine, |disk| disk.trap.take());
    }
    if host.should_run.get() {
        strike();
    }
    wait(duration).await;
    host.boot();
    true
}

/// Suspends all the node's threads, or one of those that the node watches.
pub async fn freeze(fault: Fault, host: &Rc<Host>, duration: Duration) -> bool {
    let Some(mut threads) = host.process().map(|process| process.threads()) else { return false };
    let mut what = String::from("every thread");
    if fault == Fault::StuckThread {
        threads.retain(|thread| !matches!(thread.name().as_str(), "blocking" | "monitor"));
        threads = vec![random::one_of(threads)];
        what = format!("the thread {}", threads[0].name());
    }
    trace::count(fault, format_args!("{what} of {} for {duration:.2?}", host.name));
    let session = host.session();
    threads.iter().copied().for_each(Thread::suspend);
    wait(duration).await;
    threads.iter().copied().for_each(Thread::resume);
    if host.session().is_none() || host.session() != session {
        host.thawed_at.set(Some(now()));
    }
    trace::note(format_args!("{what} of {} resumes", host.name));
    true
}

pub async fn restart(host: &Rc<Host>, duration: Duration) -> bool {
    trace::count(
        Fault::Restart,
        format_args!("{} gets SIGTERM, and then stays down for {duration:.2?}", host.name),
    );
    host.stop().await;
    wait(duration).await;
    host.boot();
    true
}

/// Stops every node at once in one of three ways, and starts them again in any order.
pub async fn restart_all(duration: Duration) -> bool {
    let hosts = cluster().hosts();
    let how = random::one_of([Fault::Crash, Fault::PowerLoss, Fault::Restart]);
    let restart_one = async |host: &Rc<Host>| {
        match how {
            Fault::Crash => host.kill(),
            Fault::PowerLoss => host.power_off(),
            _ => host.stop().await,
        }
        wait(duration.mul_f64(crate::runtime::random())).await;
        host.boot();
    };
    let restart = async {
        trace::count(Fault::RestartOfAll, format_args!("by {how}, within {duration:.2?}"));
        join_all(hosts.iter().map(restart_one)).await;
        true
    };
    holding(&hosts, Part::Process, restart).await
}

pub fn jump_clock(host: &Host) -> bool {
    let error = random::one_of([-1, 1]) * random::seconds(1.0..=100_000_000.0).as_secs() as i64;
    trace::count(Fault::ClockJump, format_args!("the wall clock of {} is now {error} s ahead", host.name));
    clock::of(host.machine, |clock| clock.wall_error = error);
    true
}

pub fn join() -> bool {
    let has_room = cluster().hosts().len() < MAX_NODES;
    if has_room {
        trace::count(Fault::Join, &cluster().add_host(false, true).name);
    }
    has_room
}

pub async fn drain(host: &Rc<Host>, duration: Duration) -> bool {
    trace::count(Fault::Drain, format_args!("of {} for {duration:.2?}", host.name));
    Call::api(host, "POST", &format!("/v1/members/{}/drain", host.name)).send().await;
    wait(duration).await;
    let is_undrained = async || {
        let undrain = Call::api(host, "POST", &format!("/v1/members/{}/undrain", host.name));
        host.is_leaving.get() || undrain.send().await.is(200)
    };
    cluster().until(WORK_FINISHES, "the node is undrained", TIME_TO_HEAL, is_undrained).await;
    true
}

/// Retires a node, or starts a node with a new name in its place. Then stops the node for good.
pub async fn remove(fault: Fault, host: &Rc<Host>) -> bool {
    let hosts = cluster().hosts();
    let staying = hosts.iter().filter(|host| !host.is_leaving.get()).count();
    let has_room =
        if fault == Fault::Retirement { staying > cluster().plan.voters } else { hosts.len() < MAX_NODES };
    if !has_room || !budget::spend(host) {
        return false;
    }
    host.is_leaving.set(true);
    if fault == Fault::Retirement {
        trace::count(fault, format_args!("of {}", host.name));
        call_until(&[204, 404], "DELETE", &format!("/v1/members/{}", host.name), "").await;
        stop_for_good(host).await;
    } else {
        replace(host).await;
    }
    true
}

/// Starts a node with a new name, waits until it has a lease, and then stops `host` for good, as an autoscaler does.
pub async fn replace(host: &Rc<Host>) {
    let new = cluster().add_host(false, true);
    trace::count(Fault::Replacement, format_args!("of {} by {}", host.name, new.name));
    let is_ready = async || new.session().is_some() || new.is_removed.get();
    cluster().until(WORK_FINISHES, "the new node is ready", TIME_TO_HEAL, is_ready).await;
    stop_for_good(host).await;
}

async fn stop_for_good(host: &Host) {
    trace::note(format_args!("{} gets SIGTERM, and will not return", host.name));
    host.stop().await;
    host.app.kill();
    host.is_removed.set(true);
}

pub async fn transfer_role(host: &Rc<Host>) -> bool {
    trace::count(Fault::RoleTransfer, format_args!("to {}", host.name));
    let call = Call::api(&cluster().any_host(), "POST", "/v1/roles/primary/transfer")
        .body(json!({ "to": host.name }));
    let _ = crate::runtime::timeout(Duration::from_secs(5), call.send()).await;
    true
}
