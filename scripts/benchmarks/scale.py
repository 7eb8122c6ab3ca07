"""What ten times as much of each thing costs, and thirty nodes."""

import re
import subprocess
import time
from collections.abc import Callable
from functools import partial
from statistics import mean, median

from lab import Lab, Settings, free_port, print_table, ratio, take_turns, until

from . import wrk
from .actors import fill_with_waiting, three_steps
from .contenders import Node, await_ring, fetch, nginx, static_app
from .cost import KEYED, microseconds_per_request
from .queues import EVENT, await_drained
from .trio import Trio

Measure = Callable[[], float]


def requests(lab: Lab, routes: int = 10, keys: int = 10_000, connections: int = 64) -> Measure:
    config = "".join(f"routes.r{n} = {{ path = '/r{n}/{{id}}', key = 'path:id' }}\n" for n in range(routes))
    node = Node(lab, "n1", static_app(lab).port, config=config)
    await_ring([node], 1)
    script = wrk.cycle(f'wrk.format("GET", "/r" .. n % {routes} .. "/" .. n)', keys)
    return partial(microseconds_per_request, lab, [node], script, connections)


def nginx_requests(lab: Lab, connections: int) -> Measure:
    """Shows how much of the cost of more connections is the machine's."""
    return partial(microseconds_per_request, lab, [nginx(lab, static_app(lab).port)], KEYED, connections)


def per_operation(lab: Lab, trio: Trio, script: str, finish: Callable[[], object]) -> float:
    before = trio.cpu_seconds()
    count = wrk.run(lab, trio.store_leader().api, script, 64, lab.settings.seconds).requests
    finish()
    return (trio.cpu_seconds() - before) / count * 1e6


def events(lab: Lab, queues: int, busy: int) -> Measure:
    trio = Trio(lab, routes="")
    names = [f"/v1/queues/q{n}" for n in range(queues)]
    for name in names:
        trio.nodes[0].tell("PUT", name, {"path": "/internal/q"})
    script = wrk.cycle(
        f'wrk.format("POST", "/v1/queues/q" .. n % {busy} .. "/events", nil, string.format({EVENT}, n))'
    )
    return partial(
        per_operation, lab, trio, script, lambda: [await_drained(trio.nodes[0], name) for name in names]
    )


def sagas(lab: Lab, stored: int) -> Measure:
    """The sagas that a turn starts expire at once, so that the count stays as it is."""
    trio = Trio(lab, routes=f"sagas.retain = '1s'\nservices.down.url = 'http://127.0.0.1:{free_port()}'")
    fill_with_waiting(lab, trio, stored)
    return lambda: per_operation(lab, trio, three_steps(), lambda: time.sleep(1.5))


def tenfold(settings: Settings) -> None:
    """CPU per operation with the usual number of each thing, and with ten times that"""
    cases: dict[str, tuple[int, Callable[[Lab, int], Measure]]] = {
        "routes, per request": (10, lambda lab, count: requests(lab, routes=count)),
        "keys, per request": (10_000, lambda lab, count: requests(lab, keys=count)),
        "connections, per request": (64, lambda lab, count: requests(lab, connections=count)),
        "connections to nginx, per request": (64, nginx_requests),
        "queues of which ten are busy, per event": (10, lambda lab, count: events(lab, count, 10)),
        "queues that are all busy, per event": (10, lambda lab, count: events(lab, count, count)),
        "stored sagas, per saga": (10_000, sagas),
    }
    rows = []
    for title, (usual, prepare) in cases.items():
        with Lab(settings) as lab:
            costs = take_turns(
                min(settings.rounds, 3), {"usual": prepare(lab, usual), "tenfold": prepare(lab, 10 * usual)}
            )
            rows.append(
                [
                    f"{usual:,} {title}",
                    *(f"{median(own):.1f} µs" for own in costs.values()),
                    ratio(costs["tenfold"], costs["usual"])[1],
                ]
            )
    print_table(["usual", "cost", "at ten times", "ratio"], rows)


def metric(node: Node, name: str) -> float:
    return sum(
        map(
            float, re.findall(rf"(?m)^ringway_{name}(?:{{.*}})? (\S+)$", fetch(node.api, "/metrics").decode())
        )
    )


def bytes_sent(node: Node) -> float:
    """The payload of its gossip packets and of its open TCP connections to other nodes."""
    sockets = subprocess.check_output(["ss", "-HOtinp"], text=True).splitlines()
    own = [
        line for line in sockets if f"pid={node.process.popen.pid}," in line and f":{node.api} " not in line
    ]
    return metric(node, "gossip_sent_bytes_total") + sum(
        map(int, re.findall(r"bytes_sent:(\d+)", "".join(own)))
    )


def thirty(settings: Settings) -> None:
    """Thirty nodes, of which three are voters, at rest"""
    with Lab(settings) as lab:
        trio = Trio(lab, routes="")

        def leaders_load() -> float:
            leader = trio.store_leader().process
            before = leader.cpu_seconds()
            time.sleep(10)
            return (leader.cpu_seconds() - before) / 10

        alone, started = leaders_load(), time.monotonic()
        nodes = trio.nodes + [Node(lab, f"n{n}", trio.app, trio.nodes, core=None) for n in range(3, 30)]
        await_ring(nodes, 30)
        until("all have sessions", lambda: len(nodes[0].ask("/v1/roles/primary")["candidates"]) == 30)
        converged = time.monotonic() - started
        time.sleep(5)
        before, load = [bytes_sent(node) for node in nodes], leaders_load()
        sent = [(bytes_sent(node) - earlier) / 10 for node, earlier in zip(nodes, before, strict=True)]
        rebuild = mean(metric(node, "ring_build_seconds") for node in nodes)
        rows = [
            ["from the first of 27 starts until all agree", f"{converged:.1f} s"],
            ["sent by a node that is no voter", f"{mean(sent[3:]):,.0f} B/s"],
            ["sent by the store's leader", f"{max(sent[:3]):,.0f} B/s"],
            ["the latest rebuild of a ring", f"{rebuild * 1000:.1f} ms"],
            ["CPU of the store's leader, with 3 and with 30 sessions", f"{alone:.1%}, {load:.1%}"],
        ]
        print_table(["measure", "result"], rows)
