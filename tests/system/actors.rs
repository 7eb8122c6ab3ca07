//! Turns, mailboxes and actors' state.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use porcupine_rs::{Model, Operation, check_operations};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::queues::{declare, publish};
use crate::support::app::{App, Seen};
use crate::support::http::{Wire, get};
use crate::support::{Cluster, Inbox, Latch, Launch, Node, ok, soon, until};

pub const CARTS: &str =
    "routes.carts = { path = '/carts/{id}', key = 'path:id', mode = 'actor', actor = 'cart' }\n";

/// Each request that reaches an app, with the latch that ends it.
pub fn by_hand(cluster: &Cluster) -> mpsc::UnboundedReceiver<(Seen, Latch)> {
    let (sender, turns) = mpsc::unbounded_channel();
    cluster.play(move |_, seen| {
        let latch = Latch::new();
        sender.send((seen, latch.clone())).unwrap();
        async move {
            latch.cancelled().await;
            ok()
        }
    });
    turns
}

pub fn fence(seen: &Seen) -> u64 {
    seen.header("ringway-fence").parse().unwrap()
}

/// Sends a drain or an undrain without waiting for its answer, which a running turn would delay.
pub fn order(node: &Node, member: &str, action: &str) {
    tokio::spawn(node.call("POST", &format!("/v1/members/{member}/{action}"), "").into_future());
}

/// Asks for turns of an idle key until `owner` gives one.
async fn until_moved(
    node: &Node,
    turns: &mut mpsc::UnboundedReceiver<(Seen, Latch)>,
    key: &str,
    owner: &str,
) {
    until("the key has moved", async || {
        let path = format!("/carts/{key}");
        let (answer, ()) = tokio::join!(node.post(&path), async { turns.recv().await.unwrap().1.cancel() });
        answer.expect(200).owner() == owner
    })
    .await;
}

#[tokio::test]
async fn a_turn_outlasts_its_caller_a_full_mailbox_refuses_and_other_keys_go_on() {
    let cluster = Cluster::with_store(1, &format!("{CARTS}actors.mailbox_size = 1")).await;
    let (node, mut turns) = (&cluster.nodes[0], by_hand(&cluster));
    let request = |path: &str| Wire::send(node.gateway, format!("POST {path} HTTP/1.1\r\nHost: a\r\n\r\n"));
    let caller = request("/carts/7").await;
    let (first, end_first) = soon("a turn", turns.recv()).await.unwrap();
    drop(caller);

    let cycle = node.post("/carts/7").header("ringway-chain", first.header("ringway-chain"));
    cycle.await.problem(508, "loop");
    // One of the two takes the only place, and its caller then goes away.
    let (mut one, mut other) = (request("/CARTS/%37;x/gone").await, request("//carts/./7/gone").await);
    let refusal = tokio::select! { head = one.read_head() => head, head = other.read_head() => head };
    assert!(refusal.starts_with("HTTP/1.1 429") && refusal.contains("retry-after"), "{refusal}");
    drop((one, other));
    until("the callers have gone", async || node.metric("gateway_connections").await == 0.0).await;

    let _next = request("/carts/7/next").await;
    let _another = request("/carts/007").await;
    assert_eq!(turns.recv().await.unwrap().0.path(), "/carts/007");
    end_first.cancel();
    assert_eq!(turns.recv().await.unwrap().0.path(), "/carts/7/next");
}

#[tokio::test]
async fn a_stuck_turn_ends_at_the_limit_and_the_next_has_a_higher_fence() {
    let cluster = Cluster::with_store(1, &format!("{CARTS}actors.turn_limit = '3s'")).await;
    let (node, mut turns) = (&cluster.nodes[0], by_hand(&cluster));
    node.post("/carts/a").await.problem(504, "timeout");
    let next = tokio::spawn(node.post("/carts/a").into_future());
    let ((stuck, _), (later, end)) = (turns.recv().await.unwrap(), turns.recv().await.unwrap());
    assert!(fence(&later) > fence(&stuck));
    let save = |seen| {
        node.send("PUT", "/v1/actors/cart/a", json!({ "state": 0, "version": 0, "fence": fence(seen) }))
    };
    save(&later).await.expect(200);
    node.call("DELETE", "/v1/actors/cart/a", "").await.expect(204);
    save(&stuck).await.problem(409, "stale");
    end.cancel();
    next.await.unwrap().expect(200);
    until("idle actors are forgotten", async || node.metric("mailboxes{}").await == 0.0).await;
}

