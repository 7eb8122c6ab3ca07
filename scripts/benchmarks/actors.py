"""Actors and sagas."""

import itertools
import json
import time
from functools import partial
from statistics import mean, median

from lab import (
    HEADLINES,
    LOAD_CORE,
    Lab,
    Settings,
    free_port,
    print_rates,
    print_table,
    ratio,
    take_turns,
    until,
)

from . import wrk
from .contenders import Node, fetch, static_app
from .cost import microseconds_per_request
from .rivals import VALUE, Etcd
from .traffic import KEYS, Traffic
from .trio import Trio

ROUTES = """
routes.carts = { path = '/carts/{id}', key = 'path:id', mode = 'actor' }
routes.sticky = { path = '/stick/{id}', key = 'path:id' }
"""
_runs = itertools.count()


def lone_owner(lab: Lab) -> Node:
    node = Node(lab, "n1", static_app(lab).port, config=ROUTES, expect=1)
    until("it gives turns", lambda: fetch(node.port, "/carts/0") == VALUE.encode())
    return node


def turns(settings: Settings) -> None:
    """CPU per actor request over 10,000 keys, beside a sticky request, and memory after a million keys"""
    with Lab(settings) as lab:
        node = lone_owner(lab)
        scripts = {
            mode: wrk.cycle(f'wrk.format("GET", "/{path}/" .. n)')
            for mode, path in [("actor", "carts"), ("sticky", "stick")]
        }
        costs = take_turns(
            settings.rounds,
            {
                mode: partial(microseconds_per_request, lab, [node], script)
                for mode, script in scripts.items()
            },
        )
        before, touched = node.process.memory("VmRSS"), 0
        while touched < 1_000_000:
            script = wrk.stream(f'wrk.format("GET", "/carts/{next(_runs)}-" .. n)')
            touched += wrk.run(lab, node.port, script, 64, 5, LOAD_CORE).requests
        row = [f"{median(costs[mode]):.1f} µs" for mode in scripts] + [
            ratio(costs["actor"], costs["sticky"])[1]
        ]
        memory = [f"{before:.1f} MiB", f"{node.process.memory('VmRSS'):.1f} MiB"]
        print_table(["actor", "sticky", "ratio", "memory before", f"after {touched:,} keys"], [row + memory])


def saga_script(steps: list[dict[str, object]], query: str = "") -> str:
    body = f"string.gsub({wrk.literal(json.dumps({'steps': steps}))}, 'KEY', n % {wrk.KEYS})"
    return wrk.stream(f'wrk.format("PUT", "/v1/sagas/{next(_runs)}-" .. n .. "{query}", nil, ({body}))')


def three_steps() -> str:
    calls = {
        "action": {"path": "/internal/do", "key": "user-KEY"},
        "compensation": {"path": "/internal/undo", "key": "user-KEY"},
    }
    return saga_script([{"name": name, "input": {"order": 1}, **calls} for name in "abc"], "?wait=30s")


def sagas(settings: Settings) -> None:
    """Three-step sagas from start to end, through each node in turn, beside etcd's puts"""
    with Lab(settings) as lab:
        trio, etcd = Trio(lab, routes=""), Etcd(lab)

        def ours() -> float:
            return mean(
                wrk.run(lab, node.api, three_steps(), 64, settings.seconds).rate for node in trio.nodes
            )

        rates = take_turns(min(settings.rounds, 3), {"Ringway": ours, "etcd": partial(etcd.puts, 64)})
        if trio.nodes[0].ask("/v1/sagas?state=compensated")["sagas"]:
            raise RuntimeError("some sagas failed")
        HEADLINES["Three-step sagas, against etcd's puts"] = ratio(rates["Ringway"], rates["etcd"])[0]
        print_rates(rates, "etcd")


def fill_with_waiting(lab: Lab, trio: Trio, at_least: int) -> int:
    step: dict[str, object] = {
        "name": "a",
        "action": {"path": "/", "service": "down"},
        "retry": {"initial_delay": "1h"},
    }
    count = 0
    while count < at_least:
        count += wrk.run(lab, trio.nodes[0].api, saga_script([step]), 64, 1).requests
    return count


def waiting(settings: Settings) -> None:
    """Memory with 100,000 sagas that wait to retry"""
    with Lab(settings) as lab:
        trio = Trio(lab, routes=f"services.down.url = 'http://127.0.0.1:{free_port()}'")
        count = fill_with_waiting(lab, trio, 100_000)
        time.sleep(5)
        before = trio.cpu_seconds()
        time.sleep(5)
        idle = f"{(trio.cpu_seconds() - before) / 15:.1%}"
        print_table(
            ["sagas", "peak memory", "CPU per node"], [[f"{count:,}", f"{trio.peak_memory():.0f} MiB", idle]]
        )


def join(settings: Settings) -> None:
    """A fourth node joins, under 500 actor requests a second"""
    with Lab(settings) as lab:
        trio = Trio(lab, routes="routes.all = { path = '/', mode = 'actor' }")
        with Traffic([node.port for node in trio.nodes], 500) as traffic:
            time.sleep(2)
            joiner, began = Node(lab, "n3", trio.app, trio.nodes, trio.config, None), len(traffic.exchanges)
            time.sleep(2)
        moved = {key for key in range(KEYS) if joiner.ask(f"/v1/owners?key=user-{key}")["owners"] == ["n3"]}
        groups = {
            "before the join": traffic.exchanges[100 : began - 100],
            "keys that stay": [sent for sent in traffic.exchanges[began - 100 :] if sent.key not in moved],
            "keys that move": [sent for sent in traffic.exchanges[began - 100 :] if sent.key in moved],
        }
        rows = [
            [
                name,
                len(group),
                sum(sent.status != 200 for sent in group),
                f"{max(sent.seconds for sent in group) * 1000:.1f} ms",
            ]
            for name, group in groups.items()
        ]
        print_table(["", "requests", "failed", "slowest"], rows)
