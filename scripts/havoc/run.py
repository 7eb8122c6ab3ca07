"""One run: found the cluster, call it, break it again and again, mend it, and read what it holds."""

import asyncio
import shutil
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from random import Random

from lab import REPOSITORY, Lab

from .app import MAX_ATTEMPTS, QUEUES, App
from .callers import COUNTERS, Callers
from .faults import ALONE, FAULTS, World
from .history import History
from .hosts import Host, make_network

RECOVERY_LIMIT = 90


@dataclass
class Plan:
    seed: int
    faults: int
    kinds: Sequence[str]
    seconds: float


async def perform(lab: Lab, plan: Plan) -> History:
    make_network()
    history, voters = History(), [3, 5][plan.seed % 2]
    *hosts, newcomer = everyone = [Host(lab, number, voters) for number in range(1, 7)]
    callers = Callers(hosts, history)
    apps = {host.name: App(host, history, callers.send) for host in everyone}
    world = World(hosts, newcomer, apps, callers, history, Random(plan.seed))
    print(f"Seed {plan.seed}, with {voters} voters.", flush=True)
    for app in apps.values():
        await app.start()
    for host in hosts:
        host.start("--expect=5")
    await until("the store is founded", partial(is_well, world))
    for queue in QUEUES:
        order = "serial" if queue == "serial" else "key"
        settings = {
            "path": f"/internal/{queue}",
            "order": order,
            "max_delay": "500ms",
            "max_attempts": MAX_ATTEMPTS,
        }
        assert (await callers.api("PUT", f"/v1/queues/{queue}", settings)).status == 201
    calling = asyncio.create_task(callers.keep_calling())
    try:
        # So that even the first fault has something to destroy.
        await asyncio.sleep(7)
        await wreak_havoc(world, plan)
        history.calm_since = time.monotonic()
        await asyncio.sleep(5)
        callers.is_done = True
        await calling
        await until("all work has ended", partial(is_drained, callers))
        await read_final_state(callers, history)
    except TimeoutError as error:
        history.accidents.append(str(error))
    finally:
        callers.is_done = True
        await asyncio.wait([calling], timeout=15)
        calling.cancel()
        for app in apps.values():
            app.crash()
        await callers.session.close()
        keep_logs(everyone, history, plan.seed)
    return history


async def wreak_havoc(world: World, plan: Plan) -> None:
    random, deadline, deck = world.random, time.monotonic() + plan.seconds, list[str]()
    while world.history.faults.total() < plan.faults and time.monotonic() < deadline:
        # Dealt like cards, so that even a short run has every kind.
        deck = deck or random.sample(plan.kinds, len(plan.kinds))
        kinds = [deck.pop()]
        if kinds[0] not in ALONE:
            kinds += [kind for kind in deck if kind not in ALONE][: random.randint(0, 2)]
            deck = [kind for kind in deck if kind not in kinds]
        hosts = random.sample(world.hosts, 5)
        if random.random() < 0.5:
            leader = (await world.callers.api("GET", "/v1/cluster")).answer["store"]["leader"]
            hosts.sort(key=lambda host: host.name != leader)
        print(
            time.strftime("%X"),
            *(f"{kind} ({hosts[turn].name})" for turn, kind in enumerate(kinds)),
            flush=True,
        )
        async with AsyncExitStack() as faults:
            for turn, kind in enumerate(kinds):
                await faults.enter_async_context(FAULTS[kind](world, hosts[turn:] + hosts[:turn]))
                world.history.faults[kind] += 1
            await asyncio.sleep(random.choice([0.5, 2, 4, 6]))
        await asyncio.sleep(1.5)
        await until("all is well again", partial(is_well, world))
        await note_rings(world)


async def until(what: str, condition: Callable[[], Awaitable[bool]]) -> None:
    deadline = time.monotonic() + RECOVERY_LIMIT
    while not await condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        await asyncio.sleep(0.25)


async def is_well(world: World) -> bool:
    for host in world.hosts:
        if not host.process or host.process.popen.poll() is not None:
            raise TimeoutError(f"{host.name} has exited")
        cluster = (await world.callers.send("GET", f"{host.api}/v1/cluster")).answer or {}
        if (
            cluster.get("ring_members") != 5
            or not cluster["store"]["available"]
            or cluster["store"]["problem"]
        ):
            return False
    return True


async def note_rings(world: World) -> None:
    key = time.monotonic()
    answers = [
        (await world.callers.send("GET", f"{host.api}/v1/owners?key={key}&n=9")).answer
        for host in world.hosts
    ]
    world.history.rings.append([answer["owners"] for answer in answers])
    world.history.memory += [host.process.memory("VmRSS") for host in world.hosts if host.process]


async def is_drained(callers: Callers) -> bool:
    for queue in QUEUES:
        for host in callers.hosts:
            await callers.resume(queue, host.name)
        await callers.api("POST", f"/v1/queues/{queue}/dead-letters/retry", {})
        view = (await callers.resume(queue)).answer.get("queue", {})
        if view.get("depth") != 0 or view["dead_letters"] != 0:
            return False
    pages = [
        await callers.api("GET", f"/v1/sagas?state={state}&limit=1") for state in ["running", "compensating"]
    ]
    return all(page.answer.get("sagas") == [] for page in pages)


async def read_final_state(callers: Callers, history: History) -> None:
    for target in [
        *(f"/v1/queues/{queue}" for queue in QUEUES),
        *(f"/v1/actors/counter/{key}" for key in COUNTERS),
    ]:
        history.final[target] = (await callers.api("GET", target)).answer
    page = {"next": ""}
    while "next" in page:
        page = answer = (await callers.api("GET", f"/v1/sagas?after={page['next']}")).answer
        history.final |= {f"/v1/sagas/{saga['id']}": saga for saga in answer["sagas"]}


def keep_logs(hosts: Sequence[Host], history: History, seed: int) -> None:
    kept = REPOSITORY / f"target/chaos/{seed}"
    shutil.rmtree(kept, ignore_errors=True)
    kept.mkdir(parents=True)
    for host in hosts:
        log = "".join(file.read_text() for file in host.logs)
        (kept / f"{host.name}.log").write_text(log)
        # redb panics on a page that makes no sense, and the replica is then set aside.
        history.accidents += [
            f"{host.name}: {line}" for line in log.splitlines() if "panicked" in line and "/redb-" not in line
        ]
    print(f"The nodes' logs are in {kept}.")
