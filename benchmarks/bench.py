"""Run a part of the benchmarks, and put its figures in docs/benchmarks.md."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import peers
import peers_publish
from peers import ROOT
from peers_publish import RESULTS

HERE = Path(__file__).resolve().parent
SCRIPT_LIMIT = 400


def scripts(for_guest: bool) -> list[str]:
    """The programs here but the comparison's own. One that mentions `make vm-run` runs there."""
    sources = {path.stem: path.read_text() for path in sorted(HERE.glob("*.py"))}
    return [
        name
        for name, source in sources.items()
        if not name.startswith(("_", "bench", "peers"))
        and "__main__" in source
        and ("make vm-run" in source) == for_guest
    ]


def in_guest(job: str, *options: str | Path) -> list[str | Path]:
    limit = os.environ.get("VM_TIME_LIMIT", "1800")
    return [sys.executable, ROOT / "vagrant/vm", "--time-limit", limit, *options, job]


def run_script(name: str, for_guest: bool) -> list[str]:
    """The rows that it printed, and one more if it failed."""
    path = f"benchmarks/{name}.py"
    print(f"== {path}", file=sys.stderr, flush=True)
    here = ["timeout", "-k", "10", str(SCRIPT_LIMIT), sys.executable, path]
    command = in_guest(f"python3 {path}") if for_guest else here
    done = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    rows = [
        line.replace("| ", "| In the guest: ", 1) if for_guest else line
        for line in done.stdout.decode().splitlines()
        if line.startswith("|") and line.strip("|-: ") and not line.lower().startswith("| what |")
    ]
    if done.returncode or not rows:
        rows.append(f"| `{path}` | failed (exit {done.returncode}) | |")
    print(*rows, sep="\n", flush=True)
    return rows


def run_scripts(names: list[str], for_guest: bool) -> None:
    del os.environ["PYTHONPATH"]
    for name in names:
        rows = run_script(name, for_guest)
        kept = (peers_publish.load("scripts") or {}) | {name: rows}
        current = {each: kept[each] for each in scripts(False) + scripts(True) if each in kept}
        (RESULTS / "scripts.json").write_text(json.dumps(current))


def compare(place: str, only: list[str]) -> None:
    """With `only`, the other contenders keep their last figures."""
    peers.install()
    fresh = RESULTS / "fresh" / f"{place}.json"
    fresh.parent.mkdir(exist_ok=True)
    if place == "host":
        command = [sys.executable, HERE / "peers_compare.py", fresh, *only]
    else:
        job = "in-shape root python3 benchmarks/peers_compare.py /results/guest.json"
        carry = ["--carry", f"{peers.HOME}:/srv/checkout/build/peers"]
        command = in_guest(" ".join([job, *only]), *carry, "--results", fresh.parent)
    if status := subprocess.run(command).returncode:
        sys.exit(f"the comparison failed (exit {status}); the earlier figures stay")
    results = json.loads(fresh.read_text())
    if only and (earlier := peers_publish.load(place)):
        results["figures"] = earlier["figures"] | results["figures"]
    (RESULTS / f"{place}.json").write_text(json.dumps(results, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", choices=["peers", "host", "guest", "scripts", "guest-scripts", "publish"]
    )
    parser.add_argument("only", nargs="*", help="contenders, or scripts without .py")
    arguments = parser.parse_args()
    part, only = arguments.part, arguments.only
    for_guest, of_scripts = part.startswith("guest"), part.endswith("scripts")
    known = scripts(for_guest) if of_scripts else [each.key for each in peers.CONTENDERS]
    if unknown := set(only) - set(known):
        parser.error(f"there is no {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux")
    RESULTS.mkdir(parents=True, exist_ok=True)
    peers.enter_environment()
    if part == "peers":
        peers.install()
        return
    if of_scripts:
        run_scripts(only or known, for_guest)
    elif part != "publish":
        compare(part, only)
    peers_publish.publish()


if __name__ == "__main__":
    main()
