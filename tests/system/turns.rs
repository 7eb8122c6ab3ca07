//! A turn is one transaction.

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::actors::fence;
use crate::queues::{QUEUE, declare, publish_many};
use crate::support::app::{App, Seen};
use crate::support::http::{Answer, Call, read_through};
use crate::support::{Cluster, Launch, Node, soon, until};

const CARTS: &str = "[routes.carts]\npath = '/carts/{id}'\nkey = 'path:id'\nmode = 'actor'\nactor = 'cart'\n";
const KEYED: &str = "idempotency = { caller = 'none', required = true }\ndedupes = true\n";

/// The turns that reach the apps, each of which lasts until the test answers it.
struct Turns(mpsc::UnboundedReceiver<Turn>);

struct Turn {
    seen: Seen,
    answer: oneshot::Sender<(u16, String)>,
}

impl Turns {
    fn of(cluster: &Cluster) -> Self {
        let (sender, turns) = mpsc::unbounded_channel();
        cluster.play(move |_, seen| {
            let (answer, answered) = oneshot::channel();
            let _ = sender.send(Turn { seen, answer });
            async { answered.await.unwrap_or((500, String::new())) }
        });
        Self(turns)
    }

    async fn next(&mut self) -> Turn {
        soon("a turn", self.0.recv()).await.unwrap()
    }

    async fn begin(&mut self, call: Call) -> (JoinHandle<Answer>, Turn) {
        (tokio::spawn(call.into_future()), self.next().await)
    }
}

impl Turn {
    fn id(&self) -> &str {
        self.seen.header("ringway-turn")
    }

    fn save(&self, node: &Node, key: &str, state: impl Into<Value>, send: Value) -> Call {
        let save = json!({ "state": state.into(), "turn": self.id(), "send": send });
        node.send("PUT", &format!("/v1/actors/cart/{key}"), save)
    }

    async fn read(&self, node: &Node, key: &str) -> Value {
        node.ask(&format!("/v1/actors/cart/{key}?turn={}", self.id())).await["state"].take()
    }

    fn end(self, status: u16, body: impl ToString) -> u64 {
        self.answer.send((status, body.to_string())).unwrap();
        fence(&self.seen)
    }
}

async fn state_of(node: &Node, key: &str) -> Value {
    node.ask(&format!("/v1/actors/cart/{key}")).await["state"].take()
}

fn event(queue: &str, data: u64) -> Value {
    json!([{ "queue": queue, "key": "k", "data": data }])
}

#[tokio::test]
async fn a_held_save_is_seen_only_by_its_turn_until_a_successful_reply_commits_it() {
    let cluster = Cluster::with_store(2, CARTS).await;
    let ([owner, other], mut turns) = ([&cluster.nodes[0], &cluster.nodes[1]], Turns::of(&cluster));
    let key = &cluster.key_of(&["n1"]).await;
    owner.declare_paused("out").await;
    let (caller, turn) = turns.begin(other.post(&format!("/carts/{key}"))).await;
    assert!(
        turn.seen
            .head
            .headers
            .keys()
            .all(|name| !["ringway-claim", "ringway-mailbox"].contains(&name.as_str()))
    );
    turn.save(other, key, 0, json!([])).await.problem(409, "stale");
    turn.save(owner, "another", 0, json!([])).await.problem(409, "stale");
    turn.save(owner, key, 1, event("out", 1)).await.expect(200);
    turn.save(owner, key, 2, event("out", 2)).await.expect(200);
    assert_eq!((turn.read(owner, key).await, state_of(owner, key).await), (json!(2), Value::Null));
    assert_eq!(owner.ask("/v1/queues/out").await["depth"], 0);

    let late_save = turn.save(owner, key, 3, json!([]));
    let first_fence = turn.end(303, "");
    caller.await.unwrap().expect(303);
    assert_eq!(
        (state_of(other, key).await, &owner.ask("/v1/queues/out").await["depth"]),
        (json!(2), &json!(2))
    );
    late_save.await.problem(409, "stale");

    // A failure with no save leaves the fence alone. A discarded save raises it.
    let mut fences = Vec::new();
    for saves in [false, true, false] {
        let (caller, turn) = turns.begin(other.post(&format!("/carts/{key}"))).await;
        if saves {
            turn.save(owner, key, 4, event("out", 4)).await.expect(200);
        }
        fences.push(turn.end(422, ""));
        caller.await.unwrap().expect(422);
    }
    assert!(fences[..2] == [first_fence; 2] && fences[2] > first_fence, "{fences:?}");
    assert_eq!(
        (state_of(owner, key).await, &owner.ask("/v1/queues/out").await["depth"]),
        (json!(2), &json!(2))
    );
}