#[tokio::test]
async fn a_turn_whose_connection_breaks_may_go_on_so_the_next_has_a_higher_fence() {
    let mut cluster = Cluster::with_store(1, CARTS).await;
    let mut turns = by_hand(&cluster);
    let broken = tokio::spawn(cluster.nodes[0].post("/carts/a").into_future());
    let (first, _still_running) = turns.recv().await.unwrap();
    cluster.apps[0].kill().await;
    cluster.apps[0].revive();
    broken.await.unwrap().problem(502, "connection_lost");
    tokio::spawn(cluster.nodes[0].post("/carts/a").into_future());
    assert!(fence(&turns.recv().await.unwrap().0) > fence(&first));
}

#[tokio::test]
async fn waiting_requests_follow_a_drained_key_and_its_old_fence_goes_stale() {
    let cluster = Cluster::with_store(3, CARTS).await;
    let (node, mut turns) = (&cluster.nodes[0], by_hand(&cluster));
    let [key, idle_key] = cluster.keys_of(&["n2", "n3"], 2).await.try_into().unwrap();
    let (path, state) = (format!("/carts/{key}"), format!("/v1/actors/cart/{key}"));
    let calls: JoinSet<_> = (0..4).map(|_| node.post(&path).into_future()).collect();
    let (old, end) = turns.recv().await.unwrap();
    let draining = node.call("POST", "/v1/members/n2/drain", "").await.expect(202).json();
    assert_eq!(draining["unfinished"], json!({ "keys": 0, "requests": 1, "batches": 0 }));
    let save = |version, seen| {
        node.send("PUT", &state, json!({ "state": 1, "version": version, "fence": fence(seen) }))
    };
    save(0, &old).await.expect(200);
    until_moved(node, &mut turns, &idle_key, "n3").await;

    end.cancel();
    let mut latest = 0;
    for _ in 0..3 {
        let (seen, end) = turns.recv().await.unwrap();
        latest = fence(&seen);
        end.cancel();
    }
    assert!(calls.join_all().await.into_iter().all(|answer| answer.status == 200) && latest > fence(&old));
    save(1, &old).await.problem(409, "stale");
    node.call("POST", "/v1/members/n2/drain", "").await.expect(200);
}

#[tokio::test]
async fn requests_that_follow_a_key_in_both_directions_do_not_wait_for_each_other() {
    let cluster = Cluster::with_store(2, &format!("{CARTS}actors.mailbox_size = 1")).await;
    let ([n1, n2], mut turns) = ([&cluster.nodes[0], &cluster.nodes[1]], by_hand(&cluster));
    let [key, idle_key] = cluster.keys_of(&["n1"], 2).await.try_into().unwrap();
    // The refusal of the third shows that the other two are in the mailbox.
    let fill = async |node: &Node| {
        let mut calls: JoinSet<_> =
            (0..3).map(|_| node.post(&format!("/carts/{key}")).into_future()).collect();
        calls.join_next().await.unwrap().unwrap().expect(429);
        calls
    };
    let on_n1 = fill(n1).await;
    let (_, mut end) = turns.recv().await.unwrap();
    order(n1, "n1", "drain");
    until_moved(n2, &mut turns, &idle_key, "n2").await;
    let on_n2 = fill(n2).await;
    for (action, owner) in [("undrain", "n1"), ("drain", "n2")] {
        order(n1, "n1", action);
        until_moved(n2, &mut turns, &idle_key, owner).await;
    }
    for _ in 0..3 {
        end.cancel();
        end = soon("a turn", turns.recv()).await.unwrap().1;
    }
    end.cancel();
    assert!(
        [on_n1.join_all().await, on_n2.join_all().await].iter().flatten().all(|answer| answer.status == 200)
    );
}

#[tokio::test]
async fn a_request_that_follows_its_key_finds_room_in_a_full_mailbox() {
    let cluster = Cluster::with_store(2, &format!("{CARTS}actors.mailbox_size = 3")).await;
    let ([old, new], mut turns) = ([&cluster.nodes[0], &cluster.nodes[1]], by_hand(&cluster));
    let [key, idle_key] = cluster.keys_of(&["n1"], 2).await.try_into().unwrap();
    // One more than fits, so that the refusal shows that the others wait.
    let fill = async |node: &Node, name: &str, count| {
        let mut calls: JoinSet<_> =
            (0..count).map(|_| node.post(&format!("/carts/{key}/{name}")).into_future()).collect();
        calls.join_next().await.unwrap().unwrap().expect(429);
        calls
    };
    let early = fill(old, "early", 5).await;
    let (_, mut end) = turns.recv().await.unwrap();
    order(old, "n1", "drain");
    until_moved(new, &mut turns, &idle_key, "n2").await;
    let late = fill(new, "late", 5).await;
    for _ in 0..7 {
        end.cancel();
        end = soon("a turn", turns.recv()).await.unwrap().1;
    }
    end.cancel();
    assert!(
        [early.join_all().await, late.join_all().await].iter().flatten().all(|answer| answer.status == 200)
    );
}

