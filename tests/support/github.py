"""A stand-in for GitHub's runner, after the behaviour of actions/runner's source.

It starts a step with two pipes, obeys workflow commands on both, and cancels as the runner does.
It also runs alone, on any host shape: python3 -m support.github FOLDER INPUTS_AS_JSON [cancel]
"""

import json
import os
import re
import select
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import yaml

from support import PATIENCE, ROOT, scaled

FILES = ("ENV", "PATH", "OUTPUT", "STATE", "STEP_SUMMARY")
KNOWN = {"stop-commands", "error", "warning", "notice", "add-mask", "set-output", "group"}


class Step:
    def __init__(self, folder, script, env, shell=("bash", "-e")):
        temp = Path(folder, "_temp")
        (temp / "_runner_file_commands").mkdir(parents=True, exist_ok=True)
        self.workspace = Path(folder, "workspace")
        self.workspace.mkdir(exist_ok=True)
        self.files = {n: temp / "_runner_file_commands" / f"{n}_{uuid.uuid4()}" for n in FILES}
        for file in self.files.values():
            file.touch()
        (path := temp / f"{uuid.uuid4()}.sh").write_text(script)
        env = env | {f"GITHUB_{name}": str(file) for name, file in self.files.items()}
        env |= {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(self.workspace)}
        self.process = subprocess.Popen(
            [*shell, path],
            cwd=self.workspace,
            env=env | {"RUNNER_TEMP": str(temp)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._read = {self.process.stdout.fileno(): b"", self.process.stderr.fileno(): b""}
        self._open = set(self._read)

    def read_until(self, done, seconds=PATIENCE):
        give_up = time.monotonic() + seconds
        while not done() and time.monotonic() < give_up:
            for fd in select.select(list(self._open), [], [], 0.02)[0]:
                self._read[fd] += (data := os.read(fd, 1 << 16))
                if not data:
                    self._open.remove(fd)
        return done()

    def has_exited(self):
        return self.process.poll() is not None

    def finish(self, seconds=PATIENCE):
        assert self.read_until(lambda: self.has_exited() and not self._open, seconds), self.log
        self.process.stdout.close()
        self.process.stderr.close()
        self.returncode = self.process.returncode
        return self

    def cancel(self, first_wait=7.5):
        """Returns the signals that it took. The pipes get 5 s after the top process has gone."""
        sent = []
        waits = {signal.SIGINT: first_wait, signal.SIGTERM: 2.5, signal.SIGKILL: PATIENCE}
        for number, wait in waits.items():
            self.process.send_signal(number)
            sent.append(number.name)
            if self.read_until(self.has_exited, wait):
                break
        self.finish(scaled(5))
        return sent

    @property
    def streams(self):
        return [data.decode(errors="replace") for data in self._read.values()]

    @property
    def log(self):
        return "".join(self.streams)

    @property
    def obeyed(self):
        """(command, data) for all that the runner could obey, whichever stream it read first."""
        out, err = (re.split(r"\r\n|\r|\n", text) for text in self.streams)
        return list(dict.fromkeys(_obey(out + err) + _obey(err + out)))

    @property
    def outputs(self):
        return dict(line.split("=", 1) for line in self.files["OUTPUT"].read_text().splitlines())

    @property
    def summary(self):
        return self.files["STEP_SUMMARY"].read_text()


def _obey(lines):
    obeyed, token = [], None
    for line in lines:
        found = re.match(r"\s*::([^ :]+).*?::(.*)", line) or re.search(
            r"##\[([^] ]+).*?](.*)", line
        )
        if not found:
            continue
        if token:
            token = None if found[1] == token else token
        elif found[1] == "stop-commands":
            token = found[2]
        elif found[1] in KNOWN:
            obeyed.append((found[1], found[2]))
    return obeyed


def start_action(folder, inputs, env):
    """The step of the real action.yml, with its expressions filled in as GitHub would."""
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    assert inputs.keys() <= action["inputs"].keys()
    values = {name: about.get("default", "") for name, about in action["inputs"].items()} | inputs
    (step,) = action["runs"]["steps"]

    def fill(text):
        return re.sub(r"\$\{\{ inputs\.([\w-]+) }}", lambda found: values[found[1]], text)

    env = env | {name: fill(value) for name, value in step["env"].items()}
    shell = ("bash", "--noprofile", "--norc", "-eo", "pipefail")
    return Step(folder, fill(step["run"]), env | {"GITHUB_ACTION_PATH": str(ROOT)}, shell)


def main(folder, inputs, cancel=None):
    step = start_action(folder, json.loads(inputs), dict(os.environ))
    if cancel:
        assert step.read_until(lambda: "\nstarted\n" in step.log, 200), step.log
    signals = step.cancel() if cancel else []
    step.finish(200)
    result = {name: getattr(step, name) for name in ("returncode", "log", "obeyed", "outputs")}
    print(json.dumps(result | {"signals": signals, "env": step.files["ENV"].read_text()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
