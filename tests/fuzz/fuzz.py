"""Fuzz the gateway's parsers with atheris: fuzz.py SECONDS [TARGET...]. See `make fuzz`.

Each target's corpus, and any input that fails, stay in build/fuzz.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))


def fuzz_here(name, options):
    with atheris.instrument_imports(include=["sandbox", "sandbox_platform", "h11", "wsproto"]):
        from targets import TARGETS

        __import__("sandbox.gateway.dns")

    atheris.Setup([name, *options], TARGETS[name][0])
    atheris.Fuzz()


def fuzz(name, seeds, seconds):
    """In a process of its own, which libFuzzer ends. Returns whether nothing failed."""
    (corpus := ROOT / "build/fuzz" / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [f"-max_total_time={seconds}", "-timeout=20", f"-artifact_prefix={corpus}-", corpus]
    command = [sys.executable, __file__, "--here", name, *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    said = os.fsdecode(done.stdout)
    outcome = said[-2500:] if done.returncode else re.findall(r"Done \d+ runs.*", said)[-1]
    print(f"{name}: {outcome}", flush=True)
    return not done.returncode


def main(first, *rest):
    if first == "--here":
        fuzz_here(rest[0], rest[1:])
    from targets import TARGETS

    if unknown := set(rest) - TARGETS.keys():
        sys.exit(f"there is no target {min(unknown)}; choose from {', '.join(TARGETS)}")
    passed = [fuzz(name, TARGETS[name][1], first) for name in rest or TARGETS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main(*sys.argv[1:])
