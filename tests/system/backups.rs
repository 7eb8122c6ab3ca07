//! `backup` and `restore`.

use std::path::Path;

use serde_json::json;

use crate::queues::{QUEUE, declare, publish, publish_many};
use crate::sagas::plan;
use crate::support::{Cluster, Inbox, Launch, Node, ok, run, until};

const CONFIG: &str = "routes.pay = { path = '/pay', idempotency = { caller = 'none' } }";

/// Stores one of everything. Returns the fence of `primary`.
async fn fill(cluster: &Cluster) -> u64 {
    let node = &cluster.nodes[0];
    cluster.play(
        async |_, seen| if seen.path() == "/pay" { (201, "paid".into()) } else { (429, String::new()) },
    );
    node.send("PUT", "/v1/roles/reports", json!({ "priorities": { "n1": 7 } })).await.expect(200);
    declare(node, json!({ "retain": "1h" })).await;
    publish_many(node, 1000, 10).await;
    node.send("POST", "/v1/queues/q/dead-letters", json!({ "seq": 1000 })).await.expect(200);
    node.send("POST", "/v1/queues/q/events", json!({ "key": "k", "data": 0, "delay": "1h" }))
        .await
        .expect(202);
    let fence = node.ask("/v1/roles/reports").await["version"].clone();
    node.send("PUT", "/v1/actors/cart/a", json!({ "state": [1, 2], "version": 0, "fence": fence }))
        .await
        .expect(200);
    node.post("/pay").header("idempotency-key", "k").await.expect(201);
    let mut plan = plan(&["a"]);
    plan["steps"][0]["retry"] = json!({ "max_attempts": 1000, "max_delay": "200ms" });
    node.send("PUT", "/v1/sagas/s", plan).await.expect(201);
    cluster.await_leader("primary").await.1
}

/// Checks what [`fill`] stored.
async fn check(node: &Node) {
    assert_eq!(node.ask("/v1/roles/reports").await["priorities"], json!({ "n1": 7 }));
    let queue = node.ask(QUEUE).await;
    assert_eq!(
        json!([queue["depth"], queue["dead_letters"], queue["delayed"], queue["settings"]["retain"]]),
        json!([999, 1, 1, "1h"])
    );
    assert_eq!(node.ask("/v1/actors/cart/a").await["state"], json!([1, 2]));
    assert_eq!(node.post("/pay").header("idempotency-key", "k").await.text(), "paid");
    assert_eq!(node.ask("/v1/sagas/s").await["state"], "running");
}

async fn restore(source: &Path, launch: &Launch) -> Result<String, String> {
    run(&[
        "restore",
        source.to_str().unwrap(),
        "--name",
        "n1",
        "--data-dir",
        launch.data_dir().to_str().unwrap(),
    ])
    .await
}

async fn restore_and_check(source: &Path, mut cluster: Cluster, old_fence: u64) {
    let launch = |number: usize| {
        Launch::named(&format!("n{number}"))
            .config(CONFIG)
            .with_disk()
            .flag("--app", cluster.apps[number - 1].url())
            .flag("--expect", 3)
    };
    let first = launch(1);
    restore(source, &first).await.unwrap();
    assert!(restore(source, &first).await.unwrap_err().contains("not empty"));
    let first = first.start().await;
    cluster.nodes = vec![launch(2).join(&first).start().await, launch(3).join(&first).start().await, first];
    cluster.nodes[0].await_value("/v1/cluster", "/store/voters", json!(["n1", "n2", "n3"])).await;
    cluster.nodes.pop().unwrap().kill().await;
    let node = &cluster.nodes[0];
    until("the other two have taken over", async || node.call("GET", QUEUE, "").await.status == 200).await;
    cluster.await_store().await;
    check(node).await;
    assert!(cluster.await_leader("primary").await.1 > old_fence);
    assert_eq!(
        json!([node.ask(QUEUE).await["state"], node.ask("/v1/sagas/s").await["paused"]]),
        json!(["paused", true])
    );

    cluster.play(async |_, _| ok());
    assert_eq!(node.cli("saga resume-restored").await.unwrap(), "Sagas resumed: 1.\n");
    node.await_value("/v1/sagas/s", "/state", "completed").await;
    let inbox = Inbox::of(&cluster);
    node.cli("queue dead-letters q --discard").await.unwrap();
    node.cli("queue resume q").await.unwrap();
    assert!(inbox.await_count(999).await.iter().all(|event| event["possible_duplicate"] == true));
    assert!(publish(node, "k", 0).await["seq"].as_u64() > Some(1 << 32));
}

