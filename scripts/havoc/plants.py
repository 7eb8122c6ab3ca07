"""Bugs to plant in a copy of the source, to show that the checker can fail. No real build has them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from lab import REPOSITORY, run


@dataclass
class Plant:
    file: str
    sound: str
    faulty: str
    breaks: str
    exposed_by: list[str]

    def build(self) -> Path:
        copy = REPOSITORY / "target/planted"
        for folder in ["src", "benches"]:
            shutil.copytree(REPOSITORY / folder, copy / folder, dirs_exist_ok=True, copy_function=shutil.copy)
        for name in ["Cargo.toml", "Cargo.lock"]:
            shutil.copy(REPOSITORY / name, copy)
        text = (copy / self.file).read_text()
        if text.count(self.sound) != 1:
            raise RuntimeError(f"{self.file} no longer has the line that this plant replaces")
        (copy / self.file).write_text(text.replace(self.sound, self.faulty))
        run("cargo", "build", "--locked", cwd=copy, variables={"CARGO_TARGET_DIR": str(copy / "target")})
        return copy / "target/debug/ringway"


PLANTS = {
    "acknowledge-before-sync": Plant(
        "src/store/disk/journal/writer.rs",
        "self.file.sync_data()?;",
        "",
        "acknowledged_means_durable",
        ["power_loss"],
    ),
    "skip-lease-check": Plant(
        "src/session/mod.rs",
        "good_until: sent_at + GOOD_FOR",
        "good_until: sent_at + 1000 * GOOD_FOR",
        "one_at_a_time",
        ["partition"],
    ),
    "ignore-pause": Plant(
        "src/queue/machine/batches.rs",
        "&& metadata.lets_deliver(&self.node, self.instance)",
        "",
        "pause_holds",
        ["packet_loss"],
    ),
    "lead-with-a-hung-disk": Plant(
        "src/store/cluster/voters.rs",
        "self.state.disk.health.stall() < STALL_LIMIT ||",
        "true ||",
        "one_sick_node_is_not_an_outage",
        ["hanging_disk"],
    ),
    "retry-unknown-post": Plant(
        "src/dispatch/dispatcher.rs",
        "routing.route_policy.dedupes || target.is_harmless_to_repeat(&request.method)",
        "true",
        "no_unsafe_repeat",
        ["kill", "app_hang", "app_crash"],
    ),
}
