//! What an app that keeps state in memory relies on: epochs, requests that take no turn, and broadcasts.

use futures_util::{SinkExt, StreamExt};
use serde_json::json;
use tokio_tungstenite::tungstenite::Message;

use crate::actors::{CARTS, by_hand, fence, order};
use crate::streams::{echoes, is_told_to_reconnect, websocket};
use crate::support::app::App;
use crate::support::{Cluster, soon, until};

const SOCKETS: &str = "routes.sockets = { path = '/ws', mode = 'actor', actor = 'cart' }\n";
const READS: &str = "routes.reads = { path = '/reads/{id}', key = 'path:id', mode = 'actor', actor = 'cart', concurrent = true }\n";

fn last_header(app: &App, name: &str) -> Option<String> {
    app.last_seen().headers.get(name).map(|value| value.to_str().unwrap().into())
}

/// Calls through n1 until the app of the node at `owner` serves the key, and returns the key's epoch there.
async fn epoch_on(cluster: &Cluster, owner: usize, path: &str, key: &str) -> String {
    let app = &cluster.apps[owner];
    until("the key's owner serves it", async || {
        let answer = cluster.nodes[0].post(path).key(key).await.expect(200);
        answer.owner() == format!("n{}", owner + 1) && last_header(app, "ringway-stand-in").is_none()
    })
    .await;
    last_header(app, "ringway-epoch").unwrap()
}

#[tokio::test]
async fn a_keys_epoch_and_fence_change_when_it_has_been_away_and_not_when_other_keys_move() {
    let cluster = Cluster::with_store(3, "routes.carts = { path = '/carts', mode = 'actor' }").await;
    let (moving, staying) = (cluster.key_of(&["n2", "n3"]).await, cluster.key_of(&["n3"]).await);
    let change_n2 = async |action| {
        cluster.nodes[0].call("POST", &format!("/v1/members/n2/{action}"), "").await.expect(200)
    };
    for path in ["/sticky", "/carts"] {
        let moving_epoch = epoch_on(&cluster, 1, path, &moving).await;
        let staying_epoch = epoch_on(&cluster, 2, path, &staying).await;
        let fence = last_header(&cluster.apps[2], "ringway-fence");
        assert_eq!(fence.is_some(), path == "/carts");

        change_n2("drain").await;
        let away_epoch = epoch_on(&cluster, 2, path, &moving).await;
        change_n2("undrain").await;
        let back_epoch = epoch_on(&cluster, 1, path, &moving).await;
        assert!(away_epoch != moving_epoch && back_epoch != moving_epoch && back_epoch != away_epoch);
        assert_eq!(epoch_on(&cluster, 2, path, &staying).await, staying_epoch);
        assert_eq!(last_header(&cluster.apps[2], "ringway-fence"), fence);
        if let Some(fence) = fence {
            let save = json!({ "state": 1, "version": 0, "fence": fence.parse::<u64>().unwrap() });
            cluster.nodes[0].send("PUT", &format!("/v1/actors/carts/{staying}"), save).await.expect(200);
        }
    }
}

#[tokio::test]
async fn a_stand_in_says_so_and_the_owner_changes_only_that_keys_epoch() {
    // The owner stays in the ring while its app is down.
    let mut cluster = Cluster::configured(3, "app.health_failures = 100").await;
    let [key, other_key] = cluster.keys_of(&["n2", "n3"], 2).await.try_into().unwrap();
    let (before, other_before) =
        (epoch_on(&cluster, 1, "/", &key).await, epoch_on(&cluster, 1, "/", &other_key).await);
    cluster.apps[1].kill().await;
    let mut epochs = vec![before.clone()];
    for node in [0, 2] {
        assert_eq!(cluster.nodes[node].post("/").key(&key).await.owner(), "n3");
        assert_eq!(last_header(&cluster.apps[2], "ringway-stand-in").unwrap(), "true");
        let epoch = last_header(&cluster.apps[2], "ringway-epoch").unwrap();
        assert!(!epochs.contains(&epoch));
        epochs.push(epoch);
    }
    cluster.apps[1].revive();
    until("the owner has heard of the stand-in", async || epoch_on(&cluster, 1, "/", &key).await != before)
        .await;
    assert_eq!(epoch_on(&cluster, 1, "/", &other_key).await, other_before);
}

