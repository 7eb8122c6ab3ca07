//! Acknowledged data outlives a disk that loses, hides or forgets it.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::support::{Cluster, Launch, Node, until};

async fn publish_many(node: &Node, count: usize) {
    for _ in 0..count {
        node.publish_to("q", "x".repeat(500)).await.expect(202);
    }
}

fn copy_files(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
}

#[tokio::test]
async fn a_hole_in_a_synced_journal_is_damage_and_loses_no_event() {
    let mut cluster = Cluster::with_store(3, "").await;
    let [leader, behind, holed] = cluster.await_store_leader().await;
    cluster.nodes[leader].declare_paused("q").await;
    cluster.nodes[behind].kill().await;
    publish_many(&cluster.nodes[leader], 60).await;
    cluster.nodes[leader].kill().await;
    cluster.nodes[holed].kill().await;
    let journal = cluster.nodes[holed].launch.data_dir().join("journal-0000000000");
    fs::File::options().write(true).open(journal).unwrap().write_all_at(&[0; 4096], 5 * 4096).unwrap();

    cluster.restart(behind).await;
    cluster.restart(holed).await;
    cluster.nodes[holed].await_log("replica is damaged").await;
    cluster.restart(leader).await;
    cluster.nodes[holed].await_value("/v1/queues/q", "/depth", 60).await;
}

#[tokio::test]
async fn what_a_failed_sync_covered_is_written_again_before_it_is_trusted() {
    let mut cluster = Cluster::founded(1, Launch::with_faults).await;
    let node = &cluster.nodes[0];
    node.declare_paused("q").await;
    node.begin_fault("trace");
    // Sooner or later the sync that fails is one with an event in it.
    until("a sync of an event has failed", async || {
        node.begin_fault("fail-sync");
        node.publish_to("q", "x".repeat(5000)).await;
        let trace = fs::read_to_string(node.fault("trace")).unwrap();
        let is_event =
            |line: &str| line.rsplit(' ').next().unwrap().parse().is_ok_and(|size: u32| size > 5000);
        Vec::from_iter(trace.lines())
            .windows(2)
            .any(|pair| is_event(pair[0]) && pair[1].starts_with("failed"))
    })
    .await;
    until("it takes writes again", async || node.publish_to("q", 0).await.status == 202).await;
    publish_many(node, 11).await;
    let depth = node.ask("/v1/queues/q").await["depth"].clone();

    cluster.nodes[0].kill().await;
    cluster.nodes[0].lose_what_failed_to_sync();
    cluster.restart(0).await;
    cluster.await_store().await;
    assert_eq!(cluster.nodes[0].ask("/v1/queues/q").await["depth"], depth);
}

#[tokio::test]
async fn a_read_that_keeps_failing_counts_as_damage() {
    let mut cluster = Cluster::founded(3, Launch::with_faults).await;
    for (index, file) in [(0, "journal-0000000000"), (1, "replica.redb")] {
        cluster.await_store_leader().await;
        let node = &mut cluster.nodes[index];
        node.kill().await;
        fs::hard_link(node.launch.data_dir().join(file), node.fault("fail-read")).unwrap();
        cluster.restart(index).await;
        cluster.nodes[index].await_log("replica is damaged").await;
        cluster.nodes[index].await_no_problem().await;
    }
}

#[tokio::test]
async fn a_voter_whose_log_went_backwards_rejoins_as_a_new_replica() {
    let mut cluster = Cluster::with_store(3, "").await;
    let [leader, reverted, other] = cluster.await_store_leader().await;
    cluster.nodes[leader].declare_paused("q").await;
    let (directory, old_copy) = (cluster.nodes[reverted].launch.data_dir(), tempfile::tempdir().unwrap());
    cluster.nodes[reverted].kill().await;
    copy_files(&directory, old_copy.path());
    cluster.restart(reverted).await;
    publish_many(&cluster.nodes[leader], 20).await;
    let has_them = async || cluster.nodes[reverted].count_in_journal(&"x".repeat(500)) >= 20;
    until("the follower has the events", has_them).await;
    cluster.nodes[leader].await_no_problem().await;

    cluster.nodes[reverted].kill().await;
    copy_files(old_copy.path(), &directory);
    cluster.restart(reverted).await;
    cluster.nodes[reverted].await_log("went backwards").await;
    cluster.nodes[reverted].await_no_problem().await;
    cluster.nodes[other].kill().await;
    publish_many(&cluster.nodes[reverted], 1).await;
    assert_eq!(cluster.nodes[reverted].ask("/v1/queues/q").await["depth"], 21);
}

#[tokio::test]
async fn spares_that_restart_first_found_no_second_store() {
    let mut cluster = Cluster::with_store(3, "").await;
    cluster.nodes[0].declare_paused("q").await;
    let mut spares = Vec::new();
    for name in ["s1", "s2", "s3"] {
        spares.push(cluster.start_spare(name).await);
    }
    for node in cluster.nodes.iter_mut().chain(&mut spares) {
        node.kill().await;
    }

    let mut restarted = Vec::<Node>::new();
    for spare in &spares {
        let launch = spare.launch.clone().without_seeds().flag("--expect", 3);
        restarted.push(restarted.iter().fold(launch, Launch::join).start().await);
    }
    restarted[0].await_value("/v1/cluster", "/live_members", 3).await;
    restarted[0].await_problem("no leader answers").await;
    for index in 0..3 {
        cluster.nodes[index] = cluster.nodes[index].launch.clone().join(&restarted[0]).start().await;
    }
    restarted[2].await_value("/v1/queues/q", "/name", "q").await;
}

#[tokio::test]
async fn two_stores_that_meet_are_reported_on_both_sides() {
    let ours = Cluster::with_store(1, "").await;
    let bystander = ours.start_spare("bystander").await;
    let mut theirs = Launch::named("other").with_disk().flag("--expect", 1).start().await;
    theirs.await_voters(&["other"]).await;
    theirs.kill().await;
    let theirs = theirs.launch.clone().join(&ours.nodes[0]).start().await;
    for node in [&ours.nodes[0], &bystander, &theirs] {
        node.await_problem("another store").await;
        assert_eq!(node.metric("store_conflict").await, 1.0);
        assert!(node.cli("status").await.unwrap().contains("another store"));
    }
}
