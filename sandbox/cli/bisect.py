"""`sandbox bisect`."""

from __future__ import annotations

import os
import signal
import sys
from dataclasses import asdict
from typing import Any

import click

from sandbox.cli.display import complain, json_option, print_json, print_lines
from sandbox.library import bisecting
from sandbox.records.values import Bisected, Try
from sandbox_platform.posix.pathrules import listed

_LINES_SHOWN = 15
_DIVIDER = "--"


class _WithCommand(click.Command):
    """What follows `--` is the command, so that the run before it can be left out."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index(_DIVIDER) if _DIVIDER in args else len(args)
        ctx.meta["command"] = args[at + 1 :]
        if not (args[at + 1 :] or ctx.resilient_parsing or {"-h", "--help"} & {*args}):
            raise click.UsageError("give a command after --, as in: sandbox bisect -- pytest", ctx)
        return super().parse_args(ctx, args[:at])


@click.command(cls=_WithCommand)
@click.option("--timeout", metavar="DUR", help="A try that takes longer has failed.")
@click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="Give the tries this variable.")
@click.option("--read", metavar="PATH", multiple=True, help="Let them read this too.")
@click.option("--allow-host", metavar="HOST[:PORT]", multiple=True, help="Let them reach this too.")
@json_option
@click.argument("wanted", required=False, metavar="[RUN] -- COMMAND [ARG...]")
@click.pass_context
def bisect(ctx: click.Context, /, wanted: str | None, as_json: bool, **options: Any) -> None:
    """Find the step of a run after which COMMAND fails.

    Each try runs in a copy, confined as the run was, but without its keys and variables. RUN is by
    default this folder's last that changed something. It exits 1 if no step is to blame.

    \b
    Examples:
      sandbox bisect -- pytest -x
      sandbox bisect nightly --timeout 5m -- make test
    """
    given = {name: value for name, value in options.items() if value}
    if paths := given.get("read"):
        given["read"] = [os.path.abspath(os.path.expanduser(path)) for path in paths]
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the copy is removed
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    found = bisecting.bisect(wanted, ctx.meta["command"], given, _tell)
    if found.not_tried:
        complain(
            f"the tries lacked what the run changed in {listed(found.not_tried)}, as your folder "
            f"does; `sandbox apply {found.id} PATH` brings that to both"
        )
    if as_json:
        print_json(asdict(found))
    else:
        shown = found.output.splitlines()[-_LINES_SHOWN:] * (found.outcome != "passes")
        print_lines([*(f"  | {line.expandtabs()}" for line in shown), *_verdict(found)])
    sys.exit(0 if found.outcome == "found" else 1)


def _tell(one: Try) -> None:
    where = "before the end of" if one.is_before else "after"
    when = f"{where} step {one.step}" if one.step else "at the start"
    complain(f"{when}: " + (f"fails with exit code {one.exit_code}" if one.exit_code else "passes"))


def _verdict(found: Bisected) -> list[str]:
    if found.outcome == "passes":
        return [f"the command passes after the last step of run {found.id}"]
    if found.outcome == "failed_before":
        return [
            f"the command fails before step 1 of run {found.id} too",
            "if it passes outside, it may need --env, --read or --allow-host",
        ]
    if found.outcome == "not_the_run":
        return [f"it broke by a change that was not the run's, before or in step {found.step}"]
    chosen = f"{found.id} --step {found.step}"
    return [
        f"step {found.step} is the first after which the command fails",
        f"`sandbox diff {chosen}` shows it, and `sandbox undo {chosen}` takes it back",
    ]
