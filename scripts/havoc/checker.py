"""Judges a history against the promises in docs/architecture.md. Each rule yields what breaks it."""

import itertools
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from . import bystanders
from .app import QUEUES, line_of
from .callers import COUNTERS, PATIENCE
from .history import History, Visit

Breaches = Iterator[object]
# A turn that is younger than this cannot have outlived its lease.
LEASE_MARGIN = 0.4
# In MiB, of which bodies may take 256.
MOST_MEMORY = 400


def grouped(
    visits: Iterable[Visit], key: Callable[[Visit], str] = lambda visit: visit.subject
) -> dict[str, list[Visit]]:
    groups = defaultdict(list)
    for visit in sorted(visits, key=lambda visit: visit.began):
        groups[key(visit)].append(visit)
    return groups


def taken(history: History, queue: str) -> list[Visit]:
    return [event for event in history.visits[queue] if event.status == 200]


def is_straggler(history: History, visit: Visit) -> bool:
    """A node may freeze between checking its lease and sending. What it then sends may come at any time."""
    return any(node == visit.node and 0 <= visit.began - thaw < 0.5 for node, thaw in history.thaws)


def one_owner(history: History) -> Breaches:
    for lists in history.rings:
        for one, other in itertools.combinations(lists, 2):
            if sorted(one) == sorted(other) and one != other:
                yield lists


def honest_proxy(history: History) -> Breaches:
    for visit in history.visits["sticky"]:
        if visit.body != visit.subject * (int(visit.subject) % 500):
            yield visit
    for call in history.calls["sticky"]:
        if call.status == 200 and call.answer["echo"] != call.subject * (int(call.subject) % 500):
            yield call
    for event in history.visits["keyed"] + history.visits["serial"]:
        if event.body["data"] != 10**20 + int(event.subject.split("-")[0]):
            yield event


def no_unsafe_repeat(history: History) -> Breaches:
    for kind in ["sticky", "leader", "pay"]:
        runs, possible = (
            grouped(history.visits[kind]),
            {call.subject for call in history.calls[kind] if not call.was_not_sent},
        )
        yield from (visits for subject, visits in runs.items() if len(visits) > 1 or subject not in possible)
        for call in history.calls[kind]:
            if call.status == 200 and call.answer["at"] not in [
                visit.began for visit in runs.get(call.subject, [])
            ]:
                yield call
    for queue in QUEUES:
        for copies in grouped(history.visits[queue]).values():
            unmarked = [copy for copy in copies if not copy.body["possible_duplicate"]]
            if len(unmarked) > 1 or any(
                copy is not copies[0] and not is_straggler(history, copy) for copy in unmarked
            ):
                yield copies


def acknowledged_means_durable(history: History) -> Breaches:
    if not history.final:
        return
    for queue in ["keyed", "serial"]:
        seqs = {visit.subject: visit.body["seq"] for visit in history.visits[queue]}
        for call in history.calls[queue]:
            arrived = [seqs.get(f"{call.subject}-{number}") for number in range(3)]
            if (call.status == 202 and arrived != [event["seq"] for event in call.answer["events"]]) or any(
                arrived
            ) != all(arrived):
                yield call, arrived
    sent = grouped(history.visits["sent"], lambda visit: visit.body["key"])
    for key in COUNTERS:
        final = history.final[f"/v1/actors/counter/{key}"]["state"] or 0
        counts = Counter(
            call.answer for call in history.calls["counter"] if call.subject == key and call.status == 200
        )
        yield from ((key, count) for count, times in counts.items() if times > 1 or count > final)
        if sorted({visit.subject: visit.body["data"] for visit in sent.get(key, [])}.values()) != list(
            range(1, final + 1)
        ):
            yield f"the events that {key} sent do not match its saves"
    yield from (
        call
        for call in history.calls["saga"]
        if call.status == 201 and f"/v1/sagas/{call.subject}" not in history.final
    )


def one_at_a_time(history: History) -> Breaches:
    leaders = grouped(history.visits["leader"] + history.visits["serial"], lambda _: "primary")
    for subject, visits in (grouped(history.visits["counter"]) | leaders).items():
        timely = [visit for visit in visits if not is_straggler(history, visit)]
        for earlier, later in itertools.pairwise(timely):
            if later.fence < earlier.fence or (later.fence == earlier.fence and later.node != earlier.node):
                yield earlier, later
            overlaps = subject != "primary" and later.began < earlier.ended
            if overlaps and (later.fence == earlier.fence or later.began - earlier.began < LEASE_MARGIN):
                yield earlier, later