#[tokio::test]
async fn a_save_and_its_sends_happen_together_and_a_queue_takes_turns_with_requests() {
    let cluster = Cluster::with_store(1, CARTS).await;
    let (node, mut turns, state) = (&cluster.nodes[0], by_hand(&cluster), "/v1/actors/cart/a%2Fb");
    declare(node, json!({ "actor": "cart" })).await;
    let _caller = tokio::spawn(node.post("/carts/a").into_future());
    let (turn, end) = turns.recv().await.unwrap();
    let save = |version: u64, queue: &str| {
        let send = json!([{ "queue": "q", "key": "a", "data": version }, { "queue": queue, "key": "a", "data": 9, "delay": "1h" }]);
        node.send(
            "PUT",
            state,
            json!({ "state": { "n": version }, "version": version, "fence": fence(&turn), "send": send }),
        )
    };
    assert_eq!(node.ask(state).await, json!({ "state": null, "version": 0, "fence": 0 }));
    save(0, "missing").await.problem(404, "not_found");
    save(1, "q").await.problem(409, "stale");
    assert_eq!(save(0, "q").await.expect(200).json()["version"], 1);
    node.send("PUT", state, json!({ "state": 0, "version": 1, "fence": 1_u64 << 52 }))
        .await
        .problem(409, "stale");
    assert_eq!(node.ask("/v1/queues/q").await["totals"]["published"], 2);

    publish(node, "b", "passes").await;
    assert_eq!(turns.recv().await.unwrap().0.json()["events"][0]["data"], "passes");
    end.cancel();
    assert_eq!(turns.recv().await.unwrap().0.json()["events"][0]["data"], 0);

    assert_eq!(node.cli("actor list cart").await.unwrap(), "a/b\n");
    node.cli("actor delete cart a/b").await.unwrap();
    assert_eq!(save(0, "q").await.expect(200).json()["version"], 2, "no version comes twice");
}

#[tokio::test]
async fn a_keyed_request_whose_caller_goes_while_it_waits_never_runs_and_frees_its_key() {
    let cluster = Cluster::with_store(2, &CARTS.replace(" }\n", ", idempotency.caller = 'none' }")).await;
    let (mut turns, path) = (by_hand(&cluster), format!("/carts/{}", cluster.key_of(&["n1"]).await));
    // Through the owner, and then through another node.
    for node in &cluster.nodes {
        let record = |key| format!("/v1/idempotency/carts/{}-{key}", node.name);
        let request = |key| {
            let head = format!(
                "POST {path}/{key} HTTP/1.1\r\nHost: a\r\nIdempotency-Key: {}-{key}\r\n\r\n",
                node.name
            );
            Wire::send(node.gateway, head)
        };
        let running = request("runs").await;
        let (_, end) = soon("a turn", turns.recv()).await.unwrap();
        let waiting = request("waits").await;
        node.await_value(&record("waits"), "/records/0/state", "running").await;
        drop((running, waiting));
        node.await_value(&record("waits"), "/code", "not_found").await;

        let _next = request("next").await;
        end.cancel();
        let (next, end) = turns.recv().await.unwrap();
        assert_eq!(next.path(), format!("{path}/next"));
        end.cancel();
        node.await_value(&record("runs"), "/records/0/status", 200).await;
    }
}

#[tokio::test]
async fn a_keyed_request_that_has_run_is_retried_though_its_caller_goes() {
    let route = CARTS.replace(" }\n", ", dedupes = true, idempotency.caller = 'none' }");
    let (cluster, gone) = (Cluster::with_store(1, &route).await, Latch::new());
    let (node, (arrived, mut arrivals), has_gone) =
        (&cluster.nodes[0], mpsc::unbounded_channel(), gone.clone());
    cluster.play(move |_, _| {
        let (gone, is_retry) = (has_gone.clone(), has_gone.is_cancelled());
        arrived.send(()).unwrap();
        async move {
            gone.cancelled().await;
            if is_retry { ok() } else { (503, String::new()) }
        }
    });
    let caller =
        Wire::send(node.gateway, "POST /carts/7 HTTP/1.1\r\nHost: a\r\nIdempotency-Key: k\r\n\r\n").await;
    soon("the first attempt", arrivals.recv()).await;
    drop(caller);
    node.await_value("/v1/idempotency/carts/k", "/records/0/state", "running").await;
    gone.cancel();
    node.await_value("/v1/idempotency/carts/k", "/records/0/status", 200).await;
}

