"""Runs, several at a time, whose own processes are killed or stopped at random moments.

    python -m support.soak FOLDER RUNS LANES SEED

Each client is a fork of this process that goes on as `sandbox run` does, which spares the
emulated guest an interpreter's start-up for each. What was seen goes to FOLDER/N/seen.json.
A run starts in FOLDER/N/project, and tells what it has done in FOLDER/N/signs.
"""

import contextlib
import fcntl
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil

import sandbox.cli.run
import sandbox.client.client
import sandbox.features.changes.confinement
import sandbox.features.changes.copies.placing
import sandbox.features.changes.feature
import sandbox.features.changes.live.pairing
import sandbox.features.changes.live.service
import sandbox.features.images.feature
import sandbox.features.images.planning
import sandbox.features.steps.feature
import sandbox.keeper.keeper
import sandbox.keeper.launcher
import sandbox_platform.scan  # noqa: F401
from support import SLOWDOWN, images, wait_for
from support.parts import is_dead

SETUPS = [
    {},
    {},
    {"seal": "off"},
    {"seal": "landlock"},
    {"backend": "cgroup"},
    {"backend": "cgroup", "seal": "off"},
    {"backend": "subreaper"},
    {"backend": "subreaper", "seal": "off"},
]
# Each process holds a shared lock, which is therefore free just when the tree is gone.
TREE = """exec 9<"$1/alive"; flock -s 9; : >"$1/started"; (trap '' TERM; setsid sleep 55 &)"""
# Each piece of work is told once it is done, so none that was told may be lost.
WORK = """for n in $(seq 40); do
    echo $n >"made-$n" && echo $n >>journal && echo $n >>"$1/wrote"
    [ -d .git ] && git add "made-$n" && git commit -qm $n && echo $n >>"$1/committed"
    sleep $2
done; sleep 55"""
SCRIPTS = {
    "plain": "sleep 55 & wait",
    "work_copy": WORK,
    "copy": WORK,
    "image": f"mkdir /new; echo x >/new/file; chown -R someone /new; {WORK}",
}
KINDS = ["plain", "work_copy", "image", "plain", "copy", "work_copy", "image work_copy"]
PARTS = ["client", "keeper", "init"]

wait = partial(wait_for, seconds=12 * SLOWDOWN + 60, every=0.003)


def is_gone(folder):
    with open(folder / "alive") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def make_image(top):
    """Busybox has no `flock`, so the image gets the host's, with its libraries."""
    flock = shutil.which("flock")
    needed = re.findall(r"/\S+", subprocess.check_output(["ldd", flock], text=True))
    files = (images.entry(p[1:], Path(p).read_bytes(), mode=0o755) for p in (flock, *needed))
    return images.tiny(top / "image", images.tar_of(*files))


def make_repository(top):
    script = """git init -q --template= repository; cd repository
        git config user.name Someone; git config user.email someone@example.org
        git config maintenance.auto false; git commit -qm first --allow-empty"""
    subprocess.run(["sh", "-ec", script], cwd=top, check=True)


def prepare(folder, kinds, image, chance):
    """Make the run's folders. Returns the options that its kinds need."""
    (folder / "signs").mkdir(parents=True)
    for name in ("alive", "wrote", "committed"):
        (folder / "signs" / name).touch()
    if "image" not in kinds and "plain" not in kinds and chance.random() < 0.5:
        shutil.copytree(folder.parent / "repository", folder / "project")
    (folder / "project").mkdir(exist_ok=True)
    (folder / "project/mine").write_text("before\n")
    if "plain" in kinds:
        return chance.choice(SETUPS)
    options = {"write": [".", str(folder / "signs")]} | dict.fromkeys(kinds, True)
    if "image" in kinds:
        setups = [each for each in SETUPS if "seal" not in each]
        return options | chance.choice(setups) | {"image": image}
    return options | chance.choice([each for each in SETUPS if each.get("seal") != "off"])


def start_client(folder, options, script):
    if pid := os.fork():
        return pid
    os.setsid()
    os.chdir(folder / "project")
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    command = ["sh", "-c", f"{TREE}; {script}", "sh", str(folder / "signs"), str(0.03 * SLOWDOWN)]
    return sandbox.cli.run.run(options, command)


