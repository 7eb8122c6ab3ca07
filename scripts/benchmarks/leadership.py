"""How fast a role moves, and that it is never in two places."""

import itertools
import json
import random
import signal
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from lab import Lab, Settings, print_table, until

from .contenders import fetch
from .relay import Relays
from .rivals import Etcd
from .traffic import Traffic
from .trio import ROLE, Trio, claims

FAULTS = ["kill", "freeze", "partition"]
CLUSTERS, ROUNDS_EACH = 4, 50
# A node that fails this often would be damped, and so stand aside.
NO_DAMPING = "damping.enabled = false\n"


def spread(seconds: Sequence[float]) -> str:
    return f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def transfer(settings: Settings) -> None:
    """Thirty planned transfers, under 500 requests a second"""
    with Lab(settings) as lab:
        trio, times = Trio(lab), []
        with Traffic([node.port for node in trio.nodes], 500) as traffic:
            for _ in range(30):
                time.sleep(0.2)
                successor, started = random.choice(trio.besides(trio.role_leader())), time.monotonic()
                trio.transfer(successor)
                times.append((time.monotonic() - started) * 1000)
        failed = len(traffic.failed("GET") + traffic.failed("POST"))
        row = [f"{median(times):.0f} ms", f"{max(times):.0f} ms", len(traffic.exchanges), failed]
        print_table(["median", "slowest", "requests", "failed"], [row])


def failover(settings: Settings) -> None:
    """From the loss of a leader until its successor answers, beside an etcd lock with a lease of 3 s"""
    rows = []
    with ThreadPoolExecutor(2) as both:
        for fault, led_the_store in itertools.product([signal.SIGKILL, signal.SIGSTOP], [False, True]):
            cases = [(settings, fault, led_the_store)] * settings.rounds
            turns = [
                (both.submit(ringway_failover, *case), both.submit(etcd_failover, *case)) for case in cases
            ]
            ringway, etcd = ([turn[side].result() for turn in turns] for side in (0, 1))
            ratio = f"{median(ringway) / median(etcd):.2f}"
            rows.append([fault.name, "yes" if led_the_store else "no", spread(ringway), spread(etcd), ratio])
    print_table(["fault", "also led the store", "Ringway", "etcd", "ratio"], rows)


def ringway_failover(settings: Settings, fault: signal.Signals, led_the_store: bool) -> float:
    with Lab(settings) as lab:
        trio = Trio(lab)
        victim = trio.store_leader() if led_the_store else trio.besides(trio.store_leader())[0]
        trio.transfer(victim)
        time.sleep(random.random())
        victim.process.signal(fault)
        return until("a successor answers", lambda: fetch(trio.besides(victim)[0].port, "/") == b"x" * 256)


def etcd_failover(settings: Settings, fault: signal.Signals, led_the_store: bool) -> float:
    with Lab(settings) as lab:
        etcd = Etcd(lab)
        leader = etcd.leader()
        follower = next(port for port in etcd.members if port != leader)
        lock = ["etcdctl", f"--endpoints=127.0.0.1:{follower}", "lock", "role"]
        first, second = lab.file(), lab.file()
        holder = lab.start([*lock, "--ttl=3"], log=first)
        until("it holds the lock", lambda: "role/" in first.read_text())
        lab.start([*lock, "--ttl=60"], log=second)
        time.sleep(1 + random.random())
        for process in [holder, etcd.members[leader]] if led_the_store else [holder]:
            process.signal(fault)
        return until("a successor holds the lock", lambda: "role/" in second.read_text())


def election(settings: Settings) -> None:
    """`kill -9` of the store's leader, while another node leads the role"""
    with Lab(settings) as lab:
        trio, lost, rounds = Trio(lab, NO_DAMPING), 0, 3 * settings.rounds
        for _ in range(rounds):
            victim = trio.store_leader()
            holder = trio.besides(victim)[0]
            trio.transfer(holder)
            fence = holder.ask(ROLE)["fence"]
            victim.process.kill()
            watch_until, has_lapsed = time.monotonic() + 3.5, False
            while time.monotonic() < watch_until:
                has_lapsed |= not claims(holder)
                time.sleep(0.02)
            victim.start(trio.nodes)
            trio.await_whole()
            lost += has_lapsed or holder.ask(ROLE)["fence"] != fence
        print_table(["rounds", "roles lost"], [[rounds, lost]])


def safety(settings: Settings) -> None:
    """200 rounds in which the role's leader is killed, frozen or cut off"""
    with ThreadPoolExecutor(CLUSTERS) as clusters:
        counts = sum(
            clusters.map(lambda seed: safety_rounds(settings, seed), range(CLUSTERS)), Counter[str]()
        )
    columns = [*FAULTS, "`run` starts", "two claims", "two `run` processes", "fences that fell"]
    print_table(columns, [[counts[column] for column in columns]])
    if any(counts[column] for column in columns[-3:]):
        raise SystemExit("A promise was broken.")


def safety_rounds(settings: Settings, seed: int) -> Counter[str]:
    """`run` holds a lock on a file for as long as any of it lives, and notes its fence."""
    counts, choices, relays = Counter[str](), random.Random(seed), Relays()
    with Lab(settings) as lab:
        log = lab.file()
        script = 'exec 9>>"$0"; flock -n 9 || echo overlap >&9; echo $RINGWAY_FENCE >&9; sleep 600 & wait'
        run = json.dumps(["sh", "-c", script, str(log)])
        trio = Trio(lab, f"{NO_DAMPING}roles.primary.run = {run}", relays)
        for fault in choices.choices(FAULTS, k=ROUNDS_EACH):
            time.sleep(choices.random() / 2)
            counts.update({fault: 1, "two claims": one_fault(trio, fault, relays)})
        lines = log.read_text().split()
    fences = [int(line) for line in lines if line != "overlap"]
    fell = sum(later < earlier for earlier, later in itertools.pairwise(fences))
    counts.update(
        {"`run` starts": len(fences), "two `run` processes": lines.count("overlap"), "fences that fell": fell}
    )
    return counts


def one_fault(trio: Trio, fault: str, relays: Relays) -> bool:
    """Returns whether the old leader still claimed the role after its successor had."""
    victim = trio.role_leader()
    if fault == "partition":
        relays.cut_off = (victim.name.encode(), victim.peer)
    else:
        victim.process.signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    until("a successor claims the role", lambda: any(map(claims, trio.besides(victim))))
    if fault == "kill":
        victim.process.kill()
        victim.start(trio.nodes)
    victim.process.signal(signal.SIGCONT)
    claimants = sum(map(claims, [victim, *trio.besides(victim)]))
    relays.cut_off = None
    trio.await_whole()
    return claimants > 1


def idle(settings: Settings) -> None:
    """Three nodes with a store and nothing to do, for 30 seconds"""
    with Lab(settings) as lab:
        trio = Trio(lab)
        leader, before = trio.store_leader(), [node.process.cpu_seconds() for node in trio.nodes]
        time.sleep(30)
        rows = [
            [
                "the store's leader" if node is leader else "a follower",
                f"{(node.process.cpu_seconds() - spent) / 30:.1%}",
                f"{node.process.memory():.1f} MiB",
            ]
            for node, spent in zip(trio.nodes, before, strict=True)
        ]
        print_table(["node", "of a core", "peak memory"], rows)