#[tokio::test]
async fn requests_that_wait_for_a_hot_key_on_another_node_take_no_place_from_other_keys() {
    let cluster =
        Cluster::with_store(2, &format!("{CARTS}actors.mailbox_size = 4\noverload.max_in_flight = 2")).await;
    let (front, mut turns) = (&cluster.nodes[1], by_hand(&cluster));
    let [hot, cold] = cluster.keys_of(&["n1"], 2).await.try_into().unwrap();
    let mut calls: JoinSet<_> = (0..6).map(|_| front.post(&format!("/carts/{hot}")).into_future()).collect();
    calls.join_next().await.unwrap().unwrap().problem(429, "mailbox_full");
    let _running = turns.recv().await.unwrap();
    let end_turn = async { soon("a turn", turns.recv()).await.unwrap().1.cancel() };
    tokio::join!(front.post(&format!("/carts/{cold}")), end_turn).0.expect(200);
}

#[tokio::test]
async fn two_turns_that_call_each_other_get_508() {
    let cluster = Cluster::with_store(1, CARTS).await;
    let (node, mut turns) = (&cluster.nodes[0], by_hand(&cluster));
    let _callers = ["/carts/a", "/carts/b"].map(|path| tokio::spawn(node.post(path).into_future()));
    let ((one, _), (other, _)) = (turns.recv().await.unwrap(), turns.recv().await.unwrap());
    let call =
        |from: &Seen, to: &Seen| node.post(to.path()).header("ringway-chain", from.header("ringway-chain"));
    for answer in <[_; 2]>::from(tokio::join!(call(&one, &other), call(&other, &one))) {
        assert_eq!(answer.problem(508, "loop")["outcome"], "not_sent");
    }
}

#[tokio::test]
async fn a_save_with_a_roles_fence_shuts_out_no_later_turn() {
    let cluster = Cluster::with_store(1, CARTS).await;
    let (node, app) = (&cluster.nodes[0], &cluster.apps[0]);
    let next_fence = async || -> u64 {
        node.post("/carts/a").await.expect(200);
        app.last_seen().headers["ringway-fence"].to_str().unwrap().parse().unwrap()
    };
    let save = |version: u64, fence: u64| {
        node.send("PUT", "/v1/actors/cart/a", json!({ "state": 0, "version": version, "fence": fence }))
    };
    let before = next_fence().await;
    let of_role = node.call("POST", "/v1/roles/primary/resign", "").await.json()["fence"].as_u64().unwrap();
    assert!(of_role > before);
    save(0, of_role).await.expect(200);
    until("turns have a higher fence", async || next_fence().await > of_role).await;
    save(1, next_fence().await).await.expect(200);
}

#[tokio::test]
async fn an_actor_takes_its_messages_again_from_the_beginning() {
    let cluster = Cluster::with_store(1, CARTS).await;
    let (node, inbox) = (&cluster.nodes[0], Inbox::of(&cluster));
    declare(node, json!({ "actor": "cart", "retain": "1h" })).await;
    for (key, data) in [("a", 1), ("b", 2), ("a", 3), ("a", 4)] {
        publish(node, key, data).await;
    }
    node.await_value("/v1/queues/q", "/retained", 4).await;
    node.cli("queue replay q --key a").await.unwrap();
    assert!(inbox.await_count(7).await[4..].iter().map(|event| event["data"].clone()).eq([1, 3, 4]));
    assert!(cluster.apps[0].seen().iter().all(|seen| seen.headers.contains_key("ringway-fence")));
    inbox.check();
}

#[tokio::test]
async fn without_a_majority_actors_answer_503() {
    let mut cluster = Cluster::with_store(3, CARTS).await;
    let path = format!("/carts/{}", cluster.key_of(&["n1"]).await);
    cluster.nodes[0].post(&path).await.expect(200);
    for node in &mut cluster.nodes[1..] {
        node.kill().await;
    }
    cluster.nodes[0].await_value("/v1/cluster", "/store/available", false).await;
    assert_eq!(cluster.nodes[0].post(&path).await.problem(503, "store_unavailable")["outcome"], "not_sent");
}

