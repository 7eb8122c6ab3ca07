"""An app that records each request in a file before it answers, so that the record outlives `kill -9`.

SIGUSR1 turns its health off or on. On SIGTERM it fails its health check, and exits five seconds later.
"""

import argparse
import asyncio
import contextlib
import signal
import time
from pathlib import Path

WORK = 0.005
GRACE = 5


class App:
    def __init__(self, record: Path, status: int, rate: float) -> None:
        self.record = record.open("ab", buffering=0)
        self.status, self.rate = status, rate
        self.is_healthy = True
        self.free_at = 0.0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                method, target, _ = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
                if target == b"/healthz":
                    status = 200 if self.is_healthy else 500
                else:
                    self.record.write(b"%s %s\n" % (method, target))
                    self.free_at = max(self.free_at, time.monotonic()) + 1 / self.rate
                    await asyncio.sleep(self.free_at - time.monotonic() + WORK)
                    status = self.status
                port = writer.get_extra_info("sockname")[1]
                writer.write(b"HTTP/1.1 %d -\r\nContent-Length: 5\r\n\r\n%05d" % (status, port))

    def toggle_health(self) -> None:
        self.is_healthy = not self.is_healthy


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("record", type=Path)
    parser.add_argument("--status", type=int, default=200)
    parser.add_argument("--rate", type=float, default=float("inf"), help="the most requests per second")
    options = parser.parse_args()

    app, stopping = App(options.record, options.status, options.rate), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, app.toggle_health)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    await asyncio.start_server(app.serve, "127.0.0.1", options.port, backlog=4096)
    await stopping.wait()
    app.is_healthy = False
    await asyncio.sleep(GRACE)


if __name__ == "__main__":
    asyncio.run(main())