def find_parts(client):
    """Those that exist so far. Init is the keeper's first child."""
    found = [psutil.Process(client)]
    with contextlib.suppress(psutil.Error, OSError):
        while len(found) < len(PARTS):
            pid = found[-1].pid
            if not (children := Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
                break
            child = psutil.Process(int(children[0]))
            if child.ppid() != pid:
                break
            found.append(child)
    return dict(zip(PARTS, found, strict=False))


def find_helper(parts, chance):
    """One of the keeper's other children, such as the one that carries the work."""
    with contextlib.suppress(psutil.Error, KeyError, IndexError):
        others = [each for each in parts["keeper"].children() if each != parts["init"]]
        return {"helper": chance.choice(others)}
    return {}


def one_run(folder, kinds, image, chance):
    signs, timeout = folder / "signs", 0.15 * SLOWDOWN
    options = {"timeout": timeout, "grace": timeout / 4, "name": folder.name}
    options |= {"report": str(folder / "report")} | prepare(folder, kinds, image, chance)
    victims = chance.sample(PARTS, chance.choice([1, 1, 1, 2, 2, 3]))
    blows = {name: chance.choice([signal.SIGKILL, signal.SIGSTOP]) for name in victims}
    is_late = "plain" not in kinds and chance.random() < 0.3  # as the work is carried or removed
    if signal.SIGKILL in blows.values() and chance.random() < 0.7 and not is_late:
        options["timeout"] = 10 * timeout  # so that the kill comes first, however busy we are
    if "work_copy" in kinds and chance.random() < 0.3:
        blows["helper"] = signal.SIGKILL
    client = start_client(folder, options, SCRIPTS[kinds[0]])
    reported = (folder / "report").exists
    started, ours = (signs / "started").exists, psutil.Process(client)
    if is_late or chance.random() < 0.75:  # else during the start-up
        wait(lambda: started() or is_dead(ours), f"run {folder.name} to start", every=0.01)
    with open(folder / "project/mine", "a") as mine:
        mine.write("meanwhile\n")
    if is_late:
        wait(lambda: is_gone(signs), f"run {folder.name} to end", every=0.01)
    time.sleep(chance.uniform(0, (0.3 if is_late else 1.1) * timeout))
    parts = find_parts(client)
    targets = parts | (find_helper(parts, chance) if "helper" in blows else {})
    for name, number in blows.items():
        with contextlib.suppress(psutil.Error, KeyError):
            targets[name].send_signal(number)
    if blows.get("client") == signal.SIGSTOP:
        time.sleep(chance.uniform(0, timeout))
        os.kill(client, signal.SIGCONT)
    told = f"run {folder.name}, {options}, {blows}"
    wait(lambda: is_dead(parts["client"]), f"the client of {told}")
    status = os.waitstatus_to_exitcode(os.waitpid(client, 0)[1])
    seen = {"status": status, "gone_at_exit": is_gone(signs), "options": options, "blows": blows}
    seen["kinds"] = kinds
    for name, part in parts.items():  # ours may carry on after the client; see what they claim
        if name != "client" and blows.get(name) == signal.SIGSTOP and has_no_alarm(name, part):
            with contextlib.suppress(psutil.Error):
                part.resume()
        wait(lambda part=part: reported() or is_dead(part), f"the {name} of {told}")
    seen["gone_at_report"] = is_gone(signs) if reported() else None
    (folder / "seen.json").write_text(json.dumps(seen))


def has_no_alarm(name, process):
    """Stopped before its first step, it has made nothing, and cannot wake itself.

    /proc also lists an alarm that is not set yet. The keeper sets its own just before `setsid`.
    """
    try:
        if name == "keeper":
            return os.getsid(process.pid) != process.pid
        return not Path(f"/proc/{process.pid}/timers").read_text()
    except OSError:
        return False


def main(top, runs, lanes, seed):
    image = make_image(top)
    make_repository(top)
    for lane in range(lanes):
        if os.fork() == 0:
            for number in range(lane, runs, lanes):
                kinds = KINDS[number % len(KINDS)].split()
                try:
                    one_run(top / str(number), kinds, image, random.Random(f"{seed}/{number}"))
                except AssertionError as hang:  # the run then has no seen.json, which is its fault
                    print(hang, flush=True)
                if number % 100 == 99:
                    print(f"run {number + 1} of {runs}", flush=True)
            os._exit(0)
    return max(os.wait()[1] for _ in range(lanes)) != 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *map(int, sys.argv[2:])))
