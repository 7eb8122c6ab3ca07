//! The app is told before it loses a key.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::actors::{by_hand, fence, order};
use crate::support::{Cluster, Launch, ok, soon, until};

fn rooms(settings: &str) -> String {
    format!(
        "[routes.rooms]\npath = '/rooms/{{id}}'\nkey = 'path:id'\non_release = '/internal/release'\n{settings}\n"
    )
}

/// Has every app answer each release with a state for each key, and returns the releases, each with its app's index.
fn release_with_states(cluster: &Cluster) -> Arc<Mutex<Vec<(usize, Value)>>> {
    let releases = Arc::<Mutex<Vec<_>>>::default();
    let noted = releases.clone();
    cluster.play(move |app, seen| {
        let mut reply = ok();
        if seen.header("ringway-source") == "release" {
            let states =
                serde_json::Map::from_iter(keys_in(&seen.json()).map(|key| (key, json!({ "from": app }))));
            reply.1 = json!({ "states": states }).to_string();
            noted.lock().unwrap().push((app, seen.json()));
        }
        async { reply }
    });
    releases
}

fn keys_in(release: &Value) -> impl Iterator<Item = String> {
    release["keys"].as_array().unwrap().iter().map(|entry| entry["key"].as_str().unwrap().into())
}

#[tokio::test]
async fn a_drain_and_a_stop_release_exactly_the_served_keys_and_save_their_states() {
    let mut cluster = Cluster::with_store(3, &rooms("mode = 'actor'")).await;
    let releases = release_with_states(&cluster);
    let mut served = [(); 3].map(|()| BTreeSet::new());
    for key in (0..600).map(|number| format!("room {number}")) {
        let answer = cluster.nodes[0].post(&format!("/rooms/{}", key.replace(' ', "%20"))).await.expect(200);
        served[cluster.index_of(&answer.owner().into())].insert(key);
    }
    cluster.nodes[0].cli("member drain n2").await.unwrap();
    cluster.nodes[2].signal(Signal::SIGTERM);
    assert!(cluster.nodes[2].exit().await.success());
    for app in [1, 2] {
        let releases = releases.lock().unwrap().clone();
        let own =
            Vec::from_iter(releases.iter().filter(|(from, _)| *from == app).map(|(_, release)| release));
        assert!(own.iter().all(|release| release["actor"] == "rooms" && release["reason"] == "moved"));
        let mut released = Vec::from_iter(own.into_iter().flat_map(keys_in));
        released.sort();
        assert!(released.iter().eq(&served[app]));
        let path = format!("/v1/actors/rooms/{}", released[0].replace(' ', "%20"));
        assert_eq!(cluster.nodes[0].ask(&path).await["state"], json!({ "from": app }));
    }
    assert!(releases.lock().unwrap().iter().all(|(app, _)| *app != 0));
}

#[tokio::test]
async fn a_release_is_the_keys_last_turn_and_the_new_owner_waits_for_it() {
    let cluster = Cluster::with_store(3, &rooms("mode = 'actor'")).await;
    let (node, mut requests) = (&cluster.nodes[0], by_hand(&cluster));
    let key = cluster.key_of(&["n2", "n3"]).await;
    let path = format!("/rooms/{key}");
    tokio::spawn(node.post(&path).into_future());
    let (turn, end_turn) = requests.recv().await.unwrap();
    order(node, "n2", "drain");
    node.await_ring(&["n1", "n3"]).await;
    let waiting = tokio::spawn(node.post(&path).into_future());
    end_turn.cancel();

    let (release, end_release) = soon("the release", requests.recv()).await.unwrap();
    let expected = json!([{ "key": key, "epoch": turn.header("ringway-epoch"), "fence": fence(&turn) }]);
    assert_eq!(release.json()["keys"], expected);
    let save = json!({ "state": 1, "version": 0, "fence": fence(&turn) });
    cluster.nodes[1].send("PUT", &format!("/v1/actors/rooms/{key}"), save).await.expect(200);
    assert!(requests.is_empty());
    end_release.cancel();
    let (next, end_next) = soon("the next turn", requests.recv()).await.unwrap();
    end_next.cancel();
    assert!(fence(&next) > fence(&turn) && waiting.await.unwrap().expect(200).owner() == "n3");
}

