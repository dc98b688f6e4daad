"""The GitHub Action: read the inputs, install, run as root if sudo allows, and set the outputs.

runner
 └─ main.py              the job's user; passes a cancellation on
     └─ sudo
         └─ launcher.py  takes the step's environment back, and becomes `sandbox run --user`
"""

import json
import os
import pwd
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import credentials
import install

EXIT_UNVERIFIED = 121
EXIT_FAILED = 125
PREFIX = "SANDBOX_INPUT_"


class Refused(Exception):
    """Nothing was started."""


def words(inputs: dict[str, str], name: str) -> list[str]:
    try:
        # A backslash before a line break joins lines in a shell; shlex would keep the break.
        return shlex.split(inputs.get(name, "").replace("\r\n", "\n").replace("\\\n", ""))
    except ValueError as error:
        raise Refused(
            f"the input `{name}` cannot be split into words ({error}); "
            "pass free text in the input `argument`"
        ) from None


def command_of(inputs: dict[str, str]) -> list[str]:
    if not (command := words(inputs, "command")):
        raise Refused("the input `command` is empty")
    return [*command, inputs["argument"]] if inputs.get("argument") else command


def subcommand_of(inputs: dict[str, str]) -> str:
    if (agent := inputs.get("agent", "").strip().lower() or "false") not in ("true", "false"):
        raise Refused("the input `agent` is true or false; the agent's name goes in `command`")
    return "agent" if agent == "true" else "run"


def options_of(inputs: dict[str, str]) -> list[str]:
    options = [f"--profile={name}" for name in inputs.get("profile", "").replace(",", " ").split()]
    if subcommand_of(inputs) == "run":  # `sandbox agent` confines at least as much
        options.insert(0, f"--profile={Path(__file__).resolve().with_name('defaults.toml')}")
    for name in ("timeout", "policy"):
        if value := inputs.get(name, "").strip():
            options.append(f"--{name}={value}")
    for word in (extra := words(inputs, "options")):
        if word.partition("=")[0] in ("--", "--report", "--user", "--dry-run"):
            raise Refused(f"the input `options` cannot hold {word}: the action sets up the run")
    return options + extra


def way_to_root() -> list[str]:
    """Found before the run, which may be able to write to a folder on the PATH."""
    if sys.platform != "linux" or os.geteuid() == 0 or not (sudo := shutil.which("sudo")):
        return []
    works = subprocess.run([sudo, "-n", "true"], capture_output=True).returncode == 0
    return [sudo, "-n"] if works else []


def run(python: Path, folder: Path, arguments: list[str], sudo: list[str]) -> int:
    """Arguments and variables go in a file, since sudo logs the former and alters the latter."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(PREFIX) and name not in credentials.VARIABLES
    }
    order = folder / "order.json"
    order.touch(0o600)
    os.umask(umask := os.umask(0))
    order.write_text(
        json.dumps({"arguments": arguments, "environment": environment, "umask": umask})
    )
    pending: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: pending.append(number))
    launcher = [*sudo, *map(str, (python, "-IS", Path(__file__).with_name("launcher.py"), folder))]
    with subprocess.Popen(launcher) as process:
        while True:
            try:
                return process.wait(0.1)
            except subprocess.TimeoutExpired:
                # sudo does not pass on a signal from its own process group.
                while pending and (folder / "pid").exists():
                    send(sudo, (folder / "pid").read_text(), pending.pop(0))


def send(sudo: list[str], pid: str, number: int) -> None:
    subprocess.run([*sudo, "/bin/sh", "-c", 'kill -"$0" "$1"', str(int(number)), pid])


def outputs_of(report: Path, status: int) -> dict[str, object]:
    status = 128 - status if status < 0 else status
    if status == EXIT_FAILED and not report.exists():  # an option was wrong
        return refusal()
    try:
        data = json.loads(report.read_text())
        if data["exit_code"] == status:
            outcome, verdict = data["outcome"], data["cleanup"]["verdict"]
            return {"outcome": outcome, "verdict": verdict, "exit-code": status, "report": report}
    except (OSError, ValueError, LookupError, TypeError):
        pass
    return {"outcome": "abandoned", "verdict": "unknown", "exit-code": EXIT_UNVERIFIED}


def refusal() -> dict[str, object]:
    return {"outcome": "not_started", "verdict": "clean", "exit-code": EXIT_FAILED}


def prepare(inputs: dict[str, str]) -> Callable[[], dict[str, object]]:
    """Returns what does the run, and gives the outputs."""
    subcommand, command, options = subcommand_of(inputs), command_of(inputs), options_of(inputs)
    os.chdir(inputs.get("working_directory", "").strip() or ".")
    folder = Path(tempfile.mkdtemp(prefix="sandbox-", dir=os.environ.get("RUNNER_TEMP")))
    python = install.install(folder / "venv")
    report = folder / "report.json"
    # Ours go first: a stray word among the user's ends the options, and must not drop --user.
    # The checkpoint lets sandbox take back what the post step of actions/checkout would obey.
    ours = [f"--report={report}", f"--protect={folder}", "--checkpoint"]
    if sudo := way_to_root():
        ours.append(f"--user={pwd.getpwuid(os.getuid()).pw_name}")
        for name in ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "GEMINI_CLI_HOME"):
            if value := os.environ.get(name):  # with --user, a profile heeds only --env
                ours.append(f"--env={name}={value}")
        if os.access(sys.base_prefix, os.W_OK):  # root imports from there during the run
            ours.append(f"--protect={sys.base_prefix}")
    credentials.remove(os.environ.get("GITHUB_WORKSPACE"), os.environ.get("RUNNER_TEMP"))
    arguments = [subcommand, *ours, *options, "--", *command]
    return lambda: outputs_of(report, run(python, folder, arguments, sudo))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    inputs = {
        name.removeprefix(PREFIX).lower(): value
        for name, value in os.environ.items()
        if name.startswith(PREFIX)
    }
    with open(os.environ["GITHUB_OUTPUT"], "a") as file:
        try:
            perform = prepare(inputs)
        except (Refused, OSError, subprocess.CalledProcessError) as error:
            text = str(error).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
            print(f"::error title=sandbox::{text}")
            perform = refusal
        outputs = perform()
        lines = [f"{name}={value}\n" for name, value in outputs.items()]
        file.writelines(lines)
        if not os.fstat(file.fileno()).st_nlink:  # the run wrote to it, so it has been put back
            flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
            with suppress(OSError), open(os.open(file.name, flags), "a") as restored:
                restored.writelines(lines)
    sys.exit(int(str(outputs["exit-code"])))


if __name__ == "__main__":
    main()
