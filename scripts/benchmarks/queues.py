"""Queues: three nodes, and events of 256 bytes over 10,000 keys. Everything shares the machine's cores."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from statistics import mean, median

from lab import HEADLINES, MIB, Lab, Settings, print_rates, print_table, ratio, take_turns, until

from . import wrk
from .contenders import Node
from .rivals import VALUE, Etcd, JetStream
from .trio import Trio

QUEUE = "/v1/queues/q"
# With its quotes, `data` has 256 bytes.
EVENT = wrk.literal(json.dumps({"key": "user-%d", "data": VALUE[2:]}))
SINGLES = wrk.cycle(f'wrk.format("POST", "{QUEUE}/events", nil, string.format({EVENT}, n))')
BATCH_CONNECTIONS = 8


def batches(keys: Iterable[int] = range(1, 10_001)) -> str:
    return f"""
        local keys = {{{",".join(map(str, keys))}}}
        function batch(n)
          local events = {{}}
          for i = 1, 100 do events[i] = string.format({EVENT}, keys[(n * 100 + i) % #keys + 1]) end
          return '{{"events":[' .. table.concat(events, ",") .. "]}}"
        end
    """ + wrk.cycle(f'wrk.format("POST", "{QUEUE}/batch", nil, batch(n))', 100)


BATCHES = batches()


def trio_with_queue(lab: Lab, app: int | None = None) -> Trio:
    trio = Trio(lab, app=app, routes="")
    trio.nodes[0].tell("PUT", QUEUE, {"path": "/internal/q"})
    return trio


def await_drained(node: Node, queue: str = QUEUE) -> float:
    return until("the queue has drained", lambda: node.ask(queue)["depth"] == 0, limit=900)


def publish(settings: Settings) -> None:
    """Single durable publishes through each node in turn, beside etcd's puts over HTTP"""
    with Lab(settings) as lab:
        trio, etcd = trio_with_queue(lab), Etcd(lab)

        def publishes(connections: int, verb: str) -> float:
            trio.nodes[0].tell("POST", f"{QUEUE}/{verb}")
            rate = wrk.through_each(lab, [node.api for node in trio.nodes], SINGLES, connections)
            trio.nodes[0].tell("POST", f"{QUEUE}/resume")
            await_drained(trio.nodes[0])
            return rate

        for connections, title in [(64, "64 connections"), (1, "one connection")]:
            contenders = {
                "Ringway, paused": partial(publishes, connections, "pause"),
                "Ringway, delivering too": partial(publishes, connections, "resume"),
                "etcd": partial(etcd.puts, connections),
            }
            rates = take_turns(min(settings.rounds, 3), contenders)
            HEADLINES[f"Durable writes, {title}, against etcd"] = ratio(
                rates["Ringway, paused"], rates["etcd"]
            )[0]
            print(f"\n{title}\n")
            print_rates(rates, "etcd")


def delivery(settings: Settings) -> None:
    """Events a second in batches of 100, from publish to acknowledged delivery, through each node in turn"""
    with Lab(settings) as lab:
        trio, jetstream = trio_with_queue(lab), JetStream(lab)

        def ours(node: Node) -> float:
            before = node.ask(QUEUE)["totals"]["delivered"]
            seconds = wrk.run(
                lab, node.api, BATCHES, BATCH_CONNECTIONS, settings.seconds
            ).seconds + await_drained(node)
            return float(node.ask(QUEUE)["totals"]["delivered"] - before) / seconds

        def theirs(port: int) -> float:
            return jetstream.throughput(port, BATCH_CONNECTIONS, settings.seconds).rate

        contenders = {
            "Ringway": lambda: mean(map(ours, trio.nodes)),
            "JetStream": lambda: mean(map(theirs, jetstream.ports)),
        }
        rates = take_turns(min(settings.rounds, 3), contenders)
        HEADLINES["Events published and delivered, against JetStream"] = ratio(
            rates["Ringway"], rates["JetStream"]
        )[0]
        print_rates(rates, "JetStream")


def promptness(settings: Settings) -> None:
    """From the start of a publish until the app has the event, on an idle cluster"""
    arrivals: SimpleQueue[float] = SimpleQueue()

    class App(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            arrivals.put(time.monotonic())
            self.wfile.write(b"HTTP/1.1 204 No Content\r\n\r\n")

    with Lab(settings) as lab, ThreadingHTTPServer(("127.0.0.1", 0), App) as app:
        threading.Thread(target=app.serve_forever, daemon=True).start()
        trio, times = trio_with_queue(lab, app.server_port), []
        for number in range(300):
            time.sleep(0.02)
            started = time.monotonic()
            trio.nodes[number % 3].tell(
                "POST", f"{QUEUE}/events", {"key": f"user-{number}", "data": VALUE[2:]}
            )
            times.append((arrivals.get(timeout=10) - started) * 1000)
        app.shutdown()
        print_table(
            ["median", "99th percentile"], [[f"{median(times):.1f} ms", f"{sorted(times)[296]:.1f} ms"]]
        )


def backlog(settings: Settings) -> None:
    """A paused backlog, through `kill -9` of every node. It needs about 13 GiB of disk"""
    rows = []
    for size in [1_000_000, 10_000_000]:
        with Lab(settings) as lab:
            trio = trio_with_queue(lab)
            node = trio.nodes[0]
            node.tell("POST", f"{QUEUE}/pause")
            publishing = fill(lab, trio, size)
            # The batches that wrk had in flight when it stopped are stored too.
            time.sleep(1)
            depth = node.ask(QUEUE)["depth"]
            memory, full = trio.peak_memory(), disk(trio)
            for each in trio.nodes:
                each.process.kill()
            started = time.monotonic()
            for number, each in enumerate(trio.nodes):
                each.start(trio.nodes[:number])
            until("it serves", partial(is_serving, node))
            restart = time.monotonic() - started
            trio.await_whole()
            node.tell("POST", f"{QUEUE}/resume")
            draining = depth / await_drained(node)
            lost = depth - node.ask(QUEUE)["totals"]["delivered"]
            node.tell("POST", f"{QUEUE}/pause")
            fill(lab, trio, size // 2)
            rates = [f"{publishing:,.0f}", f"{draining:,.0f}", f"{max(memory, trio.peak_memory()):.0f} MiB"]
            rows.append(
                [f"{depth:,}", *rates, f"{restart:.1f} s", lost, f"{full:,.0f} MiB", f"{disk(trio):,.0f} MiB"]
            )
    rates = ["published a second", "drained a second", "peak memory"]
    print_table(["events", *rates, "restart", "lost", "disk when full", "drained, then half full"], rows)


def held(settings: Settings) -> None:
    """How long an event waits just after each kind of change, by how much is held for another member"""
    sizes = [0, 1_000_000, 10_000_000]
    waits = [waits_beside_held(settings, size) for size in sizes]
    rows = [[case, *(f"{median(each[case]):,.0f} ms" for each in waits)] for case in waits[0]]
    print_table(["just after", *(f"{size:,} held" for size in sizes)], rows)


def waits_beside_held(settings: Settings, size: int) -> dict[str, list[float]]:
    with Lab(settings) as lab:
        trio = trio_with_queue(lab)
        holder = trio.store_leader()
        node, other = trio.besides(holder)
        owners = {n: node.ask(f"/v1/owners?key=user-{n}&n=2")["owners"] for n in range(3000)}

        def keys_of(*heirs: Node) -> list[str]:
            return [f"user-{n}" for n in owners if owners[n] == [heir.name for heir in heirs]]

        def publish_one(key: str) -> int:
            return int(other.tell("POST", f"{QUEUE}/events", {"key": key, "data": 1})["seq"])

        def order(path: str, body: object = None) -> Callable[[], object]:
            return partial(other.tell, "POST", path, body)

        (stays, *bad), (moves, *_) = keys_of(node, holder), keys_of(other, node)
        other.tell("PUT", QUEUE, {"path": "/internal/q", "retain": "1h"})
        other.tell("POST", f"{QUEUE}/pause")
        letters = {key: publish_one(key) for key in bad[: settings.rounds]}
        for seq in letters.values():
            other.tell("POST", f"{QUEUE}/dead-letters", {"seq": seq})
        other.tell("POST", f"{QUEUE}/pause?node={holder.name}")
        other.tell("POST", f"{QUEUE}/resume")
        if size:
            fill(lab, trio, size, batches(n for n in owners if owners[n][0] == holder.name))

        def wait(key: str, *changes: Callable[[], object]) -> float:
            other.tell("POST", f"/v1/members/{other.name}/undrain")
            # Until every node has scanned all that it has to.
            time.sleep(3)
            depth = other.ask(QUEUE)["depth"]
            for change in changes:
                change()
            started = time.monotonic()
            publish_one(key)
            until("it is delivered", lambda: other.ask(QUEUE)["depth"] == depth, limit=120, pause=0.002)
            return (time.monotonic() - started) * 1000

        def wait_behind_letter() -> float:
            key, seq = letters.popitem()
            return wait(key, order(f"{QUEUE}/dead-letters/retry", {"seqs": [seq]}))

        def restart() -> None:
            node.process.popen.terminate()
            node.process.popen.wait()
            node.start([other])

        drain = order(f"/v1/members/{other.name}/drain")
        cases: dict[str, Callable[[], float]] = {
            "nothing": partial(wait, stays),
            "a pause and a resume": partial(wait, stays, order(f"{QUEUE}/pause"), order(f"{QUEUE}/resume")),
            "other keys move to its node": partial(wait, stays, drain),
            "its key moves": partial(wait, moves, drain),
            "its key's dead letter is retried": wait_behind_letter,
            "a replay of its key": partial(wait, stays, order(f"{QUEUE}/replay", {"key": stays})),
            "its node starts again": partial(wait, stays, restart),
        }
        return take_turns(settings.rounds, cases)


def is_serving(node: Node) -> bool:
    return "depth" in node.ask(QUEUE)


def fill(lab: Lab, trio: Trio, size: int, script: str = BATCHES) -> float:
    """Returns the events a second."""
    node, seconds = trio.store_leader(), 0.0
    while (depth := node.ask(QUEUE)["depth"]) < size:
        seconds += wrk.run(lab, node.api, script, BATCH_CONNECTIONS, 1).seconds
    return float(depth) / seconds


def disk(trio: Trio) -> float:
    return max(sum(file.stat().st_blocks for file in node.data.iterdir()) for node in trio.nodes) * 512 / MIB
