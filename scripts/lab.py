"""Starts, measures and stops the processes of one benchmark or check."""

import contextlib
import ctypes
import http.client
import itertools
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Self

REPOSITORY = Path(__file__).resolve().parents[1]
CORES = sorted(os.sched_getaffinity(0))
CONTENDER_CORE, LOAD_CORE = CORES[0], CORES[-1]
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
# So that SIGTERM too ends what a lab has started.
signal.signal(signal.SIGTERM, signal.default_int_handler)
MIB = 1 << 20

# Below the range from which the system gives out ports, so no outgoing connection takes one meanwhile.
_ports = itertools.cycle(range(21_000, 30_000))


@dataclass(frozen=True)
class Settings:
    ringway: Path
    rounds: int = 1
    seconds: int = 1


# For the chart: what was measured, and how many times better than its peer Ringway was.
HEADLINES: dict[str, float] = {}


class Process:
    """A program that runs as a single process."""

    def __init__(self, popen: subprocess.Popen[bytes]) -> None:
        self.popen = popen
        self.files = Path(f"/proc/{popen.pid}")

    def cpu_seconds(self) -> float:
        """User and system time of all its threads, including those that have ended."""
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self.popen.pid, ctypes.byref(clock)):
            raise ProcessLookupError(self.popen.pid)
        return time.clock_gettime(clock.value)

    def memory(self, field: str = "VmHWM") -> float:
        """Resident MiB: at their peak, or now with `VmRSS`."""
        line = next(line for line in (self.files / "status").read_text().splitlines() if field in line)
        return int(line.split()[1]) / 1024

    def signal(self, number: signal.Signals) -> None:
        self.popen.send_signal(number)

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()


class Lab(contextlib.ExitStack):
    """Whatever is started in a lab ends with it. After an error, their logs are shown."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ringway-lab-")))
        self._names = itertools.count()
        self._logs: list[tuple[object, Path]] = []
        self.push(self._show_logs)

    def __enter__(self) -> Self:
        return self

    def _show_logs(self, error: type[BaseException] | None, *_: object) -> None:
        if error and issubclass(error, Exception):
            for program, log in self._logs:
                if ending := log.read_text(errors="replace").splitlines()[-20:]:
                    print(f"--- the end of a log of {program}", *ending, sep="\n", file=sys.stderr)

    def file(self, text: str = "") -> Path:
        path = self.directory / str(next(self._names))
        path.write_text(text)
        return path

    def start(
        self,
        command: Sequence[object],
        core: int | None = None,
        variables: Mapping[str, str] | None = None,
        log: Path | None = None,
    ) -> Process:
        pin = [] if core is None else ["taskset", "-c", core]
        environment = {"PATH": os.environ["PATH"], **(variables or {})}
        log = log or self.file()
        self._logs.append((command[0], log))
        with log.open("w") as output:
            arguments = [str(argument) for argument in [*pin, *command]]
            process = Process(subprocess.Popen(arguments, env=environment, stdout=output, stderr=output))
        self.callback(process.kill)
        return process


def run(
    *command: object, cwd: Path = REPOSITORY, stdin: str = "", variables: Mapping[str, str] | None = None
) -> str:
    """What a command printed, on either stream. That is also the error if it fails."""
    arguments, environment = list(map(str, command)), {**os.environ, **(variables or {})}
    done = subprocess.run(
        arguments,
        cwd=cwd,
        env=environment,
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{done.stdout}")
    return done.stdout


def call(
    method: str, url: str, body: object = None, headers: Mapping[str, str] | None = None, limit: float = 15
) -> tuple[int, Any]:
    """The status and the JSON, or else the text. The status is 0 if there was no reply."""
    host, _, target = url.removeprefix("http://").partition("/")
    with contextlib.closing(http.client.HTTPConnection(host, timeout=limit)) as connection:
        try:
            connection.request(
                method, f"/{target}", None if body is None else json.dumps(body), dict(headers or {})
            )
            reply = connection.getresponse()
            text = reply.read().decode()
        except (OSError, http.client.HTTPException) as error:
            return 0, str(error)
        return reply.status, json.loads(text) if text and "json" in reply.getheader(
            "content-type", ""
        ) else text


def free_port() -> int:
    return next(port for port in _ports if not is_listening(port))


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def until(what: str, condition: Callable[[], object], limit: float = 60, pause: float = 0.02) -> float:
    """Waits for a condition, and returns the seconds that it took."""
    started = time.monotonic()
    while True:
        with contextlib.suppress(OSError):
            if condition():
                return time.monotonic() - started
        if time.monotonic() - started > limit:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(pause)


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [heading, ["---"] * len(heading), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def take_turns(rounds: int, contenders: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Each ratio is later taken within a round, so that drift cancels out."""
    results = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: [result[name] for result in results] for name in contenders}


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, str]:
    """The median, and that with its range as text."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return median(ratios), f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def print_rates(rates: Mapping[str, Sequence[float]], peer: str) -> None:
    rows = [[name, f"{median(own):,.0f}", ratio(own, rates[peer])[1]] for name, own in rates.items()]
    print_table(["contender", "per second", f"against {peer}"], rows)
