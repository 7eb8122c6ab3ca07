//! The command line.

use std::net::SocketAddr;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use crate::support::http::get;
use crate::support::{Cluster, Latch, Launch, SECRET, ringway, run, soon, until};

#[tokio::test]
async fn status_and_lookup_ask_a_node() {
    let cluster = Cluster::of(3).await;
    let api = format!("--api=http://{}", cluster.nodes[0].api);
    let status = run(&["status", &api]).await.unwrap();
    assert!(
        status.contains("3 live")
            && status.lines().any(|line| line.starts_with("n3") && line.contains("alive")),
        "{status}"
    );
    let json: serde_json::Value =
        serde_json::from_str(&run(&["status", "--json", &api]).await.unwrap()).unwrap();
    assert_eq!(json["members"][1]["name"], "n2");
    assert_eq!(run(&["lookup", "ü1", "-n", "2", &api]).await.unwrap(), "n1\nn2\n");
    assert!(run(&["lookup", "", &api]).await.unwrap_err().contains("is empty"));
    let wrong_port = format!("--api={}", cluster.nodes[0].gateway);
    assert!(run(&["status", &wrong_port]).await.unwrap_err().contains("--api-listen"));
}

#[tokio::test]
async fn events_follows_the_control_stream() {
    let node = Launch::named("n1").start().await;
    let mut follower = ringway()
        .args(["events", "--json", "--api", &node.api.to_string()])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut next = async || {
        serde_json::from_str::<serde_json::Value>(
            &soon("an event", lines.next_line()).await.unwrap().unwrap(),
        )
        .unwrap()
    };
    assert_eq!(next().await["event"], "state");
    let _n2 = Launch::named("n2").join(&node).start().await;
    while next().await != serde_json::json!({ "event": "node_started", "data": { "name": "n2" } }) {}
}

#[tokio::test]
async fn check_points_at_the_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    std::fs::write(path, "[routes.carts]\npath = '/carts/{id}'\n").unwrap();
    assert!(run(&["check", path]).await.unwrap().contains("is valid"));
    std::fs::write(path, "[routes.carts]\npath = '/carts/{id}'\nkye = 'path:id'\n").unwrap();
    assert!(run(&["check", path]).await.unwrap_err().contains(&format!("{path}:3:1: unknown field `kye`")));
}

#[tokio::test]
async fn flags_beat_variables_which_beat_the_file() {
    let from_file =
        Launch::named("n1").config("cluster = 'file'").env("RINGWAY_PORT", "tcp://set-by-kubernetes");
    let from_variable = from_file.clone().env("RINGWAY_CLUSTER", "variable");
    let from_flag = from_variable.clone().flag("--cluster", "flag");
    for (launch, expected) in [(from_file, "file"), (from_variable, "variable"), (from_flag, "flag")] {
        assert_eq!(launch.start().await.ask("/v1/cluster").await["name"], expected);
    }
}

#[tokio::test]
async fn a_port_in_use_names_its_flag() {
    let first = Launch::named("n1").start().await;
    let log = Launch::named("n2").flag("--listen", first.gateway).try_start().await.err().unwrap();
    assert!(log.contains("choose another with --listen"), "{log}");
}