/// A counter. An increment whose outcome is unknown has no result.
#[derive(Clone, Debug)]
struct Counter;

impl Model for Counter {
    type State = u64;
    type Op = Option<u64>;
    type Metadata = ();

    fn init() -> u64 {
        0
    }

    fn step(count: &u64, result: &Option<u64>) -> (bool, u64) {
        (result.is_none_or(|result| result == count + 1), count + 1)
    }
}

/// Reads, waits and writes, with no lock. Its database checks only the fence.
async fn increment(database: Arc<Mutex<HashMap<String, (u64, u64)>>>, seen: Seen) -> (u16, String) {
    let read = {
        let mut database = database.lock().unwrap();
        let (count, highest) = database.entry(seen.path().into()).or_default();
        *highest = fence(&seen).max(*highest);
        *count
    };
    tokio::time::sleep(Duration::from_millis(2)).await;
    let mut database = database.lock().unwrap();
    let (count, highest) = database.get_mut(seen.path()).unwrap();
    if *highest > fence(&seen) {
        return (409, "{}".into());
    }
    *count = read + 1;
    (200, count.to_string())
}

#[tokio::test]
async fn counters_are_linearizable_through_a_join_a_freeze_a_partition_and_a_kill() {
    let (mut cluster, network) = Cluster::behind_relays(3, CARTS).await;
    let (database, histories) =
        (Arc::default(), Arc::new(Mutex::new(vec![Vec::<Operation<Counter>>::new(); 10])));
    let script = move |seen| increment(Arc::clone(&database), seen);
    cluster.apps.iter().for_each(|app| app.play(script.clone()));
    let refusals = Arc::new(Mutex::new(Vec::new()));
    let (start, stop, mut callers) = (Instant::now(), Latch::new(), JoinSet::new());
    for (gateway, key) in cluster.nodes.iter().flat_map(|node| (0..10).map(|key| (node.gateway, key))) {
        let (histories, stop, now) =
            (histories.clone(), stop.clone(), move || start.elapsed().as_micros() as i64);
        let refusals = refusals.clone();
        callers.spawn(async move {
            while !stop.is_cancelled() && tokio::net::TcpStream::connect(gateway).await.is_ok() {
                let call_time = now();
                let answer = get(gateway, &format!("/carts/{key}"))
                    .method("POST")
                    .within(Duration::from_secs(30))
                    .await;
                let (return_time, op) = match answer.as_ref().map(|answer| (answer.status, answer.json())) {
                    Some((200, count)) => (now(), count.as_u64()),
                    // A refused request changed nothing, so it is no part of the history.
                    Some((status, problem)) if status == 409 || problem["outcome"] == "not_sent" => {
                        refusals.lock().unwrap().push(problem);
                        continue;
                    }
                    _ => (i64::MAX, None),
                };
                histories.lock().unwrap()[key].push(Operation {
                    client_id: None,
                    call_time,
                    return_time,
                    op,
                    metadata: None,
                });
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        });
    }
    let counts = || {
        histories
            .lock()
            .unwrap()
            .iter()
            .map(|history| history.iter().filter(|it| it.op.is_some()).count())
            .collect::<Vec<_>>()
    };
    let advance = async || {
        let before = counts();
        until("every counter goes on", async || {
            counts().iter().zip(&before).all(|(now, before)| *now > before + 10)
        })
        .await;
    };
    let app = App::start().await;
    app.play(script);
    advance().await;
    let joiner = Launch::named("n4")
        .config(CARTS)
        .without("RINGWAY_SECRET")
        .flag("--app", app.url())
        .join(&cluster.nodes[0])
        .start()
        .await;
    app.await_requests(10).await;
    assert!(histories.lock().unwrap().iter().flatten().all(|it| it.op.is_some()), "a join fails no request");
    assert_eq!(*refusals.lock().unwrap(), Vec::<serde_json::Value>::new(), "a join has no request refused");
    joiner.signal(Signal::SIGSTOP);
    advance().await;
    joiner.signal(Signal::SIGCONT);
    network.cut_off(&cluster.nodes[1]);
    cluster.nodes[1].await_value("/v1/cluster", "/store/available", false).await;
    advance().await;
    network.heal();
    cluster.await_store().await;
    cluster.nodes[2].kill().await;
    advance().await;
    stop.cancel();
    callers.join_all().await;

    let mut histories = histories.lock().unwrap();
    assert!(histories.iter().all(|history| check_operations(history)));
    let twin = histories[0][0].clone();
    histories[0].push(twin);
    assert!(!check_operations(&histories[0]), "the checker sees a lost update");
}
