"""One run: found the cluster, call it, break it again and again, mend it, and read what it holds."""

import asyncio
import json
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from random import Random

from lab import REPOSITORY, Lab, run

from .app import MAX_ATTEMPTS, QUEUES, App
from .bystanders import ALL_RESUME
from .callers import COUNTERS, Callers
from .faults import ALONE, FAULTS, GREED, MILD, SICKNESS, World, until
from .floods import BULK_QUEUE
from .history import Episode, History
from .hosts import Host, build_fault_library, make_network


@dataclass
class Plan:
    seed: int
    faults: int
    kinds: Sequence[str]
    seconds: float


async def perform(lab: Lab, plan: Plan) -> History:
    make_network()
    build_fault_library(lab)
    history, voters = History(), [3, 5][plan.seed % 2]
    *hosts, newcomer = everyone = [Host(lab, number, voters) for number in range(1, 7)]
    callers = Callers(hosts, history)
    apps = {host: App(host, history, callers.send) for host in everyone}
    world = World(hosts, newcomer, apps, callers, history, Random(plan.seed))
    print(f"Seed {plan.seed}, with {voters} voters.", flush=True)
    for app in apps.values():
        await app.start()
    for host in hosts:
        host.start("--expect=5")
    await until("the store is founded", world.is_well)
    for queue in QUEUES:
        order = "serial" if queue == "serial" else "key"
        settings = {
            "path": f"/internal/{queue}",
            "order": order,
            "max_delay": "500ms",
            "max_attempts": MAX_ATTEMPTS,
        }
        assert (await callers.api("PUT", f"/v1/queues/{queue}", settings)).status == 201
    # It holds each event for a second, so that a flood fills no disk.
    bulk = {"path": "/internal/bulk", "start_paused": True, "ttl": "1s"}
    assert (await callers.api("PUT", f"/v1/queues/{BULK_QUEUE}", bulk)).status == 201
    calling = asyncio.create_task(callers.keep_calling())
    try:
        # So that even the first fault has something to destroy.
        await asyncio.sleep(7)
        await wreak_havoc(world, plan, voters)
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


async def wreak_havoc(world: World, plan: Plan, voters: int) -> None:
    random, deadline, deck = world.random, time.monotonic() + plan.seconds, list[str]()
    while world.history.faults.total() < plan.faults and time.monotonic() < deadline:
        # Dealt like cards, so that even a short run has every kind.
        deck = deck or random.sample(plan.kinds, len(plan.kinds))
        kinds = [deck.pop()]
        if kinds[0] not in ALONE:
            kinds += [kind for kind in deck if kind not in ALONE][: random.randint(0, 2)]
            deck = [kind for kind in deck if kind not in kinds]
        hosts = random.sample(world.hosts, 5)
        leader = (await world.store())["leader"]
        if kinds == ["old_copy"]:
            hosts.sort(key=lambda host: host.name == leader)
        elif random.random() < 0.5:
            hosts.sort(key=lambda host: host.name != leader)
        print(
            time.strftime("%X"),
            *(f"{kind} ({hosts[turn].name})" for turn, kind in enumerate(kinds)),
            flush=True,
        )
        await inflict(world, kinds, hosts, voters)
        await asyncio.sleep(1)
        await until("all is well again", world.is_well)
        await note_rings(world)


async def inflict(world: World, kinds: list[str], hosts: list[Host], voters: int) -> None:
    """Aims each kind at another host, lets them last for a while, and mends them."""
    history, sick = world.history, hosts[: len(kinds)]
    is_minority_sick = set(kinds) <= SICKNESS and len(kinds) <= voters // 2
    seconds = world.random.choice([0.5, 2, 4, ALL_RESUME + 2 if is_minority_sick else 6])
    if kinds[0] in GREED:
        # So that no bystander meets what is left of the last fault.
        await asyncio.sleep(2)
        seconds, sick = 5, sick if kinds == ["idle_callers"] else []
    elif kinds[0] in ["hanging_disk", "stuck_thread"] and is_minority_sick:
        seconds = ALL_RESUME + 2
    async with AsyncExitStack() as faults:
        for turn, kind in enumerate(kinds):
            await faults.enter_async_context(FAULTS[kind](world, hosts[turn:] + hosts[:turn]))
            history.faults[kind] += 1
        began = time.monotonic()
        await asyncio.sleep(seconds)
        episode = Episode(kinds, [host.address for host in sick], began, time.monotonic())
        note_memory(world)
        if is_minority_sick:
            episode.is_reported = await is_reported(world, hosts[-1], dict(zip(sick, kinds, strict=True)))
            history.sicknesses.append(episode)
        elif kinds[0] in GREED:
            history.floods.append(episode)


async def is_reported(world: World, sound: Host, sick: dict[Host, str]) -> bool:
    """Whether `ringway status` names each sick node that the cluster has reason to notice."""
    command = [sound.lab.settings.ringway, "status", "--json", "--api", sound.api]
    status = json.loads(await asyncio.to_thread(run, *command, variables={"RINGWAY_API_TOKEN": "chaos"}))
    words = set(re.findall(r"\w+", " ".join(status["problems"])))
    store = status["cluster"]["store"]
    # The disk of a node that holds no replica is idle.
    has_replica = {*store["voters"], *store["learners"]}
    return all(
        host.name in words or kind in MILD or (kind == "hanging_disk" and host.name not in has_replica)
        for host, kind in sick.items()
    )


def note_memory(world: World) -> None:
    running = [host.process for host in world.hosts if host.process and host.process.popen.poll() is None]
    world.history.memory += [process.memory("VmRSS") for process in running]


async def note_rings(world: World) -> None:
    key = time.monotonic()
    answers = [
        (await world.callers.send("GET", f"{host.api}/v1/owners?key={key}&n=9")).answer
        for host in world.hosts
    ]
    world.history.rings.append([answer["owners"] for answer in answers])
    note_memory(world)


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
        (kept / f"{host.namespace}.log").write_text(log)
        # redb panics on a page that makes no sense, and the replica is then set aside.
        history.accidents += [
            f"{host.name}: {line}"
            for line in log.splitlines()
            if ("panicked" in line or "command_failed" in line) and "/redb-" not in line
        ]
    print(f"The nodes' logs are in {kept}.")
