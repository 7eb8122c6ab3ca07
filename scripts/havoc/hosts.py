"""Each node has a network namespace, a file system and a wall clock of its own."""

import fcntl
import itertools
import os
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path

import plants
from lab import REPOSITORY, Lab, Process, run

SUBNET = "10.77.0"
# The callers and the apps. No fault cuts a node off from here.
HERE = f"{SUBNET}.254"
SHUT_DOWN_FILE_SYSTEM, WITHOUT_FLUSHING = 0x8004587D, struct.pack("I", 2)
CONFIG = """
app.health_path = "/healthz"
damping.enabled = false
shutdown.grace = "500ms"
store = {{ voters = {voters}, replace_after = "5s", log_entries = 2000, min_free = "32MiB" }}
routes.counter = {{ path = "/counter/{{key}}", key = "path:key", mode = "actor" }}
routes.leader = {{ path = "/leader", mode = "leader" }}
routes.pay = {{ path = "/pay/{{key}}", key = "path:key", idempotency = {{ caller = "none" }} }}
routes.repeated = {{ path = "/repeated", idempotency = {{ caller = "none" }} }}
routes.large = {{ path = "/large", idempotency = {{ caller = "none", expiry = "20s", max_bytes = "64MiB" }} }}
routes.upload = {{ path = "/upload" }}
"""
SEEDS = [f"{SUBNET}.{number}" for number in range(1, 6)]
OPEN_FILES = 4096
_new_names = (f"new{number}" for number in itertools.count(1))


def make_network() -> None:
    # So that `ip netns` leaves nothing on the host.
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    run(
        "ip",
        "-batch",
        "-",
        stdin=f"link set lo up\nlink add hub up type bridge\naddr add {HERE}/24 dev hub\n",
    )


def build_fault_library(lab: Lab) -> None:
    run("cc", "-shared", "-fPIC", "-O2", REPOSITORY / "tests/faults.c", "-o", lab.directory / "faults.so")


class Host:
    def __init__(self, lab: Lab, number: int, voters: int) -> None:
        self.lab, self.name, self.address, self.app_port = (
            lab,
            f"n{number}",
            f"{SUBNET}.{number}",
            3000 + number,
        )
        self.gateway, self.api = f"http://{self.address}:8080", f"http://{self.address}:8081"
        self.config, self.clock = lab.file(CONFIG.format(voters=voters)), lab.file("+0")
        self.image, self.disk = lab.file(), lab.directory / self.name
        self.data = self.disk / "data"
        self.logs: list[Path] = []
        self.process: Process | None = None
        # The files that switch on the faults of tests/faults.c.
        self.switches = lab.directory / f"{self.name}-faults"
        self.switches.mkdir()
        name = self.namespace = self.name
        run(
            "ip",
            "-batch",
            "-",
            stdin=f"netns add {name}\nlink add {name} up master hub type veth peer eth0 netns {name}\n",
        )
        run(
            "ip",
            "-n",
            name,
            "-batch",
            "-",
            stdin=f"link set lo up\nlink set eth0 up\naddr add {self.address}/24 dev eth0\n",
        )
        os.truncate(self.image, 1 << 30)
        run("mkfs.ext4", "-q", "-m0", self.image)
        self.disk.mkdir()
        self.mount()
        lab.callback(run, "umount", "--lazy", self.disk)

    def start(self, *flags: str, seeds: Sequence[str] = SEEDS) -> None:
        fake_time = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
        variables = {
            "RINGWAY_SECRET": "a secret that only this experiment uses",
            "RINGWAY_API_TOKEN": "chaos",
            "LD_PRELOAD": f"{self.lab.directory / 'faults.so'} {fake_time}",
            plants.VARIABLE: os.environ.get(plants.VARIABLE, ""),
            "FAULTS": str(self.switches),
            "FAKETIME_TIMESTAMP_FILE": str(self.clock),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        }
        serve = f"""nsenter --net=/run/netns/{self.namespace} prlimit --nofile={OPEN_FILES}
            {self.lab.settings.ringway} serve --name={self.name} --workers=1
            --listen={self.address}:8080 --api-listen={self.address}:8081 --peer-listen={self.address}:7946
            --app=http://{HERE}:{self.app_port} --config={self.config} --data-dir={self.data}
            --join={",".join(seeds)}"""
        self.logs.append(self.lab.file())
        self.process = self.lab.start([*serve.split(), *flags], variables=variables, log=self.logs[-1])

    def kill(self) -> None:
        if self.process:
            self.process.kill()
        self.process = None

    def become_new(self) -> None:
        """Makes a stopped node a new one, with another name and an empty disk."""
        shutil.rmtree(self.data, ignore_errors=True)
        self.name = next(_new_names)

    def lose_what_failed_to_sync(self) -> None:
        """Zeroes the journal's bytes that only a failed sync covered, as a power failure would."""
        dirty, lost = set[tuple[str, int]](), set[tuple[str, int]]()
        for what, file, *place in map(str.split, (self.switches / "trace").read_text().splitlines()):
            if what == "write":
                # Records are aligned to 16 bytes.
                offset, size = map(int, place)
                dirty |= {(file, start) for start in range(offset, offset + size, 16)}
            else:
                lost, dirty = lost | dirty if what == "failed" else lost - dirty, set()
        for file, start in lost:
            if Path(file).exists():
                with open(file, "r+b") as journal:
                    os.pwrite(journal.fileno(), bytes(16), start)

    def mount(self) -> None:
        run("mount", "-o", "loop", self.image, self.disk)

    def own_disk(self) -> Path:
        """So that no fault can ever hit the file system that the mount point lies on."""
        if not self.disk.is_mount():
            raise RuntimeError(f"{self.disk} is not mounted")
        return self.disk

    def replica_file(self, choice: float) -> Path:
        files = [self.data / "replica.redb", *sorted(self.data.glob("journal-*"))]
        return files[int(choice * len(files))]

    def set_clock(self, offset: str) -> None:
        self.lab.file(offset).replace(self.clock)

    def cut_power(self) -> None:
        """From now on nothing reaches the disk, so whatever was not synced is lost."""
        handle = os.open(self.own_disk(), os.O_RDONLY)
        fcntl.ioctl(handle, SHUT_DOWN_FILE_SYSTEM, WITHOUT_FLUSHING)
        os.close(handle)

    def drop(self, table: str, rules: Sequence[str]) -> None:
        """Silently drops what comes from other nodes and matches a rule."""
        chain = "".join(f"ip saddr != {HERE} {rule} drop;" for rule in rules)
        self.nft(f"table ip {table} {{ chain in {{ type filter hook input priority 0; {chain} }}; }}")

    def nft(self, script: str) -> None:
        run("nsenter", f"--net=/run/netns/{self.namespace}", "nft", "-f", "-", stdin=script + "\n")
