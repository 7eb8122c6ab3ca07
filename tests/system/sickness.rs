//! One node that is slow, stuck or short of descriptors is not an outage.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::net::TcpStream;

use crate::support::{Cluster, Latch, Launch, ok, until};

const ROUTES: &str = "
routes.counter = { path = '/counter/{id}', key = 'path:id', mode = 'actor' }
routes.led = { path = '/led', mode = 'leader' }";

#[tokio::test]
async fn a_leader_whose_disk_hangs_gives_up_the_lead() {
    let cluster = Cluster::founded(3, Launch::with_faults).await;
    let [leader, follower, _] = cluster.await_store_leader().await;
    let (sick, sound) = (&cluster.nodes[leader], &cluster.nodes[follower]);
    sound.declare_paused("q").await;
    sick.begin_fault("hang-sync");
    // More than a replica can apply without saving.
    for _ in 0..40 {
        sound.publish_to("q", "x".repeat(500_000)).await.expect(202);
    }
    sound.await_problem(&format!("the disk of {} is slow", sick.name)).await;
    until("another voter leads", async || sound.store().await["leader"] != sick.name).await;
    sick.publish_to("q", 0).await.expect(202);

    sick.end_fault("hang-sync");
    sound.await_no_problem().await;
    assert_eq!(sick.ask("/v1/queues/q").await["depth"], 41);
}

#[tokio::test]
async fn a_voter_that_answers_but_does_not_keep_up_loses_its_seat() {
    let launch = |launch: Launch| launch.with_faults().config("store.replace_after = '3s'");
    let cluster = Cluster::founded(3, launch).await;
    let spare = cluster.start_spare("spare").await;
    let [leader, sick, other] = cluster.await_store_leader().await.map(|index| &cluster.nodes[index]);
    sick.begin_fault("hang-sync");
    spare.declare_paused("q").await;
    let mut voters = [leader.name.as_str(), &other.name, "spare"];
    voters.sort_unstable();
    spare.await_voters(&voters).await;
}

#[tokio::test]
async fn a_log_that_nobody_reads_blocks_no_work() {
    let launch = Launch::named("n1").with_disk().with_unread_log().flag("--expect", 1);
    let mut node = launch.config("access_log = true\nshutdown.grace = '1ms'").start().await;
    node.await_voters(&["n1"]).await;
    node.declare_paused("q").await;
    let long_path = format!("/{}", "x".repeat(1000));
    until("lines are lost", async || {
        futures_util::future::join_all((0..200).map(|_| node.call("GET", &long_path, "").into_future()))
            .await;
        node.metric("log_lines_lost_total").await > 0.0
    })
    .await;
    node.publish_to("q", 1).await.expect(202);
    node.signal(Signal::SIGTERM);
    assert!(node.exit().await.success());
}

#[tokio::test]
async fn a_node_with_a_stuck_thread_gives_up_its_keys_and_its_role() {
    for thread in ["worker-0", "ringway", "store"] {
        let cluster = Cluster::founded(3, |launch| launch.with_faults().config(ROUTES)).await;
        let (index, _) = cluster.await_leader("primary").await;
        let (stuck, sound) = (&cluster.nodes[index], &cluster.nodes[(index + 1) % 3]);
        let actor = format!("/counter/{}", cluster.key_of(&[&stuck.name]).await);
        stuck.begin_fault(&format!("hang-{thread}"));
        sound.await_value(&format!("/v1/members/{}", stuck.name), "/in_ring", false).await;
        until("the role has moved", async || {
            sound.role("primary").await["leader"].as_str().is_some_and(|leader| leader != stuck.name)
        })
        .await;
        assert_ne!(sound.post(&actor).await.owner(), stuck.name);
        assert!(sound.cli("status").await.unwrap().contains(&format!("{} has a stuck thread", stuck.name)));

        stuck.end_fault(&format!("hang-{thread}"));
        cluster.await_whole_ring().await;
        cluster.await_candidates("primary", 3).await;
    }
}

