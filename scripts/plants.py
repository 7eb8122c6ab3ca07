"""Bugs to plant in a copy of the source, to show that the checkers can fail. No real build has them.

One copy holds all the bugs, and the variable PLANTED_BUG turns one of them on when the program runs.
"""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import REPOSITORY, run

VARIABLE = "PLANTED_BUG"
COPY = REPOSITORY / "target/planted"


@dataclass
class Plant:
    file: str
    sound: str
    # The text that replaces `sound`. In it, PLANTED says whether this bug is turned on.
    faulty: str
    # The rule of the chaos run that must break, and the faults that expose the bug there.
    breaks: str = ""
    exposed_by: Sequence[str] = ()


PLANTS = {
    "acknowledge-before-sync": Plant(
        "src/store/disk/journal/writer.rs",
        "self.file.sync_data()?;",
        "if !PLANTED { self.file.sync_data()?; }",
        "acknowledged_means_durable",
        ["power_loss"],
    ),
    "skip-lease-check": Plant(
        "src/session/mod.rs",
        "good_until: sent_at + GOOD_FOR",
        "good_until: sent_at + GOOD_FOR * if PLANTED { 1000 } else { 1 }",
        "one_at_a_time",
        ["partition"],
    ),
    "ignore-pause": Plant(
        "src/queue/machine/batches.rs",
        "&& metadata.lets_deliver(&self.node, self.instance)",
        "&& (PLANTED || metadata.lets_deliver(&self.node, self.instance))",
        "pause_holds",
        ["packet_loss"],
    ),
    "retry-unknown-post": Plant(
        "src/dispatch/dispatcher.rs",
        "routing.route_policy.dedupes || target",
        "PLANTED || routing.route_policy.dedupes || target",
        "no_unsafe_repeat",
        ["kill", "app_hang", "app_crash"],
    ),
    "lead-with-a-hung-disk": Plant(
        "src/store/cluster/voters.rs",
        "let is_disk_slow = self.state",
        "let is_disk_slow = !PLANTED && self.state",
        "one_sick_node_is_not_an_outage",
        ["hanging_disk"],
    ),
    "take-a-hole-for-a-torn-write": Plant(
        "src/store/disk/journal/format.rs", "if offset < synced {", "if offset < synced && !PLANTED {"
    ),
    "trust-a-failed-sync": Plant(
        "src/store/disk/journal/mod.rs",
        "Writer::resume(directory, disk, files, synced, &bytes[synced..torn_end], end)",
        "let from = if PLANTED { end } else { synced };\n"
        "Writer::resume(directory, disk, files, from, &bytes[from..torn_end], end)",
    ),
    "let-spares-forget-the-store": Plant(
        "src/store/disk/directory.rs", "if label.store == 0 {", "if label.store == 0 && !PLANTED {"
    ),
    "miss-an-old-copy": Plant(
        "src/store/raft/server.rs",
        "Some(log_id.index) <= append.acknowledged",
        "!PLANTED && Some(log_id.index) <= append.acknowledged",
    ),
    "stop-without-handing-over": Plant(
        "src/store/cluster/departure.rs",
        "while self.is_needed().await {",
        "while !PLANTED && self.is_needed().await {",
    ),
    "miss-a-stuck-thread": Plant(
        "src/node/monitor.rs",
        "thread.idle_checks >= MAX_IDLE_CHECKS",
        "!PLANTED && thread.idle_checks >= MAX_IDLE_CHECKS",
    ),
    "miss-a-hung-app": Plant(
        "src/proxy/client/hang.rs",
        "let is_hung = waited >= hung_after;",
        "let is_hung = !PLANTED && waited >= hung_after;",
    ),
    "keep-the-fence-after-a-broken-turn": Plant(
        "src/dispatch/holder/running.rs",
        "(failure.outcome == Outcome::Unknown)",
        "(failure.outcome == Outcome::Unknown && !(PLANTED && failure.code == Code::ConnectionLost))",
    ),
    "commit-a-key-twice": Plant(
        "src/idempotency/machine/mod.rs", ".filter(is_open)", ".filter(|record| PLANTED || is_open(record))"
    ),
    "commit-an-ended-batch": Plant(
        "src/actor/machine/turn.rs",
        "&& !batch.is_in_flight(rows)?",
        "&& !PLANTED && !batch.is_in_flight(rows)?",
    ),
    "write-past-a-cache": Plant(
        "src/actor/machine/mod.rs", "uncached != Some(version)", "!PLANTED && uncached != Some(version)"
    ),
    "move-before-the-release": Plant(
        "src/roster/machine/mod.rs",
        "!self.releasing.iter().any(holds_key)",
        "(PLANTED || !self.releasing.iter().any(holds_key))",
    ),
    "send-no-keepalives": Plant(
        "src/peer/stream.rs",
        "runtime::net::set_keepalive(socket, KEEPALIVE_INTERVAL)",
        "if PLANTED { Ok(()) } else { runtime::net::set_keepalive(socket, KEEPALIVE_INTERVAL) }",
    ),
    "keep-every-reply": Plant(
        "src/idempotency/machine/usage.rs",
        "budget.max_bytes.saturating_sub(",
        "(if PLANTED { u64::MAX } else { budget.max_bytes }).saturating_sub(",
    ),
}


def copy_source() -> None:
    for folder in ["src", "tests/simulator"]:
        shutil.rmtree(COPY / folder, ignore_errors=True)
        shutil.copytree(REPOSITORY / folder, COPY / folder)
    shutil.copy(REPOSITORY / "Cargo.lock", COPY)
    for name, plant in PLANTS.items():
        text = (COPY / plant.file).read_text()
        if text.count(plant.sound) != 1:
            raise RuntimeError(f"{plant.file} no longer has the text that {name} replaces")
        is_on = f'std::env::var("{VARIABLE}").is_ok_and(|bug| bug == "{name}")'
        (COPY / plant.file).write_text(text.replace(plant.sound, plant.faulty.replace("PLANTED", is_on)))


def build(target: str, *cargo: str) -> str:
    """Builds one target of the copy, with the dependencies that the repository has already built."""
    manifest = (REPOSITORY / "Cargo.toml").read_text()
    (COPY / "Cargo.toml").write_text(manifest[: manifest.index("[[test]]")] + target)
    return run("cargo", *cargo, "--locked", f"--target-dir={REPOSITORY / 'target'}", cwd=COPY)


def build_node() -> Path:
    copy_source()
    build('[[bin]]\nname = "ringway-planted"\npath = "src/main.rs"\n', "build")
    # A node's main thread is named after its file, and the chaos run looks for that name.
    return Path(shutil.copy(REPOSITORY / "target/debug/ringway-planted", COPY / "ringway"))


def build_simulator() -> Path:
    copy_source()
    # The simulator compiles the modules itself, so the library and the binary need not be built.
    (COPY / "src/lib.rs").unlink()
    (COPY / "src/main.rs").unlink()
    target = '[[test]]\nname = "simulator"\nharness = false\n'
    output = build(target, "test", "--no-run", "--profile=simulation", "--test=simulator")
    return COPY / str(re.findall(r"Executable .*\((.*)\)", output)[-1])
