"""The app beside each node. It records every request, and has no lock or check of its own."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from .history import Call, History, Visit
from .hosts import HERE, Host

QUEUES = ["keyed", "serial", "sent"]
MAX_ATTEMPTS = 2
# What the floods are answered with.
LARGE_REPLY = bytes(250 << 10)
Send = Callable[[str, str, object], Awaitable[Call]]


def line_of(queue: str, event: Visit) -> str:
    """Events of one line come in order."""
    return "" if queue == "serial" else str(event.body["key"])


class App:
    def __init__(self, host: Host, history: History, send: Send) -> None:
        self.host, self.history, self.send = host, history, send
        self.is_awake = asyncio.Event()
        self.is_awake.set()
        self.running: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        self.server = web.Server(self.handle, access_log=None)
        # The backlog is uvicorn's. A flood overflows asyncio's 100, and bystanders then wait to connect.
        self.listener = await asyncio.get_running_loop().create_server(
            self.server, HERE, self.host.app_port, backlog=2048
        )

    def crash(self) -> None:
        self.listener.close()
        for task in self.running:
            task.cancel()
        for connection in self.server.connections:
            if connection.transport:
                connection.transport.abort()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        began, (kind, _, subject) = (
            time.monotonic(),
            request.path.removeprefix("/internal").lstrip("/").partition("/"),
        )
        try:
            if kind in ["upload", "large", "repeated"]:
                await request.release()
                return web.Response(body=LARGE_REPLY)
            body = json.loads(await request.read() or "null")
        except OSError:
            return web.Response(status=400)
        fence = int(request.headers.get("Ringway-Fence", 0))
        parts = [(event["id"], event) for event in body["events"]] if kind in QUEUES else [(subject, body)]
        visits = [Visit(subject, self.host.name, began, fence, part) for subject, part in parts]
        if kind != "healthz":
            self.history.visits[kind] += visits
        work = asyncio.create_task(self.work(kind, visits[0]))
        self.running.add(work)
        try:
            status, answer = await work
            if kind in QUEUES and status == 200:
                answer = {"failed": self.take_events(kind, visits)}
            else:
                visits[0].status = status
            return web.json_response(answer, status=status)
        finally:
            self.running.discard(work)
            visits[0].ended = time.monotonic()

    def take_events(self, queue: str, events: list[Visit]) -> list[object]:
        """Names a bad event until it has been a dead letter, and takes none that waits behind it."""
        failed: dict[str, object] = {}
        for event in events:
            if (line := line_of(queue, event)) in failed:
                continue
            if event.subject.endswith("00-1") and self.history.refusals[event.subject] <= MAX_ATTEMPTS:
                self.history.refusals[event.subject] += 1
                failed[line] = {"id": event.subject, "error": "not yet"}
            else:
                event.status = 200
        return list(failed.values())

    async def work(self, kind: str, visit: Visit) -> tuple[int, object]:
        await self.is_awake.wait()
        await asyncio.sleep(random.random() / 50)
        if kind == "counter":
            return await self.increment(visit)
        if kind == "do" and visit.body["input"] == "refuse":
            return 422, {}
        if kind in ["do", "undo", "keyed", "serial"] and random.random() < 0.02:
            return 500, {}
        return 200, {"echo": visit.body if kind == "sticky" else None, "at": visit.began}

    async def increment(self, turn: Visit) -> tuple[int, object]:
        state = f"{self.host.api}/v1/actors/counter/{turn.subject}"
        read = await self.send("GET", state, None)
        if read.status != 200:
            return 500, {}
        count = (read.answer["state"] or 0) + 1
        event = {"queue": "sent", "key": turn.subject, "data": count}
        saved = await self.send(
            "PUT",
            state,
            {"state": count, "version": read.answer["version"], "fence": turn.fence, "send": [event]},
        )
        return (200, count) if saved.status == 200 else (500, {})
