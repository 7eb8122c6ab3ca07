"""The faults. Each lasts as long as its `with` block, and is aimed at the first of the hosts it is given."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from lab import run

from . import floods
from .app import App
from .callers import Callers
from .history import History
from .hosts import Host

RECOVERY_LIMIT = 90


@dataclass
class World:
    hosts: list[Host]
    newcomer: Host
    apps: Mapping[Host, App]
    callers: Callers
    history: History
    random: Random

    async def store(self) -> dict[str, Any]:
        return dict((await self.callers.api("GET", "/v1/cluster")).answer["store"])

    async def is_well(self) -> bool:
        for host in self.hosts:
            if not host.process or host.process.popen.poll() is not None:
                raise TimeoutError(f"{host.name} has exited")
            cluster = (await self.callers.send("GET", f"{host.api}/v1/cluster")).answer or {}
            if (
                cluster.get("ring_members") != 5
                or not cluster["store"]["available"]
                or cluster["store"]["problem"]
            ):
                return False
        return True


async def until(what: str, condition: Callable[[], Awaitable[bool]]) -> None:
    deadline = time.monotonic() + RECOVERY_LIMIT
    while not await condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        await asyncio.sleep(0.25)


Hosts = Sequence[Host]
Lasting = AsyncIterator[None]
FAULTS: dict[str, Callable[[World, Hosts], AbstractAsyncContextManager[None]]] = {}
# These touch every node, or cost a replica, so they begin only when all is well, and come alone.
DAMAGE = {"wiped_disk", "flipped_bit", "cut_off_file", "zeroed_sector", "failed_sync", "old_copy"}
GREED = set(floods.FLOODS) - {"steady_batches"}
ALONE = {"power_loss", "rolling_restart", "replacement", "spares_first"} | DAMAGE | GREED
# These make one node sick and touch no other.
SICKNESS = {
    "kill",
    "freeze",
    "slow_disk",
    "hanging_disk",
    "blocked_log",
    "stuck_thread",
    "app_crash",
} | DAMAGE
# A node with one of these may show no symptom, so `status` need not name it.
MILD = {"slow_disk", "blocked_log", "failed_sync"}


def fault(function: Callable[[World, Hosts], Lasting]) -> None:
    FAULTS[function.__name__] = asynccontextmanager(function)


@asynccontextmanager
async def dropping(table: str, rules: Mapping[Host, Sequence[str]]) -> Lasting:
    for host, own in rules.items():
        await asyncio.to_thread(host.drop, table, own)
    yield
    for host in rules:
        await asyncio.to_thread(host.nft, f"delete table ip {table}")


@asynccontextmanager
async def switched_on(host: Host, switch: str) -> Lasting:
    (host.switches / switch).touch()
    yield
    (host.switches / switch).unlink(missing_ok=True)


@asynccontextmanager
async def flooding(kind: str, world: World, hosts: Hosts) -> Lasting:
    async def published() -> int:
        return int((await world.callers.api("GET", bulk)).answer["totals"]["published"])

    bulk = f"/v1/queues/{floods.BULK_QUEUE}"
    before = await published() if kind == "large_batches" else 0
    flood = await asyncio.create_subprocess_exec(
        sys.executable,
        floods.__file__,
        kind,
        *(host.address for host in hosts),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    yield
    assert flood.stdin
    flood.stdin.close()
    statuses = Counter(json.loads((await flood.communicate())[0]))
    world.history.flood_statuses[kind] += statuses
    if kind == "large_batches":
        stored = (await published() - before) // floods.EVENTS_PER_BATCH
        if stored != statuses["202"] or not set(statuses) <= {"202", "429"}:
            world.history.accidents.append(
                f"{stored} large batches were stored, and their callers got {statuses}"
            )


def deaf(listeners: Hosts, speakers: Hosts) -> dict[Host, Sequence[str]]:
    return {host: [f"ip saddr {other.address}" for other in speakers] for host in listeners}


async def stop(world: World, host: Host) -> None:
    process, host.process = host.process, None
    if process:
        process.signal(signal.SIGTERM)
        if status := await asyncio.to_thread(process.popen.wait, 60):
            world.history.accidents.append(f"{host.name} stopped with the status {status}")


@fault
async def kill(world: World, hosts: Hosts) -> Lasting:
    hosts[0].kill()
    yield
    hosts[0].start()


@fault
async def freeze(world: World, hosts: Hosts) -> Lasting:
    assert hosts[0].process
    hosts[0].process.signal(signal.SIGSTOP)
    yield
    world.history.thaws.append((hosts[0].name, time.monotonic()))
    hosts[0].process.signal(signal.SIGCONT)


@fault
async def partition(world: World, hosts: Hosts) -> Lasting:
    size = world.random.randint(1, 2)
    async with dropping("partition", deaf(hosts[:size], hosts[size:]) | deaf(hosts[size:], hosts[:size])):
        yield


@fault
async def one_way_partition(world: World, hosts: Hosts) -> Lasting:
    async with dropping(
        "one_way", world.random.choice([deaf(hosts[:1], hosts[1:]), deaf(hosts[1:], hosts[:1])])
    ):
        yield


@fault
async def bridged_partition(world: World, hosts: Hosts) -> Lasting:
    async with dropping("bridged", deaf(hosts[:2], hosts[3:]) | deaf(hosts[3:], hosts[:2])):
        yield


@fault
async def packet_loss(world: World, hosts: Hosts) -> Lasting:
    async with dropping(
        "loss", dict.fromkeys(hosts, [f"numgen random mod 100 < {world.random.randint(2, 25)}"])
    ):
        yield


@fault
async def blocked_udp(world: World, hosts: Hosts) -> Lasting:
    async with dropping("no_udp", dict.fromkeys(hosts[: world.random.choice([1, 5])], ["ip protocol udp"])):
        yield


@fault
async def clock_jump(world: World, hosts: Hosts) -> Lasting:
    hosts[0].set_clock(world.random.choice(["+1h", "-1h", "+400d", "-400d"]))
    yield
    hosts[0].set_clock("+0")


@fault
async def slow_disk(world: World, hosts: Hosts) -> Lasting:
    stall, is_over = world.random.uniform(0.1, 1.5), asyncio.Event()

    async def keep_stalling() -> None:
        while not is_over.is_set():
            await asyncio.to_thread(run, "fsfreeze", "--freeze", hosts[0].own_disk())
            try:
                await asyncio.sleep(stall)
            finally:
                run("fsfreeze", "--unfreeze", hosts[0].disk)
            await asyncio.sleep(0.05)

    stalling = asyncio.create_task(keep_stalling())
    yield
    is_over.set()
    await stalling


@fault
async def hanging_disk(world: World, hosts: Hosts) -> Lasting:
    async with flooding("steady_batches", world, hosts), switched_on(hosts[0], "hang-sync"):
        yield


@fault
async def failed_sync(world: World, hosts: Hosts) -> Lasting:
    async with switched_on(hosts[0], "trace"), switched_on(hosts[0], "fail-sync"):
        yield
        hosts[0].kill()
        hosts[0].lose_what_failed_to_sync()
    hosts[0].start()


@fault
async def blocked_log(world: World, hosts: Hosts) -> Lasting:
    async with switched_on(hosts[0], "hang-stderr"):
        yield


@fault
async def stuck_thread(world: World, hosts: Hosts) -> Lasting:
    # Linux names the main thread after the binary.
    main_thread = hosts[0].lab.settings.ringway.name[:15]
    async with switched_on(hosts[0], "hang-" + world.random.choice(["worker-0", main_thread, "store"])):
        yield
        world.history.thaws.append((hosts[0].name, time.monotonic()))


@fault
async def zeroed_sector(world: World, hosts: Hosts) -> Lasting:
    hosts[0].kill()
    file = hosts[0].replica_file(world.random.random())
    content = file.read_bytes()
    used = [start for start in range(0, len(content), 4096) if content.count(0, start, start + 4096) < 4096]
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), bytes(4096), world.random.choice(used))
    yield
    hosts[0].start()


@fault
async def old_copy(world: World, hosts: Hosts) -> Lasting:
    """Only a leader that has seen the later log can tell, so the first host must not lead."""
    host, copy = hosts[0], hosts[0].own_disk() / "copy"
    host.kill()
    await asyncio.to_thread(run, "cp", "-a", "--sparse=always", host.data, copy)
    host.start()
    await until("the copy is out of date", world.is_well)
    host.kill()
    shutil.rmtree(host.data)
    copy.rename(host.data)
    # A later loss of power must not tear the copy.
    await asyncio.to_thread(run, "sync", "--file-system", host.disk)
    yield
    host.start()


@fault
async def full_disk(world: World, hosts: Hosts) -> Lasting:
    filler = hosts[0].own_disk() / "filler"
    # It fails, having taken all that there is.
    await asyncio.to_thread(lambda: subprocess.run(["fallocate", "-l", "2G", filler], capture_output=True))
    yield
    filler.unlink()


@fault
async def wiped_disk(world: World, hosts: Hosts) -> Lasting:
    hosts[0].kill()
    shutil.rmtree(hosts[0].data)
    yield
    hosts[0].start()


@fault
async def flipped_bit(world: World, hosts: Hosts) -> Lasting:
    hosts[0].kill()
    file, start = hosts[0].replica_file(world.random.random()), world.random.random()
    content = bytearray(file.read_bytes())
    used = content.rstrip(b"\0")
    # A bit that is in use, and not one of the blank ones.
    content[len(used) - len(used[int(start * len(used)) :].lstrip(b"\0"))] ^= 1 << world.random.randrange(8)
    file.write_bytes(content)
    yield
    hosts[0].start()


@fault
async def cut_off_file(world: World, hosts: Hosts) -> Lasting:
    hosts[0].kill()
    file = hosts[0].replica_file(world.random.random())
    os.truncate(file, int(file.stat().st_size * world.random.random()))
    yield
    hosts[0].start()


@fault
async def power_loss(world: World, hosts: Hosts) -> Lasting:
    for host in hosts:
        host.cut_power()
    for host in hosts:
        host.kill()
    yield
    for host in hosts:
        await asyncio.to_thread(run, "umount", host.disk)
        await asyncio.to_thread(host.mount)
        host.start()


@fault
async def app_hang(world: World, hosts: Hosts) -> Lasting:
    world.apps[hosts[0]].is_awake.clear()
    yield
    world.apps[hosts[0]].is_awake.set()


@fault
async def app_crash(world: World, hosts: Hosts) -> Lasting:
    world.apps[hosts[0]].crash()
    yield
    await world.apps[hosts[0]].start()


@fault
async def join(world: World, hosts: Hosts) -> Lasting:
    world.newcomer.start("--no-store")
    yield
    await stop(world, world.newcomer)


@fault
async def drain(world: World, hosts: Hosts) -> Lasting:
    member = f"{hosts[0].api}/v1/members/{hosts[0].name}"
    await world.callers.send("POST", f"{member}/drain")
    yield
    await world.callers.send("POST", f"{member}/undrain")


@fault
async def rolling_restart(world: World, hosts: Hosts) -> Lasting:
    for host in hosts:
        await stop(world, host)
        host.start()
        await asyncio.sleep(1)
    yield


@fault
async def replacement(world: World, hosts: Hosts) -> Lasting:
    """As an autoscaler does: a node with a new name becomes ready, and then an old voter is stopped."""

    async def start_new(host: Host) -> None:
        async def has_session() -> bool:
            cluster = (await world.callers.send("GET", f"{host.api}/v1/cluster")).answer or {}
            return bool(cluster.get("store", {}).get("available"))

        host.become_new()
        host.start()
        await until(f"{host.name} has a session", has_session)

    voters = (await world.store())["voters"]
    await start_new(world.newcomer)
    for host in [host for host in hosts if host.name in voters][: len(voters) // 2 + 1]:
        await stop(world, host)
        await start_new(host)
    await stop(world, world.newcomer)
    yield


@fault
async def spares_first(world: World, hosts: Hosts) -> Lasting:
    voters = (await world.store())["voters"]
    spares = [host for host in hosts if host.name not in voters]
    for host in hosts:
        host.kill()
    for host in spares:
        host.start(f"--expect={len(spares)}", seeds=[spare.address for spare in spares])
    yield
    for host in hosts:
        if host not in spares:
            host.start()


FAULTS |= {kind: partial(flooding, kind) for kind in sorted(GREED)}