#[tokio::test]
async fn concurrent_requests_take_no_turn_and_hold_a_moving_key_only_briefly() {
    let cluster = Cluster::with_store(3, &format!("{CARTS}{READS}")).await;
    let (node, mut requests) = (&cluster.nodes[0], by_hand(&cluster));
    let key = cluster.key_of(&["n2", "n3"]).await;
    let (turn_path, read_path) = (format!("/carts/{key}"), format!("/reads/{key}"));
    let turn = tokio::spawn(node.post(&turn_path).into_future());
    let (turn_seen, end_turn) = requests.recv().await.unwrap();
    let [short, endless] = [(); 2].map(|()| tokio::spawn(node.post(&read_path).into_future()));
    let ((first, end_first), (second, _never)) =
        (requests.recv().await.unwrap(), requests.recv().await.unwrap());
    assert_eq!([fence(&first), fence(&second)], [fence(&turn_seen); 2]);
    end_turn.cancel();
    turn.await.unwrap().expect(200);

    order(node, "n2", "drain");
    node.await_ring(&["n1", "n3"]).await;
    end_first.cancel();
    let mut statuses = [short.await.unwrap().status, endless.await.unwrap().status];
    statuses.sort();
    assert_eq!(statuses, [200, 502]);
    let (answer, later) = tokio::join!(node.post(&turn_path), async {
        let (seen, end) = requests.recv().await.unwrap();
        end.cancel();
        seen
    });
    assert!(answer.owner() == "n3" && fence(&later) > fence(&first));
}

#[tokio::test]
async fn an_actors_sockets_share_its_owner_and_are_closed_between_frames_when_it_moves() {
    let cluster = Cluster::with_store(3, &format!("{CARTS}{SOCKETS}")).await;
    let (moving, staying) = (cluster.key_of(&["n2", "n3"]).await, cluster.key_of(&["n3"]).await);
    let mut kept = websocket(&cluster.nodes[0], &staying).await;
    let mut sockets =
        [websocket(&cluster.nodes[0], &moving).await, websocket(&cluster.nodes[1], &moving).await];
    let socket_fence = last_header(&cluster.apps[1], "ringway-fence");
    assert_eq!(cluster.nodes[2].post(&format!("/carts/{moving}")).await.owner(), "n2");
    assert_eq!(last_header(&cluster.apps[1], "ringway-fence"), socket_fence);

    // The key moves while large messages are flowing through one of its sockets.
    let (mut output, mut input) = websocket(&cluster.nodes[2], &moving).await.split();
    let message = Message::binary(vec![7; 300_000]);
    let sent = message.clone();
    tokio::spawn(async move { while output.send(sent.clone()).await.is_ok() {} });
    let reading = async {
        loop {
            match soon("a frame", input.next()).await.unwrap().unwrap() {
                Message::Close(close) => return u16::from(close.unwrap().code),
                echo => assert!(echo == message),
            }
        }
    };
    let (code, _) = tokio::join!(reading, cluster.nodes[0].call("POST", "/v1/members/n2/drain", ""));
    assert_eq!(code, 1012);
    for socket in &mut sockets {
        assert!(is_told_to_reconnect(socket).await);
    }
    assert!(echoes(&mut kept).await);
    websocket(&cluster.nodes[0], &moving).await;
    assert!(last_header(&cluster.apps[2], "ringway-fence") > socket_fence);
}

#[tokio::test]
async fn a_broadcast_reaches_each_healthy_app_once_and_reports_every_member() {
    let cluster = Cluster::configured(3, "routes.open = { path = '/open' }").await;
    let node = &cluster.nodes[0];
    cluster.apps[1].set_status(503);
    cluster.apps[2].kill().await;
    node.await_ring(&["n1", "n2"]).await;
    let broadcast =
        |path| node.send("POST", "/v1/broadcast", json!({ "path": path, "data": { "product": 17 } }));
    let members = broadcast("/internal/clear").await.expect(200).json()["members"].take();
    assert_eq!(members[0], json!({ "name": "n1", "status": 200 }));
    assert_eq!(members[1], json!({ "name": "n2", "status": 503 }));
    assert_eq!((&members[2]["name"], &members[2]["outcome"]), (&json!("n3"), &json!("not_sent")));
    for app in &cluster.apps[..2] {
        let [seen] = app.seen().try_into().unwrap();
        assert!(seen.uri == "/internal/clear" && seen.headers["ringway-source"] == "broadcast");
        assert_eq!(seen.headers["host"], app.url().trim_start_matches("http://"));
    }
    for path in ["/open", "/elsewhere", "internal"] {
        broadcast(path).await.problem(400, "bad_request");
    }
}
