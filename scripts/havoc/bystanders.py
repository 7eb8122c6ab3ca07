"""Judges promises 9 and 10 by what small requests see while a fault lasts."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from lab import print_table

from .history import Call, Episode, History

Breaches = Iterator[object]
# Seconds from the start of a fault until writes must go on, and until every request must succeed again.
WRITES_RESUME, ALL_RESUME = 5, 8
# A bystander's request that takes longer than this has been starved.
MOST_SECONDS = 3
GOOD_STATUSES = {
    "sticky": {200},
    "counter": {200},
    "leader": {200},
    # A key is sent three times, and the second may find the first still running.
    "pay": {200, 409},
    "keyed": {202},
    "serial": {202},
    "saga": {201},
}


def calls_between(history: History, episode: Episode, start: float) -> Iterator[tuple[str, Call]]:
    """The calls through sound nodes, but not those of the last second, which may meet the mending."""
    for kind in GOOD_STATUSES:
        for call in history.calls[kind]:
            if start <= call.began <= episode.ended - 1 and call.entry not in episode.sick:
                yield kind, call


def failures(history: History, episode: Episode, start: float) -> Breaches:
    first_sent = {call.subject: call.began for call in reversed(history.calls["pay"])}
    for kind, call in calls_between(history, episode, start):
        # A key whose first request was lost with its node keeps its unknown outcome.
        is_repeat_of_lost = kind == "pay" and call.status == 502 and first_sent[call.subject] < start
        is_good = call.status in GOOD_STATUSES[kind] and call.ended - call.began < MOST_SECONDS
        if not is_good and not is_repeat_of_lost:
            yield episode.kinds, f"{call.began - episode.began:.1f} s in", kind, call


def longest_write_gap(history: History, episode: Episode) -> float:
    calls = calls_between(history, episode, episode.began)
    written = sorted(call.ended for _, call in calls if call.status == 202 and call.ended < episode.ended - 1)
    moments = [episode.began, *written, max(episode.began, episode.ended - 1)]
    return max(later - earlier for earlier, later in itertools.pairwise(moments))


def one_sick_node_is_not_an_outage(history: History) -> Breaches:
    for episode in history.sicknesses:
        if (gap := longest_write_gap(history, episode)) > WRITES_RESUME:
            yield episode.kinds, f"no write succeeded for {gap:.1f} s"
        yield from failures(history, episode, episode.began + ALL_RESUME)
        if episode.ended - episode.began > ALL_RESUME and not episode.is_reported:
            yield episode.kinds, "`status` did not name the sick node"


def no_caller_starves_another(history: History) -> Breaches:
    for episode in history.floods:
        yield from failures(history, episode, episode.began)
        for kind in ["leader", "counter"]:
            visits = [
                visit for visit in history.visits[kind] if episode.began <= visit.began <= episode.ended
            ]
            if len({visit.fence for visit in visits}) != 1:
                yield episode.kinds, f"the fence of the {kind} changed, so a lease or role was lost"


RULES = [one_sick_node_is_not_an_outage, no_caller_starves_another]


def print_summary(history: History) -> None:
    gaps = [longest_write_gap(history, episode) for episode in history.sicknesses]
    judged = sum(1 for it in history.sicknesses for _ in calls_between(history, it, it.began + ALL_RESUME))
    print(f"A minority was sick {len(gaps)} times. Writes paused for at most {max(gaps, default=0):.1f} s.")
    print(f"Calls that were judged after the time to recover: {judged}.\n")
    times = defaultdict[str, list[float]](list)
    for flood in history.floods:
        calls = calls_between(history, flood, flood.began)
        times[flood.kinds[0]] += [call.ended - call.began for _, call in calls]
    rows = [
        [kind, dict(history.flood_statuses[kind]), len(own), f"{median(own):.3f} s", f"{max(own):.2f} s"]
        for kind, own in sorted(times.items())
    ]
    print_table(["flood", "what it got", "bystanders' calls", "their median", "their slowest"], rows)
    print()