#[tokio::test]
async fn everything_comes_back_from_a_backup_and_a_damaged_one_changes_nothing() {
    let (mut cluster, files) = (Cluster::with_store(3, CONFIG).await, tempfile::tempdir().unwrap());
    let (fence, file) = (fill(&cluster).await, files.path().join("backup"));
    let command = format!("backup {}", file.display());
    cluster.nodes[1].cli(&command).await.unwrap();
    assert!(cluster.nodes[1].cli(&command).await.unwrap_err().contains("exists"));
    cluster.nodes.clear();

    let (whole, bad) = (std::fs::read(&file).unwrap(), files.path().join("bad"));
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (bytes, cause) in [
        (&whole[..whole.len() - 9], "cut off"),
        (&whole[..999], "cut off"),
        (&flipped, ""),
        (&[&whole[..], b"x"].concat(), "after its last chunk"),
        (b"hello", "not a Ringway backup"),
    ] {
        let launch = Launch::named("n1").with_disk();
        std::fs::write(&bad, bytes).unwrap();
        let complaint = restore(&bad, &launch).await.unwrap_err();
        assert!(complaint.contains("nothing was changed") && complaint.contains(cause), "{complaint}");
        assert_eq!(std::fs::read_dir(launch.data_dir().parent().unwrap()).unwrap().count(), 0);
    }
    restore_and_check(&file, cluster, fence).await;
}

#[tokio::test]
async fn everything_comes_back_from_one_surviving_data_directory() {
    let mut cluster = Cluster::with_store(3, CONFIG).await;
    let fence = fill(&cluster).await;
    let survivor = cluster.nodes[cluster.index_of(&cluster.nodes[0].store().await["leader"])].launch.clone();
    assert!(
        restore(&survivor.data_dir(), &Launch::named("n1").with_disk())
            .await
            .unwrap_err()
            .contains("stop that first")
    );
    for node in &mut cluster.nodes {
        node.kill().await;
    }
    restore_and_check(&survivor.data_dir(), cluster, fence).await;
}

/// The fixtures were written by each format with what [`fill`] stores, and must never be made again.
async fn open_fixtures(format: &str) {
    let (mut cluster, fixtures) =
        (Cluster::of(1).await, Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures")));
    cluster.nodes.clear();
    let [copied, restored] =
        [(); 2].map(|()| Launch::named("n1").config(CONFIG).with_disk().flag("--app", cluster.apps[0].url()));
    restore(&fixtures.join(format!("{format}.backup")), &restored).await.unwrap();
    std::fs::create_dir(copied.data_dir()).unwrap();
    for file in std::fs::read_dir(fixtures.join(format)).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), copied.data_dir().join(file.file_name())).unwrap();
    }
    // It is kept without the zeros at its end.
    std::fs::File::options()
        .write(true)
        .open(copied.data_dir().join("journal-0000000000"))
        .unwrap()
        .set_len(16 << 20)
        .unwrap();
    for launch in [copied, restored] {
        cluster.play(async |_, _| (429, String::new()));
        let node = launch.start().await;
        node.await_value("/v1/cluster", "/store/available", true).await;
        check(&node).await;
        let usage = node.ask("/v1/idempotency").await["routes"][0].take();
        assert!(
            usage["keys"] == 1 && usage["reply_bytes"].as_u64() > Some(0),
            "the upgrade counts the keys: {usage}"
        );

        let inbox = Inbox::of(&cluster);
        node.cli("queue dead-letters q --retry").await.unwrap();
        node.cli("queue resume q").await.unwrap();
        node.await_value(QUEUE, "/depth", 0).await;
        assert_eq!(inbox.check().len(), 1000);
    }
}

#[tokio::test]
async fn a_data_directory_and_a_backup_of_format_2_open_whole() {
    open_fixtures("format-2").await;
}

#[tokio::test]
async fn a_data_directory_and_a_backup_of_format_3_open_whole() {
    open_fixtures("format-3").await;
}