#[tokio::test]
async fn a_save_needs_a_turn_or_both_a_version_and_a_fence() {
    let cluster = Cluster::with_store(1, CARTS).await;
    for mut save in [json!({}), json!({ "version": 0 }), json!({ "turn": "1", "fence": 1 })] {
        save["state"] = 1.into();
        let problem =
            cluster.nodes[0].send("PUT", "/v1/actors/cart/a", save).await.problem(400, "bad_request");
        assert!(problem["detail"].as_str().unwrap().contains("either `turn` alone"));
    }
}

#[tokio::test]
async fn a_refused_commit_replaces_the_apps_reply_and_an_outside_write_is_never_overwritten() {
    let cluster = Cluster::with_store(2, CARTS).await;
    let ([owner, other], mut turns) = ([&cluster.nodes[0], &cluster.nodes[1]], Turns::of(&cluster));
    let key = &cluster.key_of(&["n1"]).await;
    let path = format!("/carts/{key}");
    let (caller, turn) = turns.begin(other.post(&path)).await;
    turn.save(owner, key, 1, event("missing", 1)).await.expect(200);
    turn.end(200, "");
    let problem = caller.await.unwrap().problem(503, "not_committed");
    assert!(problem["detail"].as_str().unwrap().contains("missing"), "{problem}");

    let (caller, turn) = turns.begin(other.post(&path)).await;
    assert_eq!(turn.read(owner, key).await, Value::Null);
    let outside = json!({ "state": "outside", "version": 0, "fence": fence(&turn.seen) });
    other.send("PUT", &format!("/v1/actors/cart/{key}"), outside).await.expect(200);
    turn.save(owner, key, 2, json!([])).await.expect(200);
    turn.end(200, "");
    caller.await.unwrap().problem(503, "not_committed");
    assert_eq!(state_of(owner, key).await, "outside");
}

#[tokio::test]
async fn the_owner_reads_without_the_store_and_still_sees_every_other_nodes_write() {
    let cluster = Cluster::with_store(3, CARTS).await;
    let [leader, owner, other] = cluster.await_store_leader().await.map(|index| &cluster.nodes[index]);
    let mut turns = Turns::of(&cluster);
    let keys = cluster.keys_of(&[&owner.name], 2).await;
    for key in &keys {
        let (caller, turn) = turns.begin(owner.post(&format!("/carts/{key}"))).await;
        turn.save(owner, key, 1, json!([])).await.expect(200);
        turn.end(200, "");
        caller.await.unwrap().expect(200);
    }
    other.call("DELETE", &format!("/v1/actors/cart/{}", keys[0]), "").await.expect(204);
    assert_eq!(state_of(owner, &keys[0]).await, Value::Null);
    [leader, other].iter().for_each(|node| node.signal(Signal::SIGSTOP));
    assert_eq!(state_of(owner, &keys[1]).await, 1);
    let read = || owner.call("GET", &format!("/v1/actors/cart/{}", keys[1]), "");
    until("the cache has lapsed with the lease", async || read().await.status == 503).await;
}

#[tokio::test]
async fn a_keyed_turn_stores_its_reply_with_its_save_even_if_the_entry_node_dies() {
    let mut cluster = Cluster::with_store(3, &format!("{CARTS}{KEYED}")).await;
    let mut turns = Turns::of(&cluster);
    let key = &cluster.key_of(&["n1"]).await;
    let call = |node: &Node| node.post(&format!("/carts/{key}")).header("idempotency-key", "pay");
    let caller = tokio::spawn(call(&cluster.nodes[1]).open());
    let turn = turns.next().await;
    turn.save(&cluster.nodes[0], key, "paid", json!([])).await.expect(200);
    cluster.nodes[1].kill().await;
    assert!(caller.await.unwrap().is_err());

    // Once the dead node's session has expired, a repeat may claim the key again. It waits behind the first turn.
    let (owner, other) = (&cluster.nodes[0], &cluster.nodes[2]);
    let lookup = "/v1/idempotency/carts/pay";
    other.await_value(lookup, "/records/0/state", "unknown").await;
    let repeat = tokio::spawn(call(other).into_future());
    other.await_value(lookup, "/records/0/state", "running").await;
    turn.end(201, "first");
    let second = turns.next().await;
    second.save(owner, key, "paid twice", json!([])).await.expect(200);
    second.end(201, "second");

    for answer in [repeat.await.unwrap(), call(owner).await] {
        assert_eq!((answer.text().as_str(), answer.header("idempotent-replayed")), ("first", "true"));
        assert_eq!((answer.status, answer.header("ringway-committed")), (201, ""));
    }
    assert_eq!(state_of(other, key).await, "paid");
}

