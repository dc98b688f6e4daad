"""An agent or a sample cannot take the machine down, and does not notice the limits till then."""

import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from sandbox.adapters.sample import SampleSandbox
from sandbox.policy import profiles
from support import wait_for
from support.cgroups import HIERARCHY, enter, rogue, use
from support.grids import each_of
from support.marks import needs_linux, needs_root_shape
from support.seals import SEALS, at_home, seal_with, shell

ALL = {"memory", "pids", "max_disk"}
MEGABYTE = 1 << 20


def defaults_in(enforcement):
    return {name for name, how in enforcement.items() if name in ALL and "default" in how}


def assert_ended(done, limit, flag):
    assert done.returncode == 123, done.err
    assert (done.report["outcome"], done.report["limit"]) == ("limit", limit)
    assert done.report["cleanup"]["verdict"] == "clean"
    assert "default" in done.said[-1] and flag in done.said[-1]


@pytest.mark.parametrize("name", [*profiles.agents(), "unattended"])
def test_every_agents_profile_has_them(name):
    assert any(each.get("default-limits") for each in profiles.stack([name]).values())


@pytest.mark.parametrize("seal", SEALS)
def test_they_change_nothing_else_about_a_run(user_cli, seal):
    cli = seal_with(at_home(user_cli), seal)
    for strict in ([], ["--strict"]):
        plain = shell(cli, *strict, script="true")
        limited = shell(cli, *strict, "--default-limits", script="true")
        assert (limited.returncode, limited.err) == (plain.returncode, plain.err)
        for field in ("backend", "seal", "notices"):
            assert limited.report[field] == plain.report[field]
        assert not defaults_in(plain.report["enforcement"])
        assert defaults_in(limited.report["enforcement"]) == ALL


@pytest.mark.parametrize(("name", "value"), [("memory", "1T"), ("pids", 99999), ("max_disk", "1T")])
def test_an_option_takes_the_place_of_its_default(folder, monkeypatch, name, value):
    monkeypatch.setenv("XDG_DATA_HOME", str(folder))
    with SampleSandbox(quiet=True, timeout=50, **{name: value}) as box:
        box.run(["true"])
    assert defaults_in(box.result.enforcement) == ALL - {name}


