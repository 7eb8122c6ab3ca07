"""The faults. Each lasts as long as its `with` block, and is aimed at the first of the hosts it is given."""

import asyncio
import os
import shutil
import signal
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from random import Random

from lab import run

from .app import App
from .callers import Callers
from .history import History
from .hosts import Host


@dataclass
class World:
    hosts: list[Host]
    newcomer: Host
    apps: Mapping[str, App]
    callers: Callers
    history: History
    random: Random


Hosts = Sequence[Host]
Lasting = AsyncIterator[None]
FAULTS: dict[str, Callable[[World, Hosts], AbstractAsyncContextManager[None]]] = {}
# These touch every node, or cost a replica, so they begin only when all is well, and come alone.
ALONE = {"power_loss", "rolling_restart", "wiped_disk", "flipped_bit", "cut_off_file"}


def fault(function: Callable[[World, Hosts], Lasting]) -> None:
    FAULTS[function.__name__] = asynccontextmanager(function)


@asynccontextmanager
async def dropping(table: str, rules: Mapping[Host, Sequence[str]]) -> Lasting:
    for host, own in rules.items():
        await asyncio.to_thread(host.drop, table, own)
    yield
    for host in rules:
        await asyncio.to_thread(host.nft, f"delete table ip {table}")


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
    world.apps[hosts[0].name].is_awake.clear()
    yield
    world.apps[hosts[0].name].is_awake.set()


@fault
async def app_crash(world: World, hosts: Hosts) -> Lasting:
    world.apps[hosts[0].name].crash()
    yield
    await world.apps[hosts[0].name].start()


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
