//! Founding the store, and keeping it through restarts, lost disks and damage.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::app::App;
use crate::support::{Cluster, Launch, run, until};

#[tokio::test]
async fn until_it_is_founded_everything_says_what_is_missing() {
    let app = App::start().await;
    let n1 = Launch::named("n1").flag("--app", app.url()).with_disk().flag("--expect", 3).start().await;
    let complaint = "only 1 of the 3 nodes";
    until("it says so", async || n1.store().await["problem"].as_str().unwrap().contains(complaint)).await;
    assert!(
        n1.call("GET", "/v1/roles", "").await.problem(503, "store_unavailable")["detail"]
            .as_str()
            .unwrap()
            .contains(complaint)
    );
    assert!(run(&["status", "--api", &n1.api.to_string()]).await.unwrap().contains(complaint));
    n1.await_ring(&["n1"]).await;
    n1.get("/").await.expect(200);

    let lone =
        Launch::named("n1").with_disk().flag("--expect", 1).flag("--join", "127.0.0.1:1").start().await;
    until("it waits for its seed", async || {
        lone.store().await["problem"].as_str().unwrap().contains("not every seed")
    })
    .await;
}

#[tokio::test]
async fn a_lone_store_takes_no_second_replica_until_the_flag_is_gone() {
    let mut n1 = Launch::named("n1").with_disk().env("RINGWAY_EXPECT", 1).start().await;
    let n2 = Launch::named("n2").with_disk().join(&n1).start().await;
    let client = Launch::named("n3").join(&n1).start().await;
    client.await_voters(&["n1"]).await;
    let says_why = async || n2.store().await["problem"].as_str().is_some_and(|it| it.contains("--expect 1"));
    until("n2 says why it is no voter", says_why).await;
    client.call("PUT", "/v1/roles/kept", "").await.expect(200);

    n1.kill().await;
    let n1 = n1.launch.clone().without("RINGWAY_EXPECT").join(&n2).start().await;
    n1.await_voters(&["n1", "n2"]).await;
    n2.ask("/v1/roles/kept").await;
}

