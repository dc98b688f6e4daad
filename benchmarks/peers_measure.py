"""The measurements of the comparison. docs/benchmarks.md describes the method."""

import contextlib
import ctypes
import json
import math
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from peers import IN_GUEST, SLOWDOWN, Contender

from sandbox.audit.catalogue import TREES

_PR_SET_CHILD_SUBREAPER = 36
# Crowds are timed instead, and one chain and one daemon stand for the others.
_LEFT_OUT = ("crowd", "two-levels", "ten-levels", "no-environment")
_AUDITED = [name for name in TREES if name not in _LEFT_OUT]


class NotMeasured(Exception):
    pass


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sandbox-bench-", dir="/var/tmp") as name:
        yield Path(name)


@contextlib.contextmanager
def _fifo(folder: Path, mode: int) -> Iterator[tuple[str, int]]:
    os.mkfifo(path := str(folder / "fifo"))
    fd = os.open(path, mode | os.O_NONBLOCK)
    try:
        yield path, fd
    finally:
        os.close(fd)
        os.unlink(path)


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _run_true(contender: Contender, folder: Path) -> float:
    began = time.perf_counter()
    if code := contender.run(["true"], 50, folder):
        raise NotMeasured(f"a run of `true` exited {code}")
    return time.perf_counter() - began


def start_up(contenders: list[Contender], folder: Path, rounds: int) -> dict[str, float]:
    """Median seconds for a whole run of `true`. They take turns, to share the machine's moods."""
    samples: dict[str, list[float]] = {each.key: [] for each in contenders}
    for _ in range(rounds):
        for each in contenders:
            samples[each.key].append(_run_true(each, folder))
    return {key: statistics.median(times) for key, times in samples.items()}


def runs_per_second(contender: Contender, folder: Path, seconds: float = 3) -> float:
    began = time.perf_counter()

    def keep_running(_: int) -> float:
        runs = 0
        while time.perf_counter() < began + seconds:
            _run_true(contender, folder)
            runs += 1
        return runs / (time.perf_counter() - began)

    callers = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(keep_running, range(callers)))


def memory_per_run(contender: Contender, folder: Path, runs: int) -> float:
    """How much the proportional set size of us and our descendants grows, less the commands'."""
    _run_true(contender, folder)
    before = _family_memory()
    with ThreadPoolExecutor(runs) as pool, _fifo(folder, os.O_RDWR) as (path, _):
        # It waits until we close the FIFO. systemd-run would spell out a bare name.
        command = ["/bin/cat", path]
        started = [pool.submit(contender.run, command, 50, folder) for _ in range(runs)]
        while (
            sum(each.info["cmdline"] == command for each in psutil.process_iter(["cmdline"])) < runs
        ):
            if any(each.done() for each in started):
                raise NotMeasured("a waiting run ended early")
            time.sleep(0.1 * SLOWDOWN)
        time.sleep(1)  # for whatever a wrapper does once the command is running
        family = psutil.Process().children(recursive=True)
        if contender.call and sum(_command_of(each) == command for each in family) < runs:
            raise NotMeasured("its processes are not our descendants")
        return (_family_memory(but=command) - before) / runs


def _family_memory(but: list[str] | None = None) -> int:
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            total += process.memory_full_info().pss if _command_of(process) != but else 0
        except psutil.NoSuchProcess:
            pass
        except psutil.AccessDenied:
            raise NotMeasured("only root may read its memory") from None
    return total


def _command_of(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def build_crowd(folder: Path) -> str:
    source = Path(__file__).with_name("peers_crowd.c")
    try:
        subprocess.run(["cc", "-static", "-o", folder / "crowd", source], check=True)
    except (OSError, subprocess.CalledProcessError):
        raise NotMeasured("it needs a C compiler and a static libc") from None
    return str(folder / "crowd")


def teardown(contender: Contender, folder: Path, crowd: str, size: int, lead: float) -> float:
    """Seconds from the deadline until the wrapper has returned and the tree is gone.

    `lead` is about how long the tree needs to grow. The deadline is put after that.
    """
    assert size == 1 or IN_GUEST
    for timeout in (math.ceil(lead), math.ceil(2 * lead + 1)):
        with _fifo(folder, os.O_RDONLY) as (path, fd):
            launched = time.monotonic()
            contender.run([crowd, path, str(size)], timeout, folder)
            said = _read_to_end(fd)
            gone = time.monotonic()
        if said:
            began, grown = map(float, said.split())
            deadline = (launched if contender.clock_from_launch else began) + timeout
            if grown < deadline - 0.1:
                return max(0.0, gone - deadline)
    raise NotMeasured("the tree had not grown by the deadline")


def _read_to_end(fd: int) -> bytes:
    said = b""
    while True:
        try:
            if not (data := os.read(fd, 100)):
                return said
            said += data
        except BlockingIOError:
            if not select.select([fd], [], [], 10)[0]:
                raise NotMeasured("the tree leaked") from None


def bare_teardown(folder: Path, crowd: str, size: int) -> tuple[float, float]:
    """Seconds for the tree to grow; and from writing cgroup.kill to having reaped it all."""
    assert IN_GUEST
    (group := Path(f"/sys/fs/cgroup/bench-{os.urandom(4).hex()}")).mkdir()
    enter = ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', group]
    with adopting_orphans(), _fifo(folder, os.O_RDONLY) as (path, fd):
        top = subprocess.Popen([*enter, crowd, path, str(size)], process_group=0)
        select.select([fd], [], [], 50)
        began, grown = map(float, os.read(fd, 100).split())
        time.sleep(0.3)  # for the last children to reach their pause
        killed = time.monotonic()
        (group / "cgroup.kill").write_text("1")
        top.wait()
        for _ in range(size - 1):
            os.waitpid(-top.pid, 0)
        reaped = time.monotonic()
    group.rmdir()
    return grown - began, reaped - killed


def audit(contender: Contender, folder: Path, start_up: float) -> dict[str, dict[str, object]]:
    """Each tree's finding."""
    assert IN_GUEST
    # A wrapper that is slow to start must not be slowed further, and then taken for hung.
    jobs = 3 if start_up < 4 else 2 if start_up < 8 else 1
    options = ["--json", "--rough", f"--jobs={jobs}"]
    options += [f"--tree={name}" for name in _AUDITED]
    command = [sys.executable, "-m", "sandbox", "audit", *options, "--", *contender.argv()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if not done.stdout:
        raise NotMeasured(done.stderr.strip().splitlines()[-1])
    findings = {each["tree"]: each for each in json.loads(done.stdout)["trees"]}
    if all(each["result"] == "not_started" for each in findings.values()):
        raise NotMeasured("no tree started in time")
    return findings


def attempt(measure: Callable[[], object]) -> object:
    """The figure, or as text the reason why there is none."""
    try:
        return measure()
    except NotMeasured as error:
        return str(error)
