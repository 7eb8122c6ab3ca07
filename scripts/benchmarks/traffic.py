"""Sends requests at a fixed rate, however slowly they are answered, and never repeats one."""

import asyncio
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

KEYS = 101
LONGEST_RUN = 120
LONGEST_WAIT = 40

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class Exchange:
    method: str
    key: int
    # 0 when the connection failed or there was no reply in time.
    status: int = 0
    seconds: float = 0
    # From the app, its port.
    body: bytes = b""


class Traffic:
    """Runs on a thread of its own for the length of a `with` block, and then waits for the last replies."""

    def __init__(self, ports: Sequence[int], rate: int, methods: Sequence[str] = ("GET", "POST")) -> None:
        self.exchanges: list[Exchange] = []
        self._ports, self._rate, self._methods = ports, rate, methods
        self._idle: dict[int, list[Connection]] = {port: [] for port in ports}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def failed(self, method: str) -> list[Exchange]:
        return [sent for sent in self.exchanges if sent.method == method and sent.status != 200]

    async def _run(self) -> None:
        started = time.monotonic()
        async with asyncio.TaskGroup() as requests:
            for number in range(self._rate * LONGEST_RUN):
                await asyncio.sleep(started + number / self._rate - time.monotonic())
                if self._stop.is_set():
                    break
                requests.create_task(self._send(number))
        for _, writer in sum(self._idle.values(), []):
            writer.close()

    async def _send(self, number: int) -> None:
        turn, port = divmod(number, len(self._ports))
        exchange = Exchange(self._methods[turn % len(self._methods)], number % KEYS)
        self.exchanges.append(exchange)
        started = time.monotonic()
        try:
            await asyncio.wait_for(self._exchange(self._ports[port], number, exchange), LONGEST_WAIT)
        except (OSError, asyncio.IncompleteReadError):
            exchange.status = 0
        exchange.seconds = time.monotonic() - started

    async def _exchange(self, port: int, number: int, exchange: Exchange) -> None:
        idle = self._idle[port]
        while idle and idle[-1][0].at_eof():
            idle.pop()[1].close()
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        headers = f"Host: shop\r\nRingway-Key: user-{exchange.key}\r\nContent-Length: 0\r\n"
        writer.write(f"{exchange.method} /orders/{number} HTTP/1.1\r\n{headers}\r\n".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        length = re.search(rb"content-length: (\d+)", head)
        exchange.status = int(head[9:12])
        exchange.body = await reader.readexactly(int(length[1]) if length else 0)
        if b"connection: close" in head:
            writer.close()
        else:
            idle.append((reader, writer))