@pytest.mark.slow
@needs_linux
def test_a_waiting_run_is_seldom_looked_at(cli):
    run = cli.start("--default-limits", command=["sleep", "50"])

    def watcher():
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):  # it has gone
                text, words = status.read_text(), status.with_name("cmdline").read_bytes()
                if "sandbox-limits" in text and bytes(run.report_path) in words:
                    return text
        return None

    def sleeps():
        return int(re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", watcher())[1])

    wait_for(watcher, "the watcher")
    before, began = sleeps(), os.times().elapsed
    wait_for(lambda: sleeps() >= before + 4, "a few rounds")
    assert os.times().elapsed - began > 0.9
    run.terminate()
    assert run.finish().report["cleanup"]["verdict"] == "clean"


class SmallDisk:
    """A run that works on a tmpfs of 64M, which only its own mount namespace has."""

    def __init__(self, cli):
        self.cli, self.place = cli, cli.folder / "disk"
        self.place.mkdir()

    def mounting(self, before=":"):
        mount = (
            f"mount -t tmpfs -o size=64m,nr_inodes=3000 none {self.place}; cd {self.place}; "
            f'mkdir project tmp; export TMPDIR=$PWD/tmp; cd project; {before}; exec "$@"'
        )
        return ["unshare", "--mount", "sh", "-ec", mount, "sh"]

    def start(self, script, *options, before=":"):
        self.run = self.cli.start(
            *("--timeout", 50, "--default-limits", "--write", ".", *options),
            command=["bash", "-c", script],
            program=[*self.mounting(before), *self.cli.argv],
        )
        self.seen_from_outside = Path(f"/proc/{self.run.pid}/root{self.place}")
        return self.run


@pytest.fixture(params=SEALS)
def disk(request, as_root, cli):
    if reason := cli.why_not("--seal", "namespaces"):
        pytest.skip(f"no namespaces seal: {reason}")
    return SmallDisk(seal_with(cli, request.param))


def write(megabytes):
    return f"head -c {megabytes}M /dev/zero"


FILLERS = {
    "at once": f"{write(99)} >big",
    "bit by bit": f"for n in $(seq 99); do {write(1)} >$n; sleep 0.01; done",
    "by appending": f"{write(99)} >>old",
    "without writing": "fallocate -l 61M big",
    "in its temporary folder": f"{write(99)} >${{TMPDIR:-/tmp}}/big",
    "without a name": f"exec 3>big; rm big; {write(99)} >&3",
    "with empty files": "touch $(seq 3000)",
}


@each_of("disk")
@pytest.mark.parametrize("how", FILLERS)
def test_a_run_that_fills_the_disk_is_ended(disk, how):
    done = disk.start(f"{FILLERS[how]}; sleep 45; :", before="touch old").finish()
    assert_ended(done, "disk", "--max-disk")


def test_a_command_of_an_open_sandbox_is_told_why_it_was_ended(disk):
    source = (
        "from sandbox.adapters.sample import SampleSandbox\n"
        f"with SampleSandbox(seal={disk.cli.seal!r}, timeout=50) as box:\n"
        f"    done = box.run(['sh', '-c', '{write(99)} >big; sleep 45'])\n"
        "print(done.limit, done.reason)"
    )
    disk.cli.env["XDG_DATA_HOME"] = str(disk.cli.folder / "data")
    done = disk.cli(program=[*disk.mounting(), sys.executable, "-c", source])
    assert done.out.startswith("disk ") and "--max-disk" in done.out, done.err


def test_max_disk_lets_it_use_the_reserve(disk):
    done = disk.start(f"{write(61)} >big; sleep 1", "--max-disk", "1G").finish()
    assert done.returncode == 0, done.err


def test_what_another_program_writes_does_not_end_it(disk):
    """What the run wrote at first is no share of the last fall, though it is a fifth of that."""
    work = "echo line >>log; echo x | dd of=database conv=notrunc status=none; sleep 0.05"
    script = f"{write(2)} >own; echo ready; until [ -e stop ]; do {work}; done"
    run = disk.start(script, before=f"{write(20)} >database")
    assert run.stdout.readline() == "ready\n"
    log = disk.seen_from_outside / "project/log"
    with suppress(FileNotFoundError):  # it was ended, and its words below say why
        for size in (30, 10):
            (disk.seen_from_outside / f"download-{size}").write_bytes(bytes(size * MEGABYTE))
            log.write_text("")
            wait_for(lambda: len(log.read_text().split()) > 25, "several looks at the disk")
        (disk.seen_from_outside / "project/stop").touch()
    assert run.finish().returncode == 0, run.err


def test_it_may_work_on_a_disk_that_is_nearly_full_but_not_fill_it(disk):
    before = f"{write(59)} >../ballast"
    done = disk.start(f"{write(1)} >small; sleep 1", before=before).finish()
    assert (done.returncode, done.said) == (0, [])
    done = disk.start(f"{write(9)} >big; sleep 45", before=before).finish()
    assert_ended(done, "disk", "--max-disk")


def on_a_small_host(cli, megabytes):
    """As in an LXC container, /proc/meminfo tells of less memory than the kernel has."""
    (meminfo := cli.folder / "meminfo").write_text(f"MemTotal: {megabytes << 10} kB\n")
    script = f'mount --bind {meminfo} /proc/meminfo && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh", *cli.argv]


@pytest.mark.rough
@needs_root_shape
@pytest.mark.parametrize("backend", ["subreaper", "session", "systemd"])
def test_a_hog_is_ended_at_three_quarters_of_the_memory(cli, tree, backend):
    program = on_a_small_host(use(cli, backend), 80)
    done = cli.run("--default-limits", command=rogue(tree, "small_hog"), program=program)
    assert_ended(done, "memory", "60M of memory; --memory")
    assert tree.is_gone()
    assert ("memory.max" in done.report["enforcement"]["memory"]) == (backend == "systemd")


@pytest.mark.rough
@needs_root_shape
def test_files_in_the_runs_own_memory_count(cli):
    options = ("--backend", "subreaper", "--seal", "namespaces", "--write", ".", "--default-limits")
    script = f"{write(70)} >/dev/shm/big; sleep 45"
    done = shell(cli, *options, script=script, program=on_a_small_host(cli, 80))
    assert_ended(done, "memory", "--memory")


@pytest.mark.rough
@needs_root_shape
@pytest.mark.parametrize("backend", ["subreaper", "session", "systemd"])
def test_threads_are_ended_at_half_of_what_the_user_may_have(cli, tree, backend):
    done = use(cli, backend).run(
        "--default-limits",
        command=rogue(tree, "threads"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NPROC, (20, 20)),  # root may pass it
    )
    assert_ended(done, "pids", "10 processes and threads; --pids")
    assert tree.is_gone()


@pytest.mark.rough
@needs_root_shape
@pytest.mark.parametrize("backend", ["subreaper", "systemd"])
def test_they_are_in_proportion_to_the_callers_cgroup(cli, backend):
    (inner := HIERARCHY / f"default-limits-{os.getpid()}/inner").mkdir(parents=True)
    try:
        (inner.parent / "memory.max").write_text("400M")
        (inner.parent / "pids.max").write_text("120")
        done = use(cli, backend).run("--default-limits", command=["true"], preexec_fn=enter(inner))
    finally:
        wait_for(lambda: "populated 0" in (inner / "cgroup.events").read_text(), "an empty cgroup")
        inner.rmdir()
        inner.parent.rmdir()
    enforcement = done.report["enforcement"]
    assert enforcement["memory"].endswith(" 300M") and enforcement["pids"].endswith(" 60")