struct Dev {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Dev {
    fn start(arguments: &[&str]) -> Self {
        let mut command = ringway();
        command.args(["dev", "--any-ports"]).args(arguments).env("RINGWAY_SECRET", SECRET);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()).lines(), process }
    }

    async fn line(&mut self, start: &str) -> String {
        loop {
            let line = soon(start, self.output.next_line()).await.unwrap().expect("dev ended");
            if line.starts_with(start) {
                return line;
            }
        }
    }

    async fn gateway_of(&mut self, name: &str) -> SocketAddr {
        let row = self.line(&format!("{name}  ")).await;
        row.split_whitespace().nth(1).unwrap().trim_start_matches("http://").parse().unwrap()
    }

    async fn say(&mut self, command: &str) {
        self.process.stdin.as_mut().unwrap().write_all(format!("{command}\n").as_bytes()).await.unwrap();
    }

    /// The apps and the watchdogs hold `dev`'s standard error, so it ends only when they all have.
    async fn await_no_process(&mut self) {
        soon("every process to end", self.process.stderr.as_mut().unwrap().read_to_end(&mut Vec::new()))
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn dev_runs_a_cluster_that_a_person_can_break() {
    let mut dev = Dev::start(&[]);
    let gateways = [dev.gateway_of("n1").await, dev.gateway_of("n2").await, dev.gateway_of("n3").await];
    let count = async |gateway| get(gateway, "/").key("alice").await;
    for (expected, gateway) in (1..).zip(gateways) {
        assert_eq!(
            count(gateway).await.json(),
            serde_json::json!({ "app": "n3", "key": "alice", "count": expected })
        );
    }
    for (verb, reply) in [("kill", "Killed"), ("freeze", "Froze")] {
        dev.say(&format!("{verb} n3")).await;
        dev.line(reply).await;
        until("a survivor answers", async || {
            matches!(count(gateways[0]).await.header("ringway-owner"), "n1" | "n2")
        })
        .await;
        dev.say("revive n3").await;
        dev.line("Revived").await;
        until("n3 is back", async || count(gateways[0]).await.header("ringway-owner") == "n3").await;
    }
    dev.say("freeze n1\nquit").await;
    dev.await_no_process().await;
    assert!(dev.process.wait().await.unwrap().success());
}

#[tokio::test]
async fn dev_runs_the_users_app_and_leaves_nothing_behind_even_when_killed() {
    let app = r#"echo "env $RINGWAY_NAME $RINGWAY_GATEWAY_URL $RINGWAY_API_URL secret=$RINGWAY_SECRET."; sleep 600 & "$0" counter"#;
    let mut dev = Dev::start(&["--nodes", "1", "--", "sh", "-c", app, env!("CARGO_BIN_EXE_ringway")]);
    let (variables, gateway) = (dev.line("env ").await, dev.gateway_of("n1").await);
    assert!(
        variables.starts_with(&format!("env n1 http://{gateway} http://127.0.0.1:"))
            && variables.ends_with("secret=.")
    );
    assert_eq!(get(gateway, "/").await.owner(), "n1");

    dev.process.kill().await.unwrap();
    dev.await_no_process().await;
    until("the node is gone", async || tokio::net::TcpStream::connect(gateway).await.is_err()).await;
}

#[tokio::test]
async fn dev_says_when_the_app_cannot_run() {
    assert!(
        run(&["dev", "--any-ports", "--", "no-such-program"])
            .await
            .unwrap_err()
            .contains("cannot run the app, no-such-program")
    );
    assert!(run(&["dev", "--any-ports", "--", "false"]).await.unwrap_err().contains("before it was healthy"));
}

#[tokio::test]
async fn the_shops_stock_and_money_add_up_though_nodes_are_killed() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shop");
    let mut dev = Dev::start(&[
        "--config",
        &format!("{example}/ringway.toml"),
        "--",
        "python3",
        &format!("{example}/app.py"),
    ]);
    let row = dev.line("n1  ").await;
    let [gateway, api] =
        [1, 2].map(|column| row.split_whitespace().nth(column).unwrap()["http://".len()..].parse().unwrap());
    let (stop, users) = (Latch::new(), ["alice", "bob", "carol", "dave"]);
    let shop = async |user: &str| {
        for order in (0..).take_while(|_| !stop.is_cancelled()) {
            for _ in 0..5 {
                get(gateway, &format!("/carts/{user}/pear")).method("POST").await;
            }
            let checkout = || {
                get(gateway, &format!("/carts/{user}/checkout")).method("POST").header("authorization", user)
            };
            until("it checks out", async || {
                matches!(checkout().header("idempotency-key", format!("{order}")).await.status, 200 | 422)
            })
            .await;
        }
    };
    let sagas = async |state: &str| {
        get(api, &format!("/v1/sagas?state={state}")).await.json()["sagas"].as_array().map(Vec::len)
    };
    let faults = async {
        for victim in ["n2", "n3"] {
            for (order, reply) in [("kill", "Killed"), ("revive", "Revived")] {
                let ended =
                    async || sagas("completed").await.unwrap_or(0) + sagas("compensated").await.unwrap_or(0);
                let before = ended().await;
                until("orders go on", async || ended().await > before + 4).await;
                dev.say(&format!("{order} {victim}")).await;
                dev.line(reply).await;
            }
        }
        until("somebody has run out of money", async || sagas("compensated").await > Some(0)).await;
        stop.cancel();
    };
    tokio::join!(faults, futures_util::future::join_all(users.map(&shop)));
    until("every order has ended", async || {
        [sagas("running").await, sagas("compensating").await] == [Some(0); 2]
    })
    .await;
    until("every receipt has come", async || get(api, "/v1/queues/receipts").await.json()["depth"] == 0)
        .await;

    let mut sold = 0;
    for user in users {
        let account = get(gateway, &format!("/accounts/{user}")).await.expect(200).json();
        let bought: u64 = account["shipped"]
            .as_object()
            .unwrap()
            .values()
            .map(|order| order["pear"].as_u64().unwrap())
            .sum();
        assert!(
            account["money"] == 100 - 3 * bought && account["receipts"] == account["shipped"],
            "{account}"
        );
        sold += bought;
    }
    assert!(sold > 0 && sagas("stuck").await == Some(0));
    assert_eq!(get(gateway, "/stock").await.json()["pear"], 500 - sold);
}

#[tokio::test]
async fn an_empty_variable_is_unset_and_a_trailing_comma_is_ignored() {
    let seed = Launch::named("seed").without("RINGWAY_SECRET").start().await;
    let empty = "CLUSTER APP ADVERTISE WEIGHT WORKERS EXPECT DATA_DIR LOG_FORMAT ACCESS_LOG TRUSTED_PROXIES \
        SECRET SECRET_FILE API_TOKEN API_TOKEN_FILE API_READ_TOKEN LOG";
    let launch =
        empty.split(' ').fold(Launch::named("n1"), |launch, name| launch.env(&format!("RINGWAY_{name}"), ""));
    let node = launch
        .env("RINGWAY_JOIN", format!("{}, ", seed.peer))
        .env("RINGWAY_LISTEN", "localhost:0")
        .start()
        .await;
    seed.await_value("/v1/members/n1", "/gateway_address", node.gateway.to_string()).await;

    let complaint = run(&["serve", "--listen", ":8080"]).await.unwrap_err();
    assert!(complaint.contains("0.0.0.0:8080"), "{complaint}");
    let open = Launch::named("n2").env("RINGWAY_API_TOKEN", "").env("RINGWAY_API_LISTEN", "0.0.0.0:0");
    assert!(open.try_start().await.err().unwrap().contains("without RINGWAY_API_TOKEN"));
}
