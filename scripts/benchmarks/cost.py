"""CPU time and memory per request, under wrk."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from statistics import median

from .contenders import Node, Server, await_ring, certificate, haproxy, nginx, static_app
from .lab import LOAD_CORE, Lab, Settings, print_table

KEYS = """
local requests, turn = {}, 0
function init()
  for key = 1, 1000 do requests[key] = wrk.format("GET", "/carts", { ["Ringway-Key"] = "user-" .. key }) end
end
function request()
  turn = turn % 1000 + 1
  return requests[turn]
end
"""


def local(settings: Settings) -> None:
    """CPU per request when the owner is the node that was called"""
    with Lab(settings) as lab:
        app = static_app(lab).port
        node = Node(lab, "n1", app)
        await_ring([node], 1)
        compare(lab, {"Ringway": [node], "nginx": [nginx(lab, app)], "HAProxy": [haproxy(lab, app)]})


def forwarded(settings: Settings) -> None:
    """CPU per request over two hops with mutual TLS between them, both hops together"""
    with Lab(settings) as lab:
        app, tls = static_app(lab).port, certificate(lab)
        owner = Node(lab, "owner", app)
        front = Node(lab, "front", None, [owner])
        await_ring([front, owner], 1)
        chains: dict[str, Sequence[Server]] = {"Ringway": [front, owner]}
        for name, proxy in [("nginx", nginx), ("HAProxy", haproxy)]:
            second = proxy(lab, app, tls_in=tls)
            chains[name] = [proxy(lab, second.port, tls_out=tls), second]
        compare(lab, chains)


def compare(lab: Lab, chains: Mapping[str, Sequence[Server]]) -> None:
    """Contenders take turns, and each ratio is taken within a round, so that drift cancels out."""
    for chain in chains.values():
        microseconds_per_request(lab, chain, seconds=1)
    rounds = [
        {name: microseconds_per_request(lab, chain, lab.settings.seconds) for name, chain in chains.items()}
        for _ in range(lab.settings.rounds)
    ]
    costs = {name: median(turns[name] for turns in rounds) for name in chains}
    better_peer = max(
        ["nginx", "HAProxy"], key=lambda peer: median(turns["Ringway"] / turns[peer] for turns in rounds)
    )
    rows = []
    for name, chain in chains.items():
        ratios = [turns[name] / turns[better_peer] for turns in rounds]
        ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        peak = max(server.process.memory() for server in chain)
        rows.append([name, f"{costs[name]:.1f} µs", ratio, f"{peak:.1f} MiB"])
    print_table(["contender", "CPU per request", f"against {better_peer}", "peak memory per process"], rows)


def microseconds_per_request(lab: Lab, chain: Sequence[Server], seconds: int) -> float:
    wrk = f"taskset -c {LOAD_CORE} wrk -t1 -c64 -d{seconds}s -s {lab.file(KEYS)}".split()
    before = sum(server.process.cpu_seconds() for server in chain)
    report = subprocess.check_output([*wrk, f"http://127.0.0.1:{chain[0].port}"], text=True)
    spent = sum(server.process.cpu_seconds() for server in chain) - before
    requests = re.search(r"(\d+) requests in", report)
    if not requests or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"requests failed, so this turn measures nothing:\n{report}")
    return spent / int(requests[1]) * 1e6