#[tokio::test]
async fn it_comes_back_when_all_nodes_restart_on_new_addresses() {
    let mut cluster = Cluster::with_store(3, "").await;
    let (_, fence) = cluster.await_leader("primary").await;
    cluster.nodes[0].call("PUT", "/v1/roles/kept", r#"{"stopped": true}"#).await.expect(200);
    for node in &mut cluster.nodes {
        node.kill().await;
    }
    for index in 0..3 {
        cluster.restart(index).await;
    }
    until("a new leader", async || cluster.nodes[1].role("primary").await["fence"].as_u64() > Some(fence))
        .await;
    assert_eq!(cluster.nodes[2].ask("/v1/roles/kept").await["state"], "stopped");
}

#[tokio::test]
async fn without_a_majority_only_the_stores_calls_fail() {
    let mut cluster = Cluster::with_store(3, "").await;
    cluster.nodes[1].kill().await;
    cluster.nodes[2].kill().await;
    let n1 = &cluster.nodes[0];
    n1.call("PUT", "/v1/roles/new", "").await.problem(503, "store_unavailable");
    until("the lease runs out", async || n1.store().await["available"] == false).await;
    n1.get("/_ringway/leader/primary").await.expect(503);
    n1.get("/_ringway/ready").await.expect(200);
    assert_eq!(n1.get("/").key("k").await.owner(), "n1");

    cluster.restart(1).await;
    cluster.nodes[0].await_voters(&["n1", "n2", "n3"]).await;
}

#[tokio::test]
async fn a_wiped_or_damaged_node_rejoins_as_a_new_replica_and_catches_up_from_a_snapshot() {
    let mut cluster = Cluster::with_store(3, "store.log_entries = 5").await;
    for number in 0..20 {
        cluster.nodes[0]
            .call("PUT", &format!("/v1/roles/role-{number}"), r#"{"stopped": true}"#)
            .await
            .expect(200);
    }
    type Harm = fn(&std::path::Path);
    let harms: [(Harm, &str); 3] = [
        (|file| std::fs::remove_dir_all(file.parent().unwrap()).unwrap(), "serving"),
        (
            |file| std::fs::File::options().write(true).open(file).unwrap().set_len(5000).unwrap(),
            "replica is damaged",
        ),
        (
            |file| {
                std::fs::write(
                    file,
                    std::fs::read(file)
                        .unwrap()
                        .iter()
                        .map(|b| if *b == b'/' { b'.' } else { *b })
                        .collect::<Vec<_>>(),
                )
                .unwrap()
            },
            "replica is damaged",
        ),
    ];
    // In the end no replica is an original.
    for (index, (harm, complaint)) in harms.into_iter().enumerate() {
        cluster.nodes[index].kill().await;
        harm(&cluster.nodes[index].launch.data_dir().join("replica.redb"));
        cluster.restart(index).await;
        let node = &cluster.nodes[index];
        node.await_log(complaint).await;
        node.await_log("caught up from a snapshot").await;
        until("it votes again", async || {
            node.store().await["available"] == true && node.store().await["problem"].is_null()
        })
        .await;
        node.await_voters(&["n1", "n2", "n3"]).await;
        assert!(!node.log().contains("founding"));
    }
    assert_eq!(cluster.nodes[0].ask("/v1/roles").await["roles"].as_array().unwrap().len(), 21);
    let mut files = std::fs::read_dir(cluster.nodes[2].launch.data_dir()).unwrap();
    assert!(files.any(|file| file.unwrap().file_name().to_string_lossy().starts_with("damaged-")));
}

#[tokio::test]
async fn a_spare_replaces_a_voter_that_stays_dead() {
    let mut cluster = Cluster::with_store(3, "store.replace_after = '2s'").await;
    let spare = cluster.nodes.iter().fold(Launch::named("n4").with_disk(), Launch::join).start().await;
    spare.await_voters(&["n1", "n2", "n3"]).await;
    cluster.nodes[0].kill().await;
    spare.await_voters(&["n2", "n3", "n4"]).await;
    cluster.nodes[1].kill().await;
    until("it outlasts a second loss", async || spare.call("PUT", "/v1/roles/new", "").await.status == 200)
        .await;
}

#[tokio::test]
async fn retiring_is_refused_only_when_it_would_lose_the_majority() {
    let mut cluster = Cluster::with_store(3, "").await;
    cluster.nodes[2].kill().await;
    let n1 = &cluster.nodes[0];
    n1.await_ring(&["n1", "n2"]).await;
    until("n3 is missed", async || {
        n1.store().await["problem"].as_str().is_some_and(|problem| problem.contains("answer: n3"))
    })
    .await;
    n1.call("DELETE", "/v1/members/n2", "").await.problem(409, "conflict");
    assert_eq!(n1.member("n2").await["draining"], false);

    run(&["retire", "n3", "--api", &n1.api.to_string()]).await.unwrap();
    n1.await_voters(&["n1", "n2"]).await;
    until("n3 is unlisted", async || cluster.nodes[1].member("n3").await["status"] == 404).await;
    n1.call("DELETE", "/v1/members/n2", "").await.expect(204);
    n1.await_voters(&["n1"]).await;
    n1.call("DELETE", "/v1/members/n1", "").await.problem(409, "conflict");
    n1.call("DELETE", "/v1/members/n9", "").await.problem(404, "not_found");
}

#[tokio::test]
async fn near_a_full_disk_new_data_is_refused_and_the_rest_goes_on() {
    let mut cluster = Cluster::with_store(1, "").await;
    cluster.nodes[0].call("PUT", "/v1/roles/old", "").await.expect(200);
    cluster.nodes[0].kill().await;
    cluster.nodes[0] = cluster.nodes[0].launch.clone().config("store.min_free = '1000PiB'").start().await;
    cluster.await_leader("primary").await;
    let node = &cluster.nodes[0];
    node.call("PUT", "/v1/roles/new", "").await.problem(507, "disk_full");
    node.call("DELETE", "/v1/roles/old", "").await.expect(204);
    assert!(node.store().await["problem"].as_str().unwrap().contains("low on disk"));
}

#[tokio::test]
async fn the_data_directory_is_private_locked_and_refused_untouched_when_it_is_not_ours() {
    let mut cluster = Cluster::with_store(1, "").await;
    let (launch, directory) = (cluster.nodes[0].launch.clone(), cluster.nodes[0].launch.data_dir());
    let mode = |file| std::fs::metadata(directory.join(file)).unwrap().permissions().mode() & 0o777;
    assert_eq!(
        [".", "ringway.json", "replica.redb", "journal-0000000000"].map(mode),
        [0o700, 0o600, 0o600, 0o600]
    );
    assert!(launch.clone().try_start().await.err().unwrap().contains("another process is using"));

    cluster.nodes[0].kill().await;
    let contents =
        || ["ringway.json", "replica.redb"].map(|file| std::fs::read(directory.join(file)).unwrap());
    let before = contents();
    assert!(
        launch
            .clone()
            .flag("--cluster", "other")
            .try_start()
            .await
            .err()
            .unwrap()
            .contains("of the cluster `ringway`")
    );
    assert!(contents() == before);
    std::fs::write(directory.join("ringway.json"), r#"{"format": 5}"#).unwrap();
    assert!(launch.try_start().await.err().unwrap().contains("upgrade Ringway"));
    assert!(contents()[1] == before[1]);
}

#[tokio::test]
async fn nodes_with_different_stores_never_merge() {
    let mut nodes = Vec::new();
    for name in ["n1", "n2"] {
        nodes.push(Launch::named(name).with_disk().flag("--expect", 1).start().await);
        nodes.last().unwrap().await_voters(&[name]).await;
    }
    nodes[1].kill().await;
    let n2 = nodes[1].launch.clone().join(&nodes[0]).start().await;
    n2.await_log("has another store").await;
    for node in [&nodes[0], &n2] {
        assert_eq!(node.ask("/v1/cluster").await["live_members"], 1);
    }
}

/// The fixture was written by format 1, and must never be made again.
#[tokio::test]
async fn a_data_directory_of_format_1_opens_whole() {
    let (app, launch) = (App::start().await, Launch::named("n1").with_disk());
    std::fs::create_dir(launch.data_dir()).unwrap();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1"))
        .unwrap()
        .map(Result::unwrap)
    {
        std::fs::copy(file.path(), launch.data_dir().join(file.file_name())).unwrap();
    }
    let node = launch.flag("--app", app.url()).start().await;
    node.await_voters(&["n1"]).await;
    let reports = node.ask("/v1/roles/reports").await;
    assert_eq!(
        json!([reports["stopped"], reports["priorities"], reports["gates"]]),
        json!([true, { "n1": 7 }, { "input": "enabled", "output": "drop" }])
    );
    until("n1 leads again", async || node.role("primary").await["is_leader"] == true).await;
    assert!(node.role("primary").await["fence"].as_u64() > reports["fence"].as_u64());
    assert!(!node.log().contains("damaged"));
}

#[tokio::test]
async fn it_grows_to_five_voters_from_snapshots_with_no_election() {
    let cluster = Cluster::with_store(3, "store = { voters = 5, log_entries = 2 }").await;
    let n1 = &cluster.nodes[0];
    let leader = n1.store().await["leader"].clone();
    let mut spares = Vec::new();
    for name in ["n4", "n5", "n6"] {
        spares.push(Launch::named(name).config("store.voters = 5").with_disk().join(n1).start().await);
        until("it has a session", async || spares.last().unwrap().store().await["available"] == true).await;
    }
    n1.await_voters(&["n1", "n2", "n3", "n4", "n5"]).await;
    let has_logged = async || spares.iter().any(|spare| spare.log().contains("caught up from a snapshot"));
    until("a spare logs that it was sent a snapshot", has_logged).await;
    assert_eq!(n1.store().await["leader"], leader);
}