#[tokio::test]
async fn a_release_that_keeps_failing_is_retried_and_counted_and_fails_no_request() {
    let cluster =
        Cluster::with_store(2, &format!("store.leader_wait = '3s'\n{}", rooms("mode = 'actor'"))).await;
    cluster.play(|_, seen| async move {
        (if seen.path() == "/internal/release" { 500 } else { 200 }, String::new())
    });
    let (node, path) = (&cluster.nodes[0], format!("/rooms/{}", cluster.key_of(&["n2"]).await));
    node.post(&path).await.expect(200);
    order(node, "n2", "drain");
    cluster.apps[1].await_requests(3).await;
    assert_eq!(node.post(&path).await.expect(200).owner(), "n1");
    cluster.nodes[1].await_log("1 keys were not released").await;
    assert_eq!(cluster.nodes[1].metric(r#"keys_released_total{outcome="not_released"}"#).await, 1.0);
}

#[tokio::test]
async fn idle_keys_are_released_and_a_sticky_release_has_no_fence() {
    for (mode, kind) in [("actor", "actor"), ("sticky", "route")] {
        let cluster = Cluster::with_store(1, &rooms(&format!("mode = '{mode}'\nrelease_after = '1s'"))).await;
        let (node, releases) = (&cluster.nodes[0], release_with_states(&cluster));
        node.post("/rooms/a").await.expect(200);
        assert_eq!(node.metric("active_keys").await, 1.0);
        until("the key is released", async || node.metric("active_keys").await == 0.0).await;
        let [(_, release)] = releases.lock().unwrap().clone().try_into().unwrap();
        assert_eq!((&release[kind], &release["reason"]), (&json!("rooms"), &json!("idle")));
        assert_eq!(release["keys"][0]["fence"].is_u64(), mode == "actor");
        assert_eq!(node.ask("/v1/actors/rooms/a").await["version"], u64::from(mode == "actor"));
    }
}

#[tokio::test]
async fn a_discarded_save_does_not_come_back_through_the_release_and_spares_other_keys() {
    let cluster = Cluster::with_store(1, &rooms("mode = 'actor'")).await;
    let (node, api) = (&cluster.nodes[0], cluster.nodes[0].api);
    cluster.play(move |_, seen| async move {
        let Some(key) = seen.path().strip_prefix("/rooms/") else {
            let states =
                serde_json::Map::from_iter(keys_in(&seen.json()).map(|key| (key, json!("discarded"))));
            return (200, json!({ "states": states }).to_string());
        };
        if key == "bystander" {
            return (200, seen.header("ringway-fence").into());
        }
        let save = json!({ "state": "discarded", "turn": seen.header("ringway-turn") }).to_string();
        crate::support::http::get(api, &format!("/v1/actors/rooms/{key}"))
            .method("PUT")
            .body(save)
            .await
            .expect(200);
        (400, String::new())
    });
    let before = node.post("/rooms/bystander").await.text();
    // These are more keys than the store keeps separate fences for.
    for key in 0..300 {
        node.post(&format!("/rooms/{key}")).await.expect(400);
    }
    until("the keys are released", async || node.metric("active_keys").await == 1.0).await;
    assert_eq!(node.post("/rooms/bystander").await.text(), before);
    assert_eq!(node.ask("/v1/actors/rooms").await["keys"], json!([]));
    assert_eq!(node.metric(r#"keys_released_total{outcome="not_released"}"#).await, 300.0);
}

#[tokio::test]
async fn a_state_that_cannot_be_saved_is_counted_and_costs_no_other_state() {
    let cluster = Cluster::with_store(1, &rooms("mode = 'actor'")).await;
    let node = &cluster.nodes[0];
    cluster.play(|_, seen| async move {
        let size_of = |key: &str| if key == "huge" { 1 << 20 } else { 900_000 };
        let keys = (seen.path() == "/internal/release").then(|| Vec::from_iter(keys_in(&seen.json())));
        let states = keys.into_iter().flatten().map(|key| (key.clone(), json!("x".repeat(size_of(&key)))));
        (200, json!({ "States": serde_json::Map::from_iter(states) }).to_string())
    });
    for key in ["huge", "%FF", "a", "b", "c", "d", "e"] {
        node.post(&format!("/rooms/{key}")).await.expect(200);
    }
    assert!(node.cli("member drain n1").await.unwrap_err().contains("2 keys were not released"));
    assert_eq!(node.ask("/v1/actors/rooms").await["keys"], json!(["a", "b", "c", "d", "e"]));
    assert_eq!(node.metric(r#"keys_released_total{outcome="not_released"}"#).await, 2.0);
}

#[tokio::test]
async fn a_key_that_fails_its_release_costs_no_other_key_and_stays_active_while_it_is_only_idle() {
    let config = format!("store.leader_wait = '3s'\n{}", rooms("mode = 'actor'\nrelease_after = '1s'"));
    let cluster = Cluster::with_store(1, &config).await;
    let node = &cluster.nodes[0];
    cluster.play(|_, seen| async move {
        let is_bad = seen.path() == "/internal/release" && keys_in(&seen.json()).any(|key| key == "7");
        (if is_bad { 500 } else { 200 }, String::new())
    });
    let activate = async || {
        for key in 0..40 {
            node.post(&format!("/rooms/{key}")).await.expect(200);
        }
    };
    activate().await;
    until("only the bad key is left", async || node.metric("active_keys").await == 1.0).await;
    assert_eq!(node.metric(r#"keys_released_total{outcome="not_released"}"#).await, 0.0);
    activate().await;
    assert!(node.cli("member drain n1").await.unwrap_err().contains("1 keys were not released"));
}

#[tokio::test]
async fn stopping_a_whole_cluster_one_node_at_a_time_saves_every_key() {
    let config = format!("shutdown.grace = '3s'\n{}", rooms("mode = 'actor'"));
    let mut cluster = Cluster::with_store(3, &config).await;
    release_with_states(&cluster);
    for key in 0..30 {
        cluster.nodes[0].post(&format!("/rooms/{key}")).await.expect(200);
    }
    for node in &mut cluster.nodes[..2] {
        node.signal(Signal::SIGTERM);
        node.exit().await;
    }
    cluster.nodes[2].kill().await;
    for index in 0..3 {
        let launch = cluster.nodes[..index].iter().fold(cluster.nodes[index].launch.clone(), Launch::join);
        cluster.nodes[index] = launch.start().await;
    }
    cluster.await_store().await;
    assert_eq!(cluster.nodes[0].ask("/v1/actors/rooms").await["keys"].as_array().unwrap().len(), 30);
}

#[tokio::test]
async fn a_drain_that_cannot_ask_the_store_does_not_claim_to_have_finished() {
    let mut cluster = Cluster::with_store(2, "").await;
    cluster.nodes[1].kill().await;
    cluster.nodes[0].call("POST", "/v1/members/n1/drain", "").await.problem(503, "store_unavailable");
    assert_eq!(cluster.nodes[0].member("n1").await["draining"], true);
}

#[tokio::test]
async fn a_release_path_that_callers_could_reach_is_refused() {
    let config = rooms("mode = 'actor'").replace("/internal/release", "/rooms/release");
    let error = Launch::named("n1").config(&config).try_start().await.err().unwrap();
    assert!(error.contains("on_release") && error.contains("internal"), "{error}");
    let config = rooms("").replace("/internal/release", "/internal/release/{id}");
    assert!(Launch::named("n1").config(&config).try_start().await.err().unwrap().contains("no parameter"));
}
