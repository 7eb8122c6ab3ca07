//! Voters that stop or retire leave the store its majority.

use nix::sys::signal::Signal;

use crate::support::{Cluster, Launch, Node};

const QUICK_STOP: &str = "shutdown.grace = '1ms'";

async fn stop(node: &mut Node) {
    node.signal(Signal::SIGTERM);
    assert!(node.exit().await.success());
}

#[tokio::test]
async fn voters_that_are_replaced_under_new_names_hand_over_their_seats() {
    let mut cluster = Cluster::with_store(3, QUICK_STOP).await;
    cluster.nodes[0].declare_paused("q").await;
    for (index, name) in ["n4", "n5", "n6"].into_iter().enumerate() {
        let successor = cluster.start_spare(name).await;
        stop(&mut std::mem::replace(&mut cluster.nodes[index], successor)).await;
        cluster.nodes[index].publish_to("q", index).await.expect(202);
    }
    assert_eq!(cluster.nodes[0].ask("/v1/queues/q").await["depth"], 3);
}

#[tokio::test]
async fn two_voters_that_stop_together_leave_a_majority() {
    let mut cluster = Cluster::with_store(3, QUICK_STOP).await;
    let spare = cluster.start_spare("spare").await;
    let [leader, follower, _] = cluster.await_store_leader().await;
    [leader, follower].iter().for_each(|index| cluster.nodes[*index].signal(Signal::SIGTERM));
    for index in [leader, follower] {
        assert!(cluster.nodes[index].exit().await.success());
    }
    spare.declare_paused("q").await;
}

#[tokio::test]
async fn a_rolling_restart_copies_no_data_and_all_nodes_can_stop_at_once() {
    let mut cluster = Cluster::with_store(3, QUICK_STOP).await;
    let spare = cluster.start_spare("spare").await;
    for index in 0..3 {
        stop(&mut cluster.nodes[index]).await;
        cluster.restart(index).await;
    }
    spare.await_voters(&["n1", "n2", "n3"]).await;
    assert_eq!(spare.count_in_journal("sessions"), 0);

    cluster.nodes.push(spare);
    cluster.nodes.iter().for_each(|node| node.signal(Signal::SIGTERM));
    for node in &mut cluster.nodes {
        assert!(node.exit().await.success());
    }
}

#[tokio::test]
async fn a_retired_node_stays_retired_until_it_is_undrained() {
    for is_running in [true, false] {
        let mut cluster = Cluster::with_store(3, "").await;
        if !is_running {
            cluster.nodes[2].kill().await;
            cluster.nodes[0].await_ring(&["n1", "n2"]).await;
        }
        cluster.nodes[0].call("DELETE", "/v1/members/n3", "").await.expect(204);
        cluster.nodes[2].kill().await;
        cluster.restart(2).await;
        let n1 = &cluster.nodes[0];
        cluster.nodes[2].await_value("/v1/members/n3", "/retired", true).await;
        n1.await_value("/v1/members/n3", "/retired", true).await;
        n1.await_ring(&["n1", "n2"]).await;
        cluster.nodes[2].await_voters(&["n1", "n2"]).await;
        assert!(n1.cli("status").await.unwrap().contains("n3 is retired"));

        n1.call("POST", "/v1/members/n3/undrain", "").await.expect(200);
        n1.await_voters(&["n1", "n2", "n3"]).await;
        cluster.await_whole_ring().await;
    }
}

#[tokio::test]
async fn a_spare_with_a_bad_disk_does_not_keep_a_sound_one_from_a_seat() {
    for fault in ["hang-sync", "fail-sync"] {
        let mut cluster = Cluster::with_store(3, QUICK_STOP).await;
        let sick = Launch::named("a-sick").with_disk().with_faults().join(&cluster.nodes[0]).start().await;
        sick.await_value("/v1/cluster", "/store/available", true).await;
        let sound = cluster.start_spare("sound").await;
        sick.begin_fault(fault);
        cluster.nodes[0].call("DELETE", "/v1/members/n3", "").await.expect(204);
        sound.await_voters(&["n1", "n2", "sound"]).await;
        cluster.nodes[2].kill().await;
    }
}
