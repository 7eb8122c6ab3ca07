"""Each stated limit of the API and the gateway, at it and far above it, under a cap on memory and time."""

import contextlib
import json
import os
import resource
import socket
import time
from collections.abc import Callable, Iterator

from benchmarks.contenders import Node, fetch, static_app
from lab import MIB, Lab, call, until

MOST_MEMORY, MOST_SECONDS = 400, 10
CONFIG = "routes.pay = { path = '/pay', idempotency = { caller = 'none' } }"
QUEUE = "/v1/queues/q"


def text(size: int) -> str:
    """As JSON, it has this many bytes."""
    return "x" * (size - 2)


def limits_of(node: Node) -> Iterator[tuple[str, int, Callable[[int], int]]]:
    """A name, the most that is allowed, and a call with that much, which gives its status."""

    def api(method: str, target: str, body: object) -> int:
        return call(method, f"http://127.0.0.1:{node.api}{target}", body)[0]

    def gateway(target: str, body: object, headers: dict[str, str]) -> int:
        return call("POST", f"http://127.0.0.1:{node.port}{target}", body, headers)[0]

    def publish(**fields: object) -> int:
        return api("POST", f"{QUEUE}/events", {"key": "k", "data": 0, **fields})

    def batch_of(size: int) -> int:
        events = [{"key": "k", "data": text(size // 5)} for _ in range(4)] + [{"key": "k", "data": ""}]
        events[4]["data"] = "x" * (size - len(json.dumps({"events": events})))
        return api("POST", f"{QUEUE}/batch", {"events": events})

    def saga(name: str, count: int = 1, **fields: object) -> int:
        steps = [{"name": str(n), "action": {"path": "/internal"}, **fields} for n in range(count)]
        return api("PUT", f"/v1/sagas/{name}", {"steps": steps})

    fence = node.ask("/v1/roles/primary")["fence"]
    yield "an event's data", MIB, lambda n: publish(data=text(n))
    yield "an event's key", 1024, lambda n: publish(key="k" * n)
    yield "an event's id", 256, lambda n: publish(id="i" * n)
    yield "days of delay", 3660, lambda n: publish(delay=f"{n}d")
    yield (
        "events in a batch",
        1000,
        lambda n: api("POST", f"{QUEUE}/batch", {"events": [{"key": "k", "data": 0}] * n}),
    )
    yield "bytes in a batch", 4 * MIB, batch_of
    yield (
        "dead letters in a call",
        1000,
        lambda n: api("POST", f"{QUEUE}/dead-letters/retry", {"seqs": [1] * n}),
    )
    yield "a queue's name", 128, lambda n: api("PUT", f"/v1/queues/{'q' * n}", {"path": "/internal"})
    yield "a queue's path", 2048, lambda n: api("PUT", "/v1/queues/p", {"path": "/internal/".ljust(n, "x")})
    yield "a page", 1000, lambda n: api("GET", f"{QUEUE}/events?limit={n}", None)
    yield (
        "an actor's state",
        MIB,
        lambda n: api("PUT", f"/v1/actors/a/{n}", {"state": text(n), "version": 0, "fence": fence}),
    )
    yield "an actor's key", 1024, lambda n: api("GET", f"/v1/actors/a/{'k' * n}", None)
    yield "steps", 100, lambda n: saga(f"steps-{n}", n)
    yield "a saga's input", MIB, lambda n: saga(f"input-{n}", input=text(n))
    yield "a saga's id", 256, lambda n: saga("s" * n)
    yield "an idempotency key", 256, lambda n: gateway("/pay", None, {"Idempotency-Key": "k" * n})
    yield "a keyed request", MIB, lambda n: gateway("/pay", text(n), {"Idempotency-Key": str(n)})
    yield "a routing key", 1024, lambda n: gateway("/", None, {"Ringway-Key": "k" * n})


def pushed(lab: Lab) -> None:
    """Limits hold exactly, and a node outlasts idle connections, slow senders and having no descriptors"""
    node = Node(lab, "n1", static_app(lab).port, config=CONFIG, core=None, expect=1)
    until("it leads", lambda: node.ask("/v1/roles/primary").get("is_leader"))
    node.tell("PUT", QUEUE, {"path": "/internal", "start_paused": True})

    def is_working() -> bool:
        published = call(
            "POST", f"http://127.0.0.1:{node.api}{QUEUE}/events", {"key": "k", "data": 0}, limit=2
        )
        return (published[0], call("GET", f"http://127.0.0.1:{node.port}/", limit=2)[0]) == (202, 200)

    for name, most, attempt in limits_of(node):
        started = time.monotonic()
        at, past, far = attempt(most), attempt(most + 1), attempt(most * 50)
        # A sender that goes on long after its refusal has its connection closed, and gets no status.
        assert 200 <= at < 300 and 400 <= past < 500 and (far == 0 or 400 <= far < 500), (name, at, past, far)
        assert time.monotonic() - started < MOST_SECONDS, name
    deep = "[" * 500_000 + "]" * 500_000
    assert b"seq" in fetch(node.api, f"{QUEUE}/events", f'{{"key": "k", "data": {deep}}}')

    with connections(node.port, 10_000), connections(node.api, 200) as slow:
        length = f"Content-Length: {4 * MIB}"
        for sender in slow:
            sender.sendall(f"POST {QUEUE}/batch HTTP/1.1\r\nHost: localhost\r\n{length}\r\n\r\n{{".encode())
        assert is_working()
    descriptors = f"/proc/{node.process.popen.pid}/fd"
    until("they are closed", lambda: len(os.listdir(descriptors)) < 100)
    resource.prlimit(node.process.popen.pid, resource.RLIMIT_NOFILE, (200, 200))
    with connections(node.port, 400):
        until("it has no descriptors", lambda: len(os.listdir(descriptors)) >= 199)
        before = node.process.cpu_seconds()
        time.sleep(2)
        assert node.process.cpu_seconds() - before < 1, "it spins"
    until("it works again", is_working, MOST_SECONDS)
    assert node.process.memory() < MOST_MEMORY, node.process.memory()
    print(f"Its memory peaked at {node.process.memory():.0f} MiB.")


@contextlib.contextmanager
def connections(port: int, count: int) -> Iterator[list[socket.socket]]:
    with contextlib.ExitStack() as opened:
        yield [opened.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(count)]
