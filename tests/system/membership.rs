//! Gossip between real processes. The simulation covers the protocol's harder corners.

use nix::sys::signal::Signal;

use crate::support::{Cluster, Launch, Relay, Udp, until};

#[tokio::test]
async fn a_survivor_takes_over_a_killed_nodes_keys_until_it_returns() {
    let mut cluster = Cluster::of(3).await;
    let (moving, staying) = (cluster.key_of(&["n2", "n3"]).await, cluster.key_of(&["n1"]).await);

    cluster.nodes[1].kill().await;
    for survivor in [&cluster.nodes[0], &cluster.nodes[2]] {
        survivor.await_ring(&["n1", "n3"]).await;
        assert_eq!(survivor.member("n2").await["state"], "faulty");
        assert_eq!(survivor.get("/").key(&moving).await.owner(), "n3");
        assert_eq!(survivor.get("/").key(&staying).await.owner(), "n1");
    }

    cluster.restart(1).await;
    cluster.await_whole_ring().await;
    assert_eq!(cluster.nodes[0].get("/").key(&moving).await.owner(), "n2");
}

#[tokio::test]
async fn a_frozen_node_is_evicted_and_returns_when_it_thaws() {
    let cluster = Cluster::of(3).await;
    cluster.nodes[2].signal(Signal::SIGSTOP);
    cluster.nodes[0].await_ring(&["n1", "n2"]).await;
    cluster.nodes[2].signal(Signal::SIGCONT);
    cluster.await_whole_ring().await;
    assert!(!cluster.nodes[2].log().contains("is faulty"), "it blamed nobody for its own silence");
}

#[tokio::test]
async fn a_seed_may_be_a_dns_name_and_may_be_down_at_first() {
    let seed = Launch::named("seed").start().await;
    seed.signal(Signal::SIGSTOP);
    let early =
        Launch::named("early").flag("--join", format!("localhost:{}", seed.peer.port())).start().await;
    early.await_log("cannot join a seed").await;
    seed.signal(Signal::SIGCONT);
    until("they meet", async || early.member("seed").await["state"] == "alive").await;
}

#[tokio::test]
async fn a_second_node_with_a_taken_name_is_refused() {
    let cluster = Cluster::of(2).await;

    let log = Launch::named("n2").join(&cluster.nodes[0]).try_start().await.err().unwrap();
    assert!(
        log.contains(&format!("a live node at {} is already named `n2`", cluster.nodes[1].peer)),
        "{log}"
    );
    assert_eq!(cluster.nodes[0].member("n2").await["peer_address"], cluster.nodes[1].peer.to_string());
}

#[tokio::test]
async fn a_node_bound_to_every_address_advertises_one_or_says_how() {
    let launch = Launch::named("n1").flag("--peer-listen", "0.0.0.0:0");
    match launch.clone().try_start().await {
        Ok(node) => {
            assert!(!node.member("n1").await["peer_address"].as_str().unwrap().starts_with("0.0.0.0"))
        }
        Err(log) => assert!(log.contains("set --advertise"), "{log}"),
    }
    let node = launch.flag("--advertise", "localhost").start().await;
    assert_eq!(node.member("n1").await["peer_address"], node.peer.to_string());
}

#[tokio::test]
async fn with_udp_blocked_the_cluster_holds_and_the_log_says_why() {
    let (relay, n1) = Relay::start(Launch::named("n1"), Udp::Dropped).await;
    let n2 = Launch::named("n2").flag("--join", relay.address).start().await;
    for (node, other) in [(&n1, "n2"), (&n2, "n1")] {
        node.await_log("allow UDP").await;
        assert!(matches!(node.member(other).await["state"].as_str(), Some("alive" | "suspect")));
        assert!(!node.log().contains("is faulty"));
    }
}
