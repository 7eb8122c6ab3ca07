"""Callers that use every feature at once, through any node, and write down what they are told."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Callable, Coroutine, Sequence
from urllib.parse import urlsplit

import aiohttp

from .history import Call, History
from .hosts import Host

COUNTERS = [f"c{number}" for number in range(8)]
# Longer than any fault lasts, so that no order is still on its way when its caller gives up.
PATIENCE = aiohttp.ClientTimeout(total=75)


class Callers:
    def __init__(self, hosts: Sequence[Host], history: History) -> None:
        self.hosts, self.history, self.numbers = hosts, history, itertools.count()
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True, limit=0), timeout=PATIENCE
        )
        self.is_done = False

    async def send(
        self, method: str, url: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Call:
        began, headers = time.monotonic(), {"Authorization": "Bearer chaos", **(headers or {})}
        try:
            async with self.session.request(method, url, json=body, headers=headers) as reply:
                status, answer = reply.status, json.loads(await reply.read() or "null")
        except aiohttp.ClientConnectorError:
            status, answer = 0, {"outcome": "not_sent"}
        except (aiohttp.ClientError, TimeoutError):
            status, answer = 0, None
        return Call("", began, time.monotonic(), status, answer, urlsplit(url).hostname or "")

    async def api(self, method: str, target: str, body: object = None) -> Call:
        return await self.send(method, random.choice(self.hosts).api + target, body)

    async def post(
        self, kind: str, subject: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Call:
        return self.note(
            kind,
            subject,
            await self.send("POST", f"{random.choice(self.hosts).gateway}/{kind}/{subject}", body, headers),
        )

    def note(self, kind: str, subject: str, call: Call) -> Call:
        call.subject = subject
        self.history.calls[kind].append(call)
        return call

    async def keep_calling(self) -> None:
        """At a steady rate, so that a node that hangs holds up no other's callers."""
        rates = {
            self.sticky: 30,
            self.count: 30,
            self.lead: 30,
            self.pay: 10,
            self.publish: 30,
            self.start_saga: 6,
            self.retry_dead_letters: 3,
        }
        await asyncio.gather(
            *map(self.repeat, rates, rates.values()),
            *map(self.keep_pausing, ["keyed", "serial"]),
            *(self.keep_pausing("keyed", host) for host in self.hosts[:2]),
        )

    async def repeat(self, work: Callable[[str], Coroutine[None, None, None]], rate: int) -> None:
        async with asyncio.TaskGroup() as calls:
            while not self.is_done:
                calls.create_task(work(str(next(self.numbers))))
                await asyncio.sleep(random.expovariate(rate))

    async def sticky(self, name: str) -> None:
        await self.post("sticky", name, name * (int(name) % 500), {"Ringway-Key": name})

    async def count(self, _: str) -> None:
        await self.post("counter", random.choice(COUNTERS))

    async def lead(self, name: str) -> None:
        await self.post("leader", name)

    async def pay(self, name: str) -> None:
        async def attempt(delay: float) -> None:
            await asyncio.sleep(delay)
            await self.post("pay", name, None, {"Idempotency-Key": name})

        await asyncio.gather(*map(attempt, [0, 0.01, 5]))

    async def publish(self, name: str) -> None:
        queue = random.choice(["keyed", "serial"])
        events = [
            {"id": f"{name}-{n}", "key": f"k{random.randrange(20)}", "data": 10**20 + int(name)}
            for n in range(3)
        ]
        self.note(queue, name, await self.api("POST", f"/v1/queues/{queue}/batch", {"events": events}))

    async def start_saga(self, name: str) -> None:
        def step(number: int) -> object:
            do, undo = (
                {"path": f"/internal/{verb}/{name}", "key": f"{name}-{number}"} for verb in ["do", "undo"]
            )
            verdict = "refuse" if random.random() < 0.15 else "agree"
            policy = {
                "timeout": "3s",
                "retry": {"max_attempts": 3},
                "compensation_retry": {"max_delay": "2s"},
            }
            return {"name": str(number), "input": verdict, "action": do, "compensation": undo, **policy}

        self.note(
            "saga",
            name,
            await self.api("PUT", f"/v1/sagas/{name}", {"steps": [step(number) for number in range(3)]}),
        )

    async def retry_dead_letters(self, _: str) -> None:
        queue = random.choice(["keyed", "serial"])
        self.note("retry", queue, await self.api("POST", f"/v1/queues/{queue}/dead-letters/retry", {}))

    async def resume(self, queue: str, node: str = "") -> Call:
        return await self.api("POST", f"/v1/queues/{queue}/resume{node and f'?node={node}'}")

    async def keep_pausing(self, queue: str, host: Host | None = None) -> None:
        while not self.is_done:
            node = host.name if host else ""
            pause = await self.api("POST", f"/v1/queues/{queue}/pause{node and f'?node={node}'}")
            await asyncio.sleep(random.choice([0.2] * 9 + [4]))
            if pause.status == 200:
                self.history.pauses[queue, node].append((pause.ended, time.monotonic()))
            while (resume := await self.resume(queue, node)).status != 200:
                # One that failed may yet take effect, and must not undo the next pause.
                await asyncio.sleep(0.1 if resume.was_not_sent else 10)
            await asyncio.sleep(0.5)
