//! The [openings](Opening) of a run. Each begins with a healthy cluster, and demands more than safety.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::{Fault, app, budget, node, storm};
use crate::client::{Call, GUARANTEE, Guarantee, MAX_PROMPT_WAIT};
use crate::cluster::cluster;
use crate::host::Host;
use crate::plan::Opening;
use crate::trace::{self, Milestone, NO_OUTAGE, NO_STARVATION, check};
use crate::workloads::call_until;
use crate::world::{disk, now, random, wait};

/// How long after a minority fell sick every call through the other nodes must succeed again.
const TIME_TO_RECOVER: Duration = Duration::from_secs(8);
/// For how long new calls are then judged. The fault goes on until the last of them is overdue.
const JUDGED_FOR: Duration = Duration::from_secs(2);
/// A flood outlasts a lease, and the time after which a call has been starved.
const FLOOD_TIME: Duration = Duration::from_secs(5);

pub async fn run(opening: Opening) {
    if matches!(opening, Opening::None | Opening::FaultsWhileFounding) {
        return;
    }
    // The cluster first gets some data to lose, and every app gets its keys.
    wait(random::seconds(1.0..=2.0)).await;
    match opening {
        Opening::None | Opening::FaultsWhileFounding => {}
        Opening::SickMinority => sicken_minority().await,
        Opening::Flood => flood().await,
        Opening::OldCopy => {
            let leader = cluster().leader().map(|(host, _)| host.machine);
            let followers = cluster().voter_hosts().into_iter().filter(|host| Some(host.machine) != leader);
            Fault::OldCopy.inflict(&random::one_of(followers), Duration::ZERO).await;
        }
        Opening::Autoscaling => {
            for host in random::shuffled(cluster().hosts()) {
                budget::overspend(&host);
                node::replace(&host).await;
            }
            call_until(&[200, 201], "PUT", "/v1/roles/written-by-new-nodes", "{}").await;
        }
        Opening::SparesFirst => restart_spares_first().await,
    }
}

async fn sicken_minority() {
    use Fault::*;
    let kinds = [
        Crash,
        PowerLoss,
        Freeze,
        StuckThread,
        Isolation,
        SlowDisk,
        HangingDisk,
        HangingDisk,
        FailedSyncs,
        ZeroedSector,
        WipedDisk,
        AppRestart,
        HungApp,
    ];
    let mut victims = Vec::from_iter((0..cluster().plan.minority()).map(|_| storm::victim()));
    victims.dedup_by_key(|host| host.machine);
    let faults = Vec::from_iter(victims.iter().map(|host| (random::one_of(kinds), host)));

    // A crash may wait a second for a job on the disk.
    let from = now()
        + TIME_TO_RECOVER
        + Duration::from_secs(faults.iter().any(|(it, _)| matches!(it, Crash | PowerLoss)).into());
    let until = from + JUDGED_FOR;
    let sick = victims.iter().map(|host| host.machine).collect();
    GUARANTEE.set(Some(Guarantee {
        promise: NO_OUTAGE,
        milestone: Milestone::ServedBesideSickNode,
        from,
        until,
        sick,
    }));
    let duration = until + MAX_PROMPT_WAIT - now();
    // A damaged node soon starts again, so that the calls are judged while it recovers.
    let duration_of =
        |fault| if matches!(fault, ZeroedSector | WipedDisk) { random::seconds(0.1..=7.0) } else { duration };
    let check_status = async {
        wait(from - now()).await;
        let healthy =
            cluster().hosts().into_iter().filter(|host| victims.iter().all(|it| it.machine != host.machine));
        let witness = random::one_of(healthy);
        join_all(faults.iter().map(|(fault, host)| check_is_reported(*fault, host, &witness))).await;
    };
    tokio::join!(
        join_all(faults.iter().map(|(fault, host)| fault.inflict(host, duration_of(*fault)))),
        check_status,
        wait(duration)
    );
}

/// Checks that the answers from which `ringway status` is made say that something is wrong with `host`.
async fn check_is_reported(fault: Fault, host: &Host, witness: &Rc<Host>) {
    let is_reported = async || {
        let member = Call::api(witness, "GET", &format!("/v1/members/{}", host.name)).send().await.json;
        let store = Call::api(witness, "GET", "/v1/cluster").send().await.json["store"].take();
        let is_named = |list: &serde_json::Value| list.to_string().contains(&host.name);
        let sickness = disk::of(host.machine, |disk| disk.sickness);
        let is_spare = store["voters"].is_array() && !is_named(&store["voters"]);
        let has_no_effect = match fault {
            Fault::HangingDisk => is_spare,
            Fault::FailedSyncs => is_spare || sickness.failed_syncs < 1.0,
            Fault::HungApp | Fault::AppRestart => !host.has_app(),
            // A slow disk works most of the time, and a damaged node has recovered or has not met the damage.
            _ => matches!(fault, Fault::SlowDisk | Fault::ZeroedSector | Fault::WipedDisk),
        };
        let is_unwell =
            member["state"] == "faulty" || member["stuck"] == true || member["app"] == "unhealthy";
        has_no_effect || is_unwell || is_named(&store["problem"])
    };
    let what = format!("the status on {} reports the {fault} of {}", witness.name, host.name);
    cluster().until(NO_OUTAGE, &what, JUDGED_FOR, is_reported).await;
}

/// Checks that floods cost no lease and no role, and delay no other caller for long.
async fn flood() {
    let grants = || {
        let leads = |host: &Host| host.look(|node| node.cluster.roles.is_leader("primary"));
        Vec::from_iter(cluster().hosts().iter().map(|host| (host.session(), leads(host))))
    };
    let before = grants();
    let (promise, milestone) = (NO_STARVATION, Milestone::ServedBesideFlood);
    GUARANTEE.set(Some(Guarantee {
        promise,
        milestone,
        from: now(),
        until: now() + FLOOD_TIME,
        sick: Vec::new(),
    }));
    tokio::join!(app::flood(FLOOD_TIME), wait(FLOOD_TIME + MAX_PROMPT_WAIT));
    check!(
        NO_STARVATION,
        grants() == before,
        "the sessions and roles were {before:?}, and are now {:?}",
        grants()
    );
}

/// Stops every node, and leaves the spares alone with each other for long enough to found a store.
async fn restart_spares_first() {
    let voters = cluster().voter_hosts();
    trace::count(Fault::RestartOfAll, "the spares come back first");
    cluster().hosts().iter().for_each(|host| host.kill());
    let spares =
        cluster().hosts().into_iter().filter(|host| voters.iter().all(|voter| voter.machine != host.machine));
    spares.for_each(|host| host.boot());
    wait(Duration::from_secs(3)).await;
    voters.iter().for_each(|host| host.boot());
}
