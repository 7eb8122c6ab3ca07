//! A role's commands and gates, and the examples that use them.

use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::roles::LEADER_ROUTE;
use crate::support::app::App;
use crate::support::http::{get, read_through};
use crate::support::{Cluster, Launch, until};

fn lines(file: &Path) -> Vec<String> {
    std::fs::read_to_string(file).unwrap_or_default().lines().map(Into::into).collect()
}

/// A command that runs `script` with a scratch file as `$0`.
fn shell(script: &str, file: &Path) -> String {
    format!("['sh', '-c', '''{script}''', {file:?}]")
}

fn scratch() -> (TempDir, PathBuf) {
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("scratch; file");
    (directory, file)
}

#[tokio::test]
async fn commands_run_in_order_with_role_and_fence_and_without_the_secret() {
    let (_directory, file) = scratch();
    let note =
        |what| format!(r#"echo "{what} $RINGWAY_NAME $RINGWAY_ROLE $RINGWAY_FENCE$RINGWAY_SECRET" >> "$0""#);
    let run =
        format!("stop() {{ {}; exit; }}; trap stop TERM; {}; sleep 600 & wait", note("stop"), note("run"));
    let [promote, demote, run] = [note("promote"), note("demote"), run].map(|script| shell(&script, &file));
    let cluster = Cluster::with_store(
        2,
        &format!("[roles.primary]\non_promote = {promote}\non_demote = {demote}\nrun = {run}"),
    )
    .await;
    let (old, old_fence) = cluster.await_leader("primary").await;
    until("it runs", async || lines(&file).len() == 2).await;
    let new_fence = cluster.transfer("primary", 1 - old).await["fence"].clone();
    until("its successor runs", async || lines(&file).len() == 6).await;

    let (old, new) = (&cluster.nodes[old].name, &cluster.nodes[1 - old].name);
    let before = ["promote", "run", "stop", "demote"].map(|what| format!("{what} {old} primary {old_fence}"));
    let after = ["promote", "run"].map(|what| format!("{what} {new} primary {new_fence}"));
    assert_eq!(lines(&file), [&before[..], &after].concat());
}

#[tokio::test]
async fn a_promotion_that_fails_or_hangs_passes_the_role_on_and_opens_no_route() {
    let (_directory, file) = scratch();
    let promote = shell("case $RINGWAY_NAME in n1) exit 1;; n2) sleep 600;; esac", &file);
    let role =
        format!("[roles.primary]\non_promote = {promote}\ntimeout = '1s'\npriorities = {{ n1 = 2, n2 = 1 }}");
    let cluster = Cluster::with_store(3, &format!("{LEADER_ROUTE}{role}")).await;
    assert_eq!(cluster.nodes[0].post("/").await.owner(), "n3");
    for (index, cause) in [(0, "exit status: 1"), (1, "took longer than 1s")] {
        cluster.await_candidates("primary", 3).await;
        let transfer = cluster.nodes[2].call(
            "POST",
            "/v1/roles/primary/transfer",
            &format!(r#"{{"to": "n{}"}}"#, index + 1),
        );
        let (refusal, answer) =
            tokio::join!(transfer.into_future(), cluster.nodes[index].post("/").into_future());
        refusal.problem(409, "conflict");
        assert_eq!(answer.owner(), "n3");
        cluster.nodes[index].await_log(cause).await;
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn run_is_restarted_and_its_whole_tree_is_dead_before_a_successors_starts() {
    let (_directory, file) = scratch();
    // Each start notes a grandchild in a session of its own, and whether the one before it still exists.
    let script =
        r#"kill -0 $(tail -n 1 "$0") && echo overlap >> "$0"; setsid sleep 600 & echo $! >> "$0"; wait"#;
    let mut cluster = Cluster::with_store(3, &format!("roles.primary.run = {}", shell(script, &file))).await;
    let started = async |count| until("it has started", async || lines(&file).len() >= count).await;
    started(1).await;
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(lines(&file)[0].parse().unwrap()), Signal::SIGKILL)
        .unwrap();
    started(2).await;

    let (frozen, _) = cluster.await_leader("primary").await;
    cluster.nodes[frozen].signal(Signal::SIGSTOP);
    started(3).await;
    cluster.nodes[frozen].signal(Signal::SIGCONT);
    cluster.await_candidates("primary", 3).await;
    let (killed, _) = cluster.await_leader("primary").await;
    let killed = (killed + 1) % 3;
    cluster.transfer("primary", killed).await;
    started(4).await;
    cluster.nodes[killed].kill().await;
    started(5).await;
    assert!(!lines(&file).contains(&"overlap".into()), "{:?}", lines(&file));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_daemon_outlives_on_promote_but_nothing_outlives_the_watchdog_of_run() {
    let ((_directory, daemon_file), (_other, run_file)) = (scratch(), scratch());
    let promote =
        r#"setsid sh -c "echo \$\$ > \"\$0\"; exec sleep 60" "$0" & until [ -s "$0" ]; do sleep 0.1; done"#;
    let run = r#"watchdog=$PPID; (setsid sleep 600 & echo $watchdog $! >> "$0"); sleep 600"#;
    let role = format!(
        "[roles.primary]\non_promote = {}\nrun = {}",
        shell(promote, &daemon_file),
        shell(run, &run_file)
    );
    let _cluster = Cluster::with_store(1, &role).await;
    until("it runs", async || lines(&run_file).len() == 1).await;
    let is_alive = |id: &str| std::fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|line| !line.is_empty());
    let kill = |id: &str| {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(id.parse().unwrap()), Signal::SIGKILL).unwrap()
    };
    let (started, daemon) = (lines(&run_file).remove(0), lines(&daemon_file).remove(0));
    let (watchdog, writer) = started.split_once(' ').unwrap();
    kill(watchdog);
    until("it runs again", async || lines(&run_file).len() == 2).await;
    // The writer has been sent SIGKILL, but on a busy machine it takes a moment to disappear.
    until("the old writer is gone", async || !is_alive(writer)).await;
    assert!(is_alive(&daemon));
    kill(&daemon);
}

#[tokio::test]
async fn standbys_get_copies_in_order_once_the_input_gate_is_open() {
    let cluster = Cluster::with_store(3, LEADER_ROUTE).await;
    cluster.transfer("primary", 0).await;
    cluster.nodes[1].post("/unseen").await.expect(200);
    cluster.nodes[0]
        .call("PUT", "/v1/roles/primary/gates", r#"{"input": "enabled", "output": "drop"}"#)
        .await
        .expect(200);
    let paths = Vec::from_iter((0..20).map(|number| format!("/{number}")));
    for (path, node) in paths.iter().zip(cluster.nodes.iter().cycle()) {
        assert_eq!(node.post(path).body("whole").await.owner(), "n1");
    }
    for standby in &cluster.apps[1..] {
        standby.await_requests(20).await;
        assert_eq!(Vec::from_iter(standby.seen().iter().map(|seen| seen.uri.to_string())), paths);
        let headers = standby.last_seen().headers;
        assert!(
            headers["ringway-source"] == "copy"
                && headers["content-length"] == "5"
                && !headers.contains_key("ringway-fence")
        );
    }
}

#[tokio::test]
async fn a_slow_standby_loses_copies_and_never_slows_the_leader() {
    let cluster = Cluster::with_store(
        2,
        &format!("{LEADER_ROUTE}roles.primary.gates = {{ input = 'enabled', output = 'drop' }}"),
    )
    .await;
    cluster.transfer("primary", 0).await;
    let n1 = &cluster.nodes[0];
    let mut events = get(n1.api, "/v1/events").open().await.unwrap().into_body();
    cluster.apps[0].release();
    for _ in 0..1100 {
        n1.get("/hold").await.expect(200);
    }
    assert!(n1.metric("copies_lost_total").await > 0.0);
    read_through(&mut events, "event: copies_lost").await;
    cluster.transfer("primary", 1).await;
    let arrived = cluster.apps[1].seen().len() as f64;
    assert!(
        n1.metric("copies_lost_total").await + arrived >= 1100.0,
        "a handover leaves no copy unaccounted for"
    );
}

#[tokio::test]
async fn the_output_gate_follows_the_source_and_otherwise_the_lease() {
    let service = App::start().await;
    let cluster = Cluster::with_store(
        2,
        &format!("services.s.url = '{}'\nroles.primary.gates.output = 'drop'", service.url()),
    )
    .await;
    cluster.transfer("primary", 0).await;
    for (node, source, is_dropped) in
        [(0, None, false), (1, None, true), (0, Some("copy"), true), (1, Some("caller"), false)]
    {
        let (call, before) = (
            cluster.nodes[node].call("POST", "/v1/services/s/", "").header("ringway-role", "primary"),
            service.seen().len(),
        );
        let answer =
            source.into_iter().fold(call, |call, source| call.header("ringway-source", source)).await;
        assert_eq!(
            (answer.header("ringway-dropped") == "true", service.seen().len() == before),
            (is_dropped, is_dropped)
        );
    }
    assert_eq!(cluster.nodes[1].metric("calls_dropped_total").await, 1.0);
    cluster.nodes[1].call("POST", "/v1/services/s/", "").await.expect(200);
    cluster.nodes[1]
        .call("POST", "/v1/services/s/", "")
        .header("ringway-role", "typo")
        .await
        .problem(404, "not_found");
}

#[tokio::test]
async fn a_leader_that_is_handing_over_keeps_its_output_and_all_nodes_go_by_its_gates() {
    let service = App::start().await;
    let config = format!("{LEADER_ROUTE}services.s.url = '{}'\n", service.url());
    let with_gates = format!(
        "{config}roles.primary = {{ priorities.n1 = 1, gates = {{ input = 'enabled', output = 'drop' }} }}"
    );
    let configs = std::cell::RefCell::new(vec![config, with_gates]);
    let cluster = Cluster::founded(2, |launch| launch.config(&configs.borrow_mut().pop().unwrap())).await;
    cluster.transfer("primary", 0).await;
    let is_dropped = async |node: usize| {
        cluster.nodes[node]
            .call("POST", "/v1/services/s/", "")
            .header("ringway-role", "primary")
            .await
            .header("ringway-dropped")
            == "true"
    };
    until("n2 goes by n1's gates", async || is_dropped(1).await).await;
    let gates = cluster.nodes[0].call("PUT", "/v1/roles/primary/gates", r#"{"input": "drop"}"#).await.json();
    assert_eq!(gates["output"], "drop", "closing one gate opens no other");

    let download = cluster.nodes[0].get("/download").open().await.unwrap();
    let meanwhile = async {
        until("it hands over", async || cluster.nodes[0].get("/_ringway/leader/primary").await.status == 503)
            .await;
        assert!(!is_dropped(0).await);
        drop(download);
    };
    tokio::join!(cluster.transfer("primary", 1), meanwhile);
    assert!(is_dropped(0).await);
}

fn example(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(file)
}

#[tokio::test]
async fn the_hot_warm_example_fails_over_warm_and_sends_each_receipt_once() {
    let receipts = App::start().await;
    let config = std::fs::read_to_string(example("hot-warm/ringway.toml"))
        .unwrap()
        .replace("http://127.0.0.1:9000", receipts.url());
    let launch = |name| Launch::named(name).config(&config).with_disk().flag("--expect", 3);
    let witness = launch("witness").start().await;
    let mut pair = Vec::new();
    for name in ["a", "b"] {
        let reserved = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = reserved.local_addr().unwrap();
        let node = launch(name).join(&witness).flag("--app", format!("http://{address}")).start().await;
        drop(reserved);
        let mut app = tokio::process::Command::new("python3");
        app.arg(example("hot-warm/app.py")).env("PORT", address.port().to_string()).env("RINGWAY_NAME", name);
        let app = app
            .env("RINGWAY_API_URL", format!("http://{}", node.api))
            .stderr(std::process::Stdio::null())
            .kill_on_drop(true);
        pair.push((node, app.spawn().expect("the examples need python3"), address));
    }
    for (node, _, address) in &pair {
        until("its app listens", async || tokio::net::TcpStream::connect(address).await.is_ok()).await;
        until("both stand", async || {
            node.role("primary").await["candidates"].as_array().is_some_and(|all| all.len() == 2)
        })
        .await;
    }
    let leader = witness.post("/orders").body("5").await.owner();
    witness.post("/orders").body("7").await.expect(200);
    pair.sort_by_key(|(node, ..)| node.name != leader);
    until("the standby is warm", async || get(pair[1].2, "/").await.json()["total"] == 12).await;

    pair[0].0.kill().await;
    assert_eq!(witness.get("/orders").await.json()["total"], 12);
    assert_eq!(
        witness.post("/orders").body("1").await.json(),
        serde_json::json!({ "app": pair[1].0.name, "total": 13 })
    );
    assert_eq!(receipts.seen().len(), 3);
}

#[tokio::test]
async fn the_one_writer_example_keeps_its_fences_in_order() {
    let (_directory, ledger) = scratch();
    let config = std::fs::read_to_string(example("one-writer/ringway.toml")).unwrap();
    let config = config.replace(r#""ledger.py""#, &format!("{:?}", example("one-writer/ledger.py")));
    let cluster = Cluster::founded(3, |launch| launch.config(&config).env("LEDGER", ledger.display())).await;
    let (old, old_fence) = cluster.await_leader("primary").await;
    let fences = || {
        Vec::from_iter(
            lines(&ledger).iter().map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap()),
        )
    };
    until("it writes", async || fences().len() > 2).await;
    cluster.nodes[old].signal(Signal::SIGSTOP);
    until("its successor writes", async || fences().iter().filter(|fence| **fence > old_fence).count() > 2)
        .await;

    let mut straggler = tokio::process::Command::new("python3");
    straggler
        .arg(example("one-writer/ledger.py"))
        .arg("write")
        .env("LEDGER", &ledger)
        .env("RINGWAY_NAME", "straggler");
    let output =
        crate::support::soon("the straggler", straggler.env("RINGWAY_FENCE", old_fence.to_string()).output())
            .await
            .unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("a newer leader") && fences().is_sorted());
}