/// Has some of the apps answer nothing until the latch opens.
fn hang_apps(cluster: &Cluster, is_hung: impl Fn(usize) -> bool + Clone + Send + Sync + 'static) -> Latch {
    let latch = Latch::new();
    let released = latch.clone();
    cluster.play(move |index, _| {
        let wait = is_hung(index).then(|| released.clone().cancelled_owned());
        async move {
            futures_util::future::OptionFuture::from(wait).await;
            ok()
        }
    });
    latch
}

const QUICK_TO_JUDGE: &str = "app = { hung_after = '1s', health_interval = '100ms' }";

#[tokio::test]
async fn an_app_that_answers_nothing_loses_its_role_until_it_answers_again() {
    let cluster = Cluster::with_store(3, &format!("{QUICK_TO_JUDGE}\n{ROUTES}")).await;
    let (hung, _) = cluster.await_leader("primary").await;
    let (name, sound) = (&cluster.nodes[hung].name, &cluster.nodes[(hung + 1) % 3]);
    let latch = hang_apps(&cluster, move |index| index == hung);
    let _waiting = tokio::spawn(sound.post("/led").open());
    sound.await_value(&format!("/v1/members/{name}"), "/app", "unhealthy").await;
    let has_moved =
        async || sound.role("primary").await["leader"].as_str().is_some_and(|leader| leader != name);
    until("the role has moved", has_moved).await;
    assert_ne!(sound.post("/led").await.owner(), *name);
    latch.cancel();
    cluster.await_whole_ring().await;
}

#[tokio::test]
async fn the_last_app_is_never_removed_for_hanging() {
    let cluster = Cluster::configured(2, QUICK_TO_JUDGE).await;
    let _latch = hang_apps(&cluster, |_| true);
    let _waiting = cluster.nodes.iter().map(|node| tokio::spawn(node.post("/").open())).collect::<Vec<_>>();
    for node in &cluster.nodes {
        node.await_log("has answered nothing").await;
    }
    cluster.await_whole_ring().await;
}

#[tokio::test]
async fn an_app_that_answers_probes_may_take_its_time() {
    let cluster = Cluster::configured(2, QUICK_TO_JUDGE).await;
    let (probes, latch) = (Arc::new(AtomicUsize::new(0)), Latch::new());
    let (counted, released) = (probes.clone(), latch.clone());
    cluster.play(move |_, seen| {
        let (counted, released) = (counted.clone(), released.clone());
        async move {
            if (seen.head.method.as_str(), seen.path()) == ("OPTIONS", "*") {
                counted.fetch_add(1, SeqCst);
                return (501, String::new());
            }
            released.cancelled().await;
            ok()
        }
    });
    let slow = tokio::spawn(cluster.nodes[0].post("/").into_future());
    until("it has been probed for longer than `hung_after`", async || probes.load(SeqCst) >= 5).await;
    latch.cancel();
    assert_eq!(slow.await.unwrap().owner(), "n1");
    assert!(!cluster.nodes[0].log().contains("has answered nothing"));
    assert!(cluster.apps[1].seen().is_empty(), "an app for which no request waits is not probed");
}

#[tokio::test]
async fn idle_callers_leave_descriptors_for_the_store_and_the_api() {
    let cluster = Cluster::founded(1, |launch| launch.with_open_files(400)).await;
    let node = &cluster.nodes[0];
    node.declare_paused("q").await;
    let mut idle = Vec::new();
    for _ in 0..450 {
        idle.push(TcpStream::connect(node.gateway).await.unwrap());
    }
    // Enough to need a second file of the journal.
    for _ in 0..18 {
        node.publish_to("q", "x".repeat(1_000_000)).await.expect(202);
    }
    assert!(!node.log().contains("Too many open files"));
    node.await_log("connections are limited").await;
    until("the spare connections are free", async || {
        node.get("/").within(Duration::from_secs(5)).await.is_some_and(|reply| reply.status == 503)
    })
    .await;
    node.get("/_ringway/live").await.expect(200);
    drop(idle);
    until("callers are served again", async || {
        node.get("/").within(Duration::from_secs(5)).await.is_some_and(|reply| reply.status == 200)
    })
    .await;
}
