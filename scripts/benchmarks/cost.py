"""CPU time, memory and latency per request."""

import subprocess
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import median

from lab import HEADLINES, LOAD_CORE, Lab, Settings, print_table, ratio, take_turns

from . import wrk
from .contenders import Node, Server, await_ring, certificate, haproxy, nginx, static_app

KEYED = wrk.cycle('wrk.format("GET", "/carts", { ["Ringway-Key"] = "user-" .. n })', 1000)


def one_hop(lab: Lab) -> dict[str, Sequence[Server]]:
    app = static_app(lab).port
    node = Node(lab, "n1", app)
    await_ring([node], 1)
    return {"Ringway": [node], "nginx": [nginx(lab, app)], "HAProxy": [haproxy(lab, app)]}


def local(settings: Settings) -> None:
    """CPU per request when the owner is the node that was called"""
    with Lab(settings) as lab:
        compare(lab, "local", one_hop(lab))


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
        compare(lab, "forwarded", chains)


def compare(lab: Lab, title: str, chains: Mapping[str, Sequence[Server]]) -> None:
    measures = {name: partial(microseconds_per_request, lab, chain) for name, chain in chains.items()}
    take_turns(1, measures)
    costs = take_turns(lab.settings.rounds, measures)
    peer = max(["nginx", "HAProxy"], key=lambda peer: ratio(costs["Ringway"], costs[peer]))
    HEADLINES[f"Requests per CPU second, {title}, against {peer}"] = ratio(costs[peer], costs["Ringway"])[0]
    rows = []
    for name, chain in chains.items():
        peak = max(server.process.memory() for server in chain)
        rows.append(
            [name, f"{median(costs[name]):.1f} µs", ratio(costs[name], costs[peer])[1], f"{peak:.1f} MiB"]
        )
    print_table(["contender", "CPU per request", f"against {peer}", "peak memory per process"], rows)


def microseconds_per_request(
    lab: Lab, chain: Sequence[Server], script: str = KEYED, connections: int = 64
) -> float:
    before = sum(server.process.cpu_seconds() for server in chain)
    tally = wrk.run(lab, chain[0].port, script, connections, lab.settings.seconds, LOAD_CORE)
    return (sum(server.process.cpu_seconds() for server in chain) - before) / tally.requests * 1e6


def latency(settings: Settings) -> None:
    """The 99th percentile of latency at half of nginx's top rate"""
    with Lab(settings) as lab:
        ports = {name: chain[0].port for name, chain in one_hop(lab).items()}
        rate = wrk.run(lab, ports["nginx"], KEYED, 64, settings.seconds, LOAD_CORE).rate / 2

        def milliseconds(port: int) -> float:
            log = lab.file()
            pace = f"--h1 -c64 --rps={rate / 64} -D{settings.seconds} --warm-up-time=500ms --log-file={log}"
            command = (
                f"taskset -c {LOAD_CORE} h2load {pace} -H Ringway-Key:alice http://127.0.0.1:{port}/carts"
            )
            subprocess.run(command.split(), check=True, capture_output=True)
            replies = [line.split() for line in log.read_text().splitlines()]
            if len(replies) < 0.9 * rate * settings.seconds or any(
                status != "200" for _, status, _ in replies
            ):
                raise RuntimeError("requests failed or fell behind, so this turn measures nothing")
            return sorted(int(micros) for *_, micros in replies)[len(replies) * 99 // 100] / 1000

        times = take_turns(
            settings.rounds, {name: partial(milliseconds, port) for name, port in ports.items()}
        )
        rows = [[name, f"{median(own):.2f} ms", ratio(own, times["nginx"])[1]] for name, own in times.items()]
        print_table(["contender", f"p99 at {rate:,.0f} a second", "against nginx"], rows)
