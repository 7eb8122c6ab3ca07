"""Three recording apps, behind Ringway nodes or straight behind HAProxy."""

import signal
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lab import Lab, Process, free_port

from .contenders import Node, Server, await_ring, run_haproxy, started

SIZE = 3
CHECKS = "check inter 1s fall 2 rise 1"


class Fleet:
    """The last instance is the one that things happen to, and callers use the others."""

    name: str
    entrances: list[int]
    proxies: Sequence[Server]

    def __init__(self, lab: Lab, app_flags: Sequence[str]) -> None:
        self.lab, self.app_flags, self.record = lab, app_flags, lab.file()
        self.apps = [self.start_app(free_port()) for _ in range(SIZE)]

    def start_app(self, port: int) -> Server:
        script = Path(__file__).with_name("app.py")
        return started(self.lab.start([sys.executable, script, port, self.record, *self.app_flags]), port)

    def seen(self) -> list[str]:
        return self.record.read_text().splitlines()

    def posts_run_twice(self) -> int:
        return sum(count > 1 for line, count in Counter(self.seen()).items() if line.startswith("POST"))

    def victim(self) -> Process:
        raise NotImplementedError

    def restart(self, index: int) -> None:
        raise NotImplementedError


class RingwayFleet(Fleet):
    name = "Ringway"

    def __init__(self, lab: Lab, app_flags: Sequence[str] = (), config: str = "") -> None:
        super().__init__(lab, app_flags)
        self.nodes: list[Node] = []
        for number, app in enumerate(self.apps):
            settings = f"app.health_path = '/healthz'\n{config}"
            self.nodes.append(Node(lab, f"n{number}", app.port, self.nodes, settings, core=None))
        await_ring(self.nodes, SIZE)
        self.entrances, self.proxies = [node.port for node in self.nodes[:-1]], self.nodes

    def put_haproxy_in_front(self) -> None:
        lines = ["balance roundrobin", "option redispatch", "option httpchk GET /_ringway/ready"]
        lines += [f"server {node.name} 127.0.0.1:{node.port} {CHECKS}" for node in self.nodes]
        self.entrances = [run_haproxy(self.lab, "", lines, None).port]

    def victim(self) -> Process:
        return self.nodes[-1].process

    def restart(self, index: int) -> None:
        terminate(self.nodes[index].process)
        self.nodes[index].start(self.nodes)
        await_ring(self.nodes, SIZE)


class HaproxyFleet(Fleet):
    name = "HAProxy"

    def __init__(self, lab: Lab, app_flags: Sequence[str] = (), server_options: str = "") -> None:
        super().__init__(lab, app_flags)
        lines = ["balance hdr(Ringway-Key)", "hash-type consistent", "option httpchk GET /healthz"]
        lines += ["retries 2", "option redispatch 1", "retry-on all-retryable-errors", "timeout queue 100ms"]
        lines += ["http-request disable-l7-retry if METH_POST", "timeout check 1s"]
        lines += [f"server {app.port} 127.0.0.1:{app.port} {CHECKS} {server_options}" for app in self.apps]
        self.proxies = [run_haproxy(lab, "", lines, None)]
        self.entrances = [self.proxies[0].port]

    def victim(self) -> Process:
        return self.apps[-1].process

    def restart(self, index: int) -> None:
        terminate(self.apps[index].process)
        self.apps[index] = self.start_app(self.apps[index].port)


def terminate(process: Process) -> None:
    process.signal(signal.SIGTERM)
    process.popen.wait(timeout=40)
