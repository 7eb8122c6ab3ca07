"""What callers notice when things go wrong, beside HAProxy with health checks and redispatch."""

import itertools
import signal
import time
from collections.abc import Callable
from statistics import quantiles

from lab import Lab, Process, Settings, print_table

from .contenders import await_ring
from .fleets import SIZE, Fleet, HaproxyFleet, RingwayFleet
from .traffic import KEYS, Traffic

RATE = 1000


def restart(settings: Settings) -> None:
    """A rolling restart of all three nodes behind HAProxy, or of three apps that drain themselves"""
    rows = []
    for kind in (RingwayFleet, HaproxyFleet):
        with Lab(settings) as lab:
            fleet = kind(lab)
            if isinstance(fleet, RingwayFleet):
                fleet.put_haproxy_in_front()
            with Traffic(fleet.entrances, RATE) as traffic:
                for index in range(SIZE):
                    time.sleep(2)
                    fleet.restart(index)
                time.sleep(2)
            rows.append(
                [fleet.name, len(traffic.exchanges), len(traffic.failed("GET") + traffic.failed("POST"))]
            )
    print_table(["contender", "requests", "failed"], rows)


def crash(settings: Settings) -> None:
    """`kill -9` of one instance in three, summed over the rounds"""
    cases: list[tuple[str, Callable[[Lab], Fleet], Callable[[Fleet], Process]]] = [
        ("Ringway, the node", RingwayFleet, lambda fleet: fleet.victim()),
        ("Ringway, only its app", RingwayFleet, lambda fleet: fleet.apps[-1].process),
        ("HAProxy, the app", HaproxyFleet, lambda fleet: fleet.victim()),
    ]
    rows = []
    for title, kind, choose in cases:
        rounds = []
        for _ in range(settings.rounds):
            with Lab(settings) as lab:
                fleet = kind(lab)
                with Traffic(fleet.entrances, RATE) as traffic:
                    time.sleep(1)
                    choose(fleet).kill()
                    time.sleep(4)
                posts = traffic.failed("POST")
                unknown = sum(post.status in (0, 502, 504) for post in posts)
                gets, twice = len(traffic.failed("GET")), fleet.posts_run_twice()
                rounds.append([len(traffic.exchanges), gets, twice, unknown, len(posts) - unknown])
        rows.append([title, *map(sum, zip(*rounds, strict=True))])
    print_table(
        ["killed", "requests", "failed GETs", "POSTs run twice", "POSTs unknown", "POSTs refused"], rows
    )


def freeze(settings: Settings) -> None:
    """One instance in three is frozen"""
    rows = []
    for kind in (
        RingwayFleet,
        lambda lab: HaproxyFleet(lab, server_options="on-marked-down shutdown-sessions"),
    ):
        with Lab(settings) as lab:
            fleet: Fleet = kind(lab)
            with Traffic(fleet.entrances, RATE, ["GET"]) as traffic:
                time.sleep(2)
                fleet.victim().signal(signal.SIGSTOP)
                noticed = (
                    f"{await_ring(fleet.nodes[:-1], SIZE - 1):.2f} s"
                    if isinstance(fleet, RingwayFleet)
                    else ""
                )
                time.sleep(6)
            slowest = max(sent.seconds for sent in traffic.exchanges if sent.status == 200)
            rows.append(
                [fleet.name, len(traffic.exchanges), len(traffic.failed("GET")), noticed, f"{slowest:.2f} s"]
            )
    print_table(["contender", "GETs", "failed", "out of every ring after", "slowest success"], rows)