#[tokio::test]
async fn a_batch_is_acknowledged_with_its_save_or_not_at_all() {
    let cluster = Cluster::with_store(1, CARTS).await;
    let (node, mut turns) = (&cluster.nodes[0], Turns::of(&cluster));
    declare(node, json!({ "actor": "cart", "max_attempts": 2 })).await;
    publish_many(node, 5, 1).await;
    let is_done = async {
        node.await_value(QUEUE, "/dead_letters", 1).await;
        node.await_value(QUEUE, "/in_flight", 0).await
    };
    // The app appends each event to the state, up to the event 3, which it names as failed.
    let app = async {
        loop {
            let turn = turns.next().await;
            let mut taken = turn.read(node, "key-0").await.as_array().cloned().unwrap_or_default();
            let events = turn.seen.json()["events"].as_array().unwrap().clone();
            taken.extend(events.iter().map(|event| event["data"].clone()).take_while(|data| data != 3));
            turn.save(node, "key-0", taken, json!([])).await.expect(200);
            let failed =
                events.iter().filter(|event| event["data"] == 3).map(|event| json!({ "id": event["id"] }));
            turn.end(200, json!({ "failed": Vec::from_iter(failed) }));
        }
    };
    tokio::select! { _ = is_done => {}, () = app => {} }
    let taken = state_of(node, "key-0").await;
    assert!(taken == json!([0, 1, 2]) || taken == json!([0, 1, 2, 4]), "{taken}");
}

#[tokio::test]
async fn a_batch_that_has_timed_out_commits_nothing() {
    let cluster = Cluster::with_store(1, CARTS).await;
    let (node, mut turns) = (&cluster.nodes[0], Turns::of(&cluster));
    declare(node, json!({ "actor": "cart", "timeout": "1s" })).await;
    publish_many(node, 1, 1).await;
    let slow = turns.next().await;
    slow.save(node, "key-0", "late", json!([])).await.expect(200);
    until("the batch has failed", async || node.ask(QUEUE).await["last_error"].is_string()).await;
    slow.end(200, "");
    let again = turns.next().await;
    assert_eq!(again.read(node, "key-0").await, Value::Null);
    again.save(node, "key-0", "once", json!([])).await.expect(200);
    again.end(200, "");
    node.await_value(QUEUE, "/totals/delivered", 1).await;
    assert_eq!(state_of(node, "key-0").await, "once");
}

#[tokio::test]
async fn a_streamed_reply_commits_at_its_headers_and_a_short_grpc_reply_at_its_status() {
    let (app, mut requests) = App::by_hand().await;
    let launch = Launch::named("n1").flag("--app", app.url()).with_disk().flag("--expect", 1);
    let node = launch.config(CARTS).start().await;
    node.await_value("/v1/cluster", "/store/available", true).await;
    let grpc = |status| {
        format!("Content-Type: application/grpc\r\n\r\n1\r\na\r\n0\r\ngrpc-status: {status}\r\n\r\n")
    };
    let replies = [
        ("open", "\r\n1\r\na\r\n".into(), json!(1)),
        ("ok", grpc(0), json!(1)),
        ("error", grpc(9), Value::Null),
    ];
    for (key, rest, stored) in replies {
        let caller = tokio::spawn(node.post(&format!("/carts/{key}")).open());
        let (mut wire, head) = requests.next().await;
        let turn = head
            .lines()
            .find_map(|line| line.to_lowercase().strip_prefix("ringway-turn: ").map(String::from));
        let save =
            || node.send("PUT", &format!("/v1/actors/cart/{key}"), json!({ "state": 1, "turn": turn }));
        save().await.expect(200);
        wire.write(format!("HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n{rest}"))
            .await;
        let mut reply = caller.await.unwrap().unwrap();
        assert_eq!(state_of(&node, key).await, stored);
        read_through(reply.body_mut(), "a").await;
        save().await.problem(409, "stale");
    }
}
