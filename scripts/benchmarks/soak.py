"""Half an hour of every feature at once."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from lab import Lab, Settings, print_table

from . import wrk
from .actors import ROUTES, three_steps
from .queues import QUEUE, disk
from .scale import metric
from .trio import Trio

MINUTES = 30
# What is kept must expire well within the run, or it could never be level.
CONFIG = """
routes.pay = { path = '/pay', idempotency = { caller = 'none', expiry = '30s' } }
sagas.retain = '30s'
"""
PACED = "function delay() return 40 end\n"


def soak(settings: Settings) -> None:
    """The highest of three nodes, under sticky, actor, keyed, queue and saga load"""
    with Lab(settings) as lab, ThreadPoolExecutor(5) as pool:
        trio, rows, count = Trio(lab, CONFIG, routes=ROUTES), [], 0
        trio.nodes[0].tell("PUT", QUEUE, {"path": "/internal/q", "retain": "30s", "id_window": "30s"})
        for minute in range(1, MINUTES + 1):
            node, fresh = trio.nodes[minute % 3], f'"{minute}-" .. n'
            event = f"""'{{"key": "' .. n .. '", "data": 0, "id": "' .. {fresh} .. '"}}'"""
            loads = [
                (node.port, wrk.stream(f'wrk.format("GET", "/stick/" .. {fresh})')),
                (node.port, wrk.stream(f'wrk.format("POST", "/carts/" .. {fresh})')),
                (node.port, wrk.stream(f'wrk.format("POST", "/pay", {{ ["Idempotency-Key"] = {fresh} }})')),
                (node.api, wrk.stream(f'wrk.format("POST", "{QUEUE}/events", nil, {event})')),
                (node.api, three_steps()),
            ]
            running = [pool.submit(wrk.run, lab, port, PACED + script, 4, 60) for port, script in loads]
            count += sum(load.result().requests for load in running)
            if minute == 1 or minute % 5 == 0:
                # So that idle connections have closed.
                time.sleep(2)
                memory = max(node.process.memory("VmRSS") for node in trio.nodes)
                descriptors = max(len(os.listdir(node.process.files / "fd")) for node in trio.nodes)
                tasks = max(metric(node, "tasks") for node in trio.nodes)
                rows.append(
                    [
                        minute,
                        f"{count:,}",
                        f"{memory:.0f} MiB",
                        descriptors,
                        f"{tasks:.0f}",
                        f"{disk(trio):.0f} MiB",
                    ]
                )
        print_table(["minute", "requests", "memory", "descriptors", "tasks", "disk"], rows)
