"""How soon a crash is noticed, and what gossip costs."""

import random
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from lab import CONTENDER_CORE, REPOSITORY, Lab, Settings, free_port, print_table, until

from .contenders import Node, await_ring, static_app

SIZE = 5


def detection(settings: Settings) -> None:
    """From `kill -9` of one of five idle nodes until no other holds it, at defaults"""
    rounds = [(ringway_seconds(settings), serf_seconds(settings)) for _ in range(settings.rounds)]
    ringway, serf = zip(*rounds, strict=True)
    rows = [
        [
            name,
            f"{median(times):.1f} s",
            f"{min(times):.1f} to {max(times):.1f} s",
            f"{median(times) / median(serf):.2f}",
        ]
        for name, times in [("Ringway", ringway), ("Serf", serf)]
    ]
    print_table(["contender", "median", "range", "against Serf"], rows)


def settle() -> None:
    """Lets the joins die down, and puts the kill at a random point of the probe cycle."""
    time.sleep(2 + random.random() * 2)


def ringway_seconds(settings: Settings) -> float:
    with Lab(settings) as lab:
        app = static_app(lab).port
        nodes: list[Node] = []
        for number in range(SIZE):
            nodes.append(Node(lab, f"n{number}", app, nodes[:1]))
        await_ring(nodes, SIZE)
        settle()
        nodes.pop().process.kill()
        return await_ring(nodes, SIZE - 1)


def serf_seconds(settings: Settings) -> float:
    """Read from each agent's log, since running `serf members` over and over would slow the agents."""
    with Lab(settings) as lab:
        ports, logs, agents = [free_port() for _ in range(SIZE)], [lab.file() for _ in range(SIZE)], []
        for number, (port, log) in enumerate(zip(ports, logs, strict=True)):
            flags = f"-node=n{number} -bind=127.0.0.1:{port} -rpc-addr=127.0.0.1:{free_port()}"
            join = f"-retry-join=127.0.0.1:{ports[0]} -retry-interval=1s"
            agents.append(lab.start(f"serf agent {flags} {join}".split(), CONTENDER_CORE, log=log))

        def all_logged(text: str, count: int, logs: Sequence[Path]) -> bool:
            return all(log.read_text().count(text) >= count for log in logs)

        until("Serf's agents have met", lambda: all_logged("EventMemberJoin", SIZE, logs))
        settle()
        agents[-1].kill()
        return until("Serf notices", lambda: all_logged(f"EventMemberFailed: n{SIZE - 1}", 1, logs[:-1]))


def simulation(_: Settings) -> None:
    """The gossip core with 1% loss for ten simulated minutes"""
    subprocess.run(["cargo", "bench", "--quiet", "--bench", "gossip"], cwd=REPOSITORY, check=True)
