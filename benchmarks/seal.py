"""What a seal adds to a run, and what file rules add to a run and to a file-heavy job."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 40
JOB_ROUNDS = 9
SANDBOX = [sys.executable, "-m", "sandbox", "run", "--quiet"]

# It times itself, so that the run's start-up is left out.
FILE_JOB = """
import os, shutil, time
began = time.perf_counter()
for folder in range(20):
    os.makedirs(path := f"tree/src/{folder}")
    for file in range(100):
        with open(f"{path}/{file}", "w") as out:
            out.write("text\\n" * 800)
shutil.copytree("tree", "copy")
for parent, _, names in os.walk("copy"):
    for name in names:
        with open(f"{parent}/{name}") as source:
            source.read()
shutil.rmtree("tree")
shutil.rmtree("copy")
print(time.perf_counter() - began)
"""


def start_up(options: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run([*SANDBOX, *options, "--", "true"], check=True, capture_output=True)
    return time.perf_counter() - began


def file_job(options: list[str]) -> float:
    command = [*SANDBOX, *options, "--", sys.executable, "-c", FILE_JOB]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def compare(seal: str, rules: list[str]) -> None:
    """Each round has all variants, so that a change of load falls on them alike."""
    sealed = ["--seal", seal]
    if subprocess.run([*SANDBOX, *sealed, *rules, "--", "true"], capture_output=True).returncode:
        print(f"| `{seal}` seal | does not work here | |")
        return
    variants = (["--seal", "off"], sealed, [*sealed, *rules])
    rounds = [[start_up(options) for options in variants] for _ in range(ROUNDS)]
    by_seal = statistics.median(plain - off for off, plain, _ in rounds) * 1000
    by_rules = statistics.median(ruled - plain for _, plain, ruled in rounds) * 1000
    ratios = [file_job(variants[2]) / file_job(sealed) for _ in range(JOB_ROUNDS)]
    print(f"| `{seal}` seal, added to a run | {by_seal:.1f} ms | 10 ms |")
    print(f"| file rules under `{seal}`, added to a run | {by_rules:.1f} ms | 5 ms |")
    is_noise = statistics.quantiles(ratios)[0] < 1
    slowdown = "lost in the noise" if is_noise else f"{statistics.median(ratios) - 1:.1%}"
    print(f"| file rules under `{seal}`, added to a file-heavy job | {slowdown} | 5% |")


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        os.environ["SANDBOX_STATE_DIR"] = f"{top}/state"
        for name in ("home/.ssh", "home/tools", "home/project"):
            os.makedirs(f"{top}/{name}")
        os.chdir(f"{top}/home/project")
        subprocess.run(["git", "init", "--quiet"], check=True)
        for seal in ("namespaces", "landlock"):
            compare(seal, ["--hide", f"{top}/home", "--read", f"{top}/home/tools", "--write", "."])


if __name__ == "__main__":
    main()