def pause_holds(history: History) -> Breaches:
    for (queue, node), pauses in history.pauses.items():
        for visit in (visit for visit in history.visits[queue] if node in ["", visit.node]):
            latest = bisect_right(pauses, (visit.began,))
            if latest and visit.began < pauses[latest - 1][1] and not is_straggler(history, visit):
                yield pauses[latest - 1], visit


def nothing_is_dropped(history: History) -> Breaches:
    for queue in QUEUES if history.final else []:
        totals, arrived = history.final[f"/v1/queues/{queue}"]["totals"], len(grouped(taken(history, queue)))
        if not totals["published"] == totals["delivered"] == arrived:
            yield queue, totals, arrived


def everything_is_bounded(history: History) -> Breaches:
    yield from (
        call
        for calls in history.calls.values()
        for call in calls
        if call.ended - call.began >= (PATIENCE.total or 0)
    )
    yield from (f"{memory:.0f} MiB" for memory in history.memory if memory > MOST_MEMORY)


def events_keep_their_order(history: History) -> Breaches:
    for queue in QUEUES:
        for visits in [history.visits[queue], taken(history, queue)]:
            firsts = [copies[0] for copies in grouped(visits).values()]
            for line in grouped(firsts, partial(line_of, queue)).values():
                yield from (
                    pair for pair in itertools.pairwise(line) if pair[0].body["seq"] >= pair[1].body["seq"]
                )


def sagas_finish_or_are_undone(history: History) -> Breaches:
    done, undone = grouped(history.visits["do"]), grouped(history.visits["undo"])
    for name, actions in done.items() if history.final else []:
        state, undoing = history.final.get(f"/v1/sagas/{name}", {}).get("state"), undone.get(name, [])
        acted = {visit.body["step"] for visit in actions if visit.status != 422}
        succeeded = [
            {visit.body["step"] for visit in visits if visit.status == 200} for visits in [actions, undoing]
        ]
        # A call that the network held up may come at any time, so only the first success of each counts.
        order = list(dict.fromkeys(visit.body["step"] for visit in undoing if visit.status == 200))
        is_complete = state == "completed" and len(succeeded[0]) == 3 and not undoing
        is_undone = state == "compensated" and acted <= succeeded[1] and order == sorted(order, reverse=True)
        if not (is_complete or is_undone):
            yield state, actions, undoing


def work_resumes(history: History) -> Breaches:
    yield from history.accidents
    for kind, calls in history.calls.items():
        if not any(call.began > history.calm_since and 200 <= call.status < 300 for call in calls):
            yield f"no call of the kind {kind} succeeded after the faults"


RULES = [
    one_owner,
    honest_proxy,
    no_unsafe_repeat,
    acknowledged_means_durable,
    one_at_a_time,
    pause_holds,
    nothing_is_dropped,
    everything_is_bounded,
    events_keep_their_order,
    sagas_finish_or_are_undone,
    work_resumes,
]


def judge(history: History, is_timed: bool) -> list[str]:
    """Prints a verdict on each rule, and returns the names of those that were broken."""
    print(f"\n{history.faults.total()} faults: {dict(sorted(history.faults.items()))}")
    for kind, calls in history.calls.items():
        succeeded = sum(200 <= call.status < 300 for call in calls)
        print(f"{kind}: {len(calls)} calls, of which {succeeded} succeeded")
    pauses = sum(map(len, history.pauses.values()))
    letters = sum(call.answer["count"] for call in history.calls["retry"] if call.status == 200)
    print(
        f"{pauses} pauses; {letters} dead letters; at most {max(history.memory, default=0):.0f} MiB a node\n"
    )
    if is_timed:
        bystanders.print_summary(history)
    broken = []
    for rule in [*RULES, *(bystanders.RULES if is_timed else [])]:
        breaches = list(rule(history))
        print(f"{rule.__name__}: {f'BROKEN {len(breaches)} times' if breaches else 'held'}")
        for breach in breaches[:3]:
            print(f"    {str(breach)[:1200]}")
        broken += [rule.__name__] if breaches else []
    return broken