def errors(settings: Settings) -> None:
    """Every app answers 503 to GETs for ten seconds"""
    flags = ["--status=503"]
    cases: list[tuple[str, Callable[[Lab], Fleet]]] = [
        ("Ringway", lambda lab: RingwayFleet(lab, flags)),
        ("Ringway, the budget alone", lambda lab: RingwayFleet(lab, flags, "breaker.failures = 1000000")),
        ("HAProxy", lambda lab: HaproxyFleet(lab, flags)),
    ]
    rows = []
    for title, kind in cases:
        with Lab(settings) as lab:
            fleet = kind(lab)
            with Traffic(fleet.entrances, RATE // 2, ["GET"]) as traffic:
                time.sleep(10)
            sent, seen = len(traffic.exchanges), len(fleet.seen())
            rows.append([title, sent, seen, f"{seen / sent:.3f}"])
    print_table(["contender", "callers sent", "apps saw", "ratio"], rows)


def flapping(settings: Settings) -> None:
    """One app's health changes every three seconds, for 90 seconds"""
    cases: list[tuple[str, Callable[[Lab], Fleet]]] = [
        ("Ringway", RingwayFleet),
        ("Ringway, damping off", lambda lab: RingwayFleet(lab, config="damping.enabled = false")),
        ("HAProxy", HaproxyFleet),
    ]
    rows = []
    for title, kind in cases:
        with Lab(settings) as lab:
            fleet, damped_after = kind(lab), "never"
            with Traffic(fleet.entrances, RATE // 2) as traffic:
                for second in range(90):
                    if second % 3 == 0:
                        fleet.apps[-1].process.signal(signal.SIGUSR1)
                    if damped_after == "never" and is_damped(fleet):
                        damped_after = f"{second} s"
                    time.sleep(1)
            rows.append([title, damped_after, key_moves(traffic)])
    print_table(["contender", "damped after", f"moves of {KEYS} keys"], rows)


def is_damped(fleet: Fleet) -> bool:
    nodes = fleet.nodes if isinstance(fleet, RingwayFleet) else []
    return bool(nodes) and all(node.ask(f"/v1/members/{nodes[-1].name}")["damped"] for node in nodes)


def key_moves(traffic: Traffic) -> int:
    """How often a key's request was answered by another app than the one before it."""
    answered = [sent for sent in traffic.exchanges if sent.status == 200]
    by_key = ([sent.body for sent in answered if sent.key == key] for key in range(KEYS))
    return sum(before != after for apps in by_key for before, after in itertools.pairwise(apps))


def overload(settings: Settings) -> None:
    """1,500 requests a second for 20 seconds, to three apps that serve 50 each"""
    flags = ["--rate=50"]
    cases: list[tuple[str, Callable[[Lab], Fleet]]] = [
        ("Ringway, defaults", lambda lab: RingwayFleet(lab, flags)),
        ("Ringway, 32 in flight", lambda lab: RingwayFleet(lab, flags, "overload.max_in_flight = 32")),
        ("HAProxy, 32 in flight", lambda lab: HaproxyFleet(lab, flags, "maxconn 32")),
    ]
    rows = []
    for title, kind in cases:
        with Lab(settings) as lab:
            fleet = kind(lab)
            before = memberships(fleet)
            with Traffic(fleet.entrances, 1500) as traffic:
                time.sleep(10)
                halfway = max(proxy.process.memory() for proxy in fleet.proxies)
                time.sleep(10)
            peak = max(proxy.process.memory() for proxy in fleet.proxies)
            served, refused = (
                [sent.seconds for sent in traffic.exchanges if sent.status == s] for s in (200, 503)
            )
            timings = [f"{len(times)}, in {quantiles(times, n=100)[-1]:.2f} s" for times in (served, refused)]
            lost = len(traffic.exchanges) - len(served) - len(refused)
            changed = ("none" if memberships(fleet) == before else "some") if before else ""
            rows.append([title, *timings, lost, f"{halfway:.0f}, then {peak:.0f} MiB", changed])
    heading = ["served, 99%", "refused, 99%", "other", "peak memory at 10 s and 20 s", "members changed"]
    print_table(["contender", *heading], rows)


def memberships(fleet: Fleet) -> list[object]:
    """Any suspicion or change of health raises an incarnation, so equal lists mean that none happened."""
    time.sleep(1)
    return [node.ask("/v1/members") for node in fleet.nodes] if isinstance(fleet, RingwayFleet) else []
