"""Greedy callers. Each flood has a process of its own, so that it does not slow the bystanders' event loop.

It goes on until its standard input is closed, and then prints how often it got each status, as JSON."""

import asyncio
import contextlib
import itertools
import json
import os
import resource
import socket
import sys
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable

MIB = 1 << 20
# The longest that a flood lasts, should nobody stop it.
MOST_SECONDS = 60
BULK_QUEUE, EVENTS_PER_BATCH = "bulk", 4
UNFINISHED = bytes(MIB - 1)
STATUSES = Counter[str]()


def head(target: str, length: int, *headers: str) -> bytes:
    lines = [f"POST {target} HTTP/1.1", "Host: chaos", f"Content-Length: {length}", *headers]
    return "".join(f"{line}\r\n" for line in [*lines, ""]).encode()


async def post(address: str, port: int, target: str, body: bytes, *headers: str) -> str:
    """Returns the status, which is 0 if there was no reply."""
    status = "0"
    with contextlib.suppress(OSError, IndexError):
        reader, writer = await asyncio.open_connection(address, port, limit=MIB)
        with contextlib.closing(writer):
            writer.write(
                head(target, len(body), "Connection: close", "Authorization: Bearer chaos", *headers)
            )
            writer.write(body)
            status = (await reader.readline()).split()[1].decode()
            await reader.read()
    return status


async def repeat(
    callers: int, stop: asyncio.Event, call: Callable[[], Awaitable[str]], seconds: int = 30
) -> None:
    async def keep_calling() -> None:
        while not stop.is_set():
            try:
                STATUSES[await asyncio.wait_for(call(), seconds)] += 1
            except TimeoutError:
                STATUSES["timeout"] += 1

    await asyncio.gather(*(keep_calling() for _ in range(callers)))


async def hold(address: str, count: int, stop: asyncio.Event, opening: Callable[[], list[bytes]]) -> None:
    """Keeps connections open, each after it has sent an opening."""
    loop = asyncio.get_running_loop()

    async def hold_one() -> None:
        with socket.socket() as connection, contextlib.suppress(OSError):
            connection.setblocking(False)
            await loop.sock_connect(connection, (address, 8080))
            STATUSES["opened"] += 1
            for piece in opening():
                await loop.sock_sendall(connection, piece)
            await stop.wait()

    holders = [asyncio.create_task(hold_one()) for _ in range(count)]
    await stop.wait()
    for holder in holders:
        holder.cancel()


def new_key() -> str:
    return f"Idempotency-Key: {uuid.uuid4()}"


async def repeated_key(addresses: list[str], stop: asyncio.Event) -> None:
    key, targets = new_key(), itertools.cycle(addresses)
    await post(addresses[0], 8080, "/repeated", b"", key)
    await repeat(300, stop, lambda: post(next(targets), 8080, "/repeated", b"", key))


async def new_keys(addresses: list[str], stop: asyncio.Event) -> None:
    targets = itertools.cycle(addresses)
    await repeat(48, stop, lambda: post(next(targets), 8080, "/large", b"", new_key()))


async def keyed_uploads(addresses: list[str], stop: asyncio.Event) -> None:
    await hold(addresses[0], 1000, stop, lambda: [head("/large", MIB, new_key()), UNFINISHED])


async def sticky_uploads(addresses: list[str], stop: asyncio.Event) -> None:
    await hold(addresses[0], 1000, stop, lambda: [head("/upload", MIB), UNFINISHED])


async def idle_callers(addresses: list[str], stop: asyncio.Event) -> None:
    await hold(addresses[0], 4200, stop, list)


async def large_batches(addresses: list[str], stop: asyncio.Event) -> None:
    batch = json.dumps({"events": [{"key": "k", "data": "x" * (MIB - 100)}] * EVENTS_PER_BATCH}).encode()
    targets = itertools.cycle(addresses)
    await repeat(48, stop, lambda: post(next(targets), 8081, f"/v1/queues/{BULK_QUEUE}/batch", batch))


async def steady_batches(addresses: list[str], stop: asyncio.Event) -> None:
    """About 4 MB a second, which soon fills what a replica can hold without saving."""
    batch = json.dumps({"events": [{"key": "k", "data": "x" * 100_000}] * EVENTS_PER_BATCH}).encode()

    async def publish() -> str:
        await asyncio.sleep(0.1)
        return await post(addresses[2], 8081, f"/v1/queues/{BULK_QUEUE}/batch", batch)

    await repeat(1, stop, publish, seconds=2)


FLOODS = {
    flood.__name__: flood
    for flood in [
        repeated_key,
        new_keys,
        keyed_uploads,
        sticky_uploads,
        idle_callers,
        large_batches,
        steady_batches,
    ]
}


async def main(kind: str, addresses: list[str]) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def notice_end_of_input() -> None:
        loop.remove_reader(sys.stdin)
        stop.set()

    loop.add_reader(sys.stdin, notice_end_of_input)
    loop.call_later(MOST_SECONDS, stop.set)
    await FLOODS[kind](addresses, stop)
    print(json.dumps(STATUSES))


if __name__ == "__main__":
    # A real caller has a machine of its own, and takes no processor time from the nodes.
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
