"""Load from wrk, with requests that a few lines of Lua make."""

import json
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

from lab import Lab

KEYS = 10_000


@dataclass
class Tally:
    requests: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.requests / self.seconds


def cycle(request: str, count: int = KEYS) -> str:
    """Sends `count` requests in turn, which are made beforehand from the Lua expression in `n`."""
    return f"""
        local requests, turn = {{}}, 0
        function init() for n = 1, {count} do requests[n] = {request} end end
        function request() turn = turn % {count} + 1; return requests[turn] end
    """


def stream(request: str) -> str:
    """Makes each request from the Lua expression in `n`, which counts from 0."""
    return f"local n = -1; function request() n = n + 1; return {request} end"


def literal(text: str) -> str:
    return json.dumps(text)


def run(lab: Lab, port: int, script: str, connections: int, seconds: int, core: int | None = None) -> Tally:
    pin = [] if core is None else ["taskset", "-c", str(core)]
    command = f"wrk -t1 -c{connections} -d{seconds}s --timeout 30s -s {lab.file(script)}".split()
    report = subprocess.check_output([*pin, *command, f"http://127.0.0.1:{port}"], text=True)
    requests, rate = re.search(r"(\d+) requests in", report), re.search(r"Requests/sec: +([\d.]+)", report)
    if not requests or not rate or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"requests failed, so this turn measures nothing:\n{report}")
    return Tally(int(requests[1]), int(requests[1]) / float(rate[1]))


def through_each(lab: Lab, ports: Sequence[int], script: str, connections: int) -> float:
    """Requests a second, over one turn at each port."""
    return mean(run(lab, port, script, connections, lab.settings.seconds).rate for port in ports)
