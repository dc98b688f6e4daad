"""`sandbox apply` and `discard`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import asdict

import click

from sandbox.cli.display import complain, json_option, print_json, print_lines, run_argument
from sandbox.client import copies, review
from sandbox.errors import SandboxError
from sandbox.features.base import Pace
from sandbox.features.changes.checkpoints import Checkpoint
from sandbox.policy.user import current_folder
from sandbox.records.values import Applied
from sandbox.text import count

_MOST_NAMED = 20


@click.command()
@run_argument
@click.argument("words", nargs=-1, metavar="[RUN...] [PATH...]", type=click.Path(readable=False))
@click.option("--branch", metavar="NAME", help="Bring the work as commits on this new branch.")
@click.option("--force", is_flag=True, help="In each conflict, let the run's version win.")
@json_option
def apply(
    wanted: str, words: tuple[str, ...], branch: str | None, force: bool, as_json: bool
) -> None:
    """Bring the work that waits into the project, merged by lines.

    Several runs are applied in turn, up to the first conflict. What is held back, and ignored
    folders, come only when named. With PATHs, only those files come; .git stands for the commits.

    \b
    Examples:
      sandbox apply $FIRST $SECOND
      sandbox apply $RUN src/ README.md
      sandbox apply $RUN --branch second && git merge second
    """
    done: list[dict[str, object]] = []
    with review.opened_store() as store:
        runs, paths = copies.runs_and_paths(store, wanted, words)
        here, tell, is_one = current_folder() or "/", Pace(complain), len(runs) == 1
        try:
            for run in runs:
                applied = copies.apply(
                    store,
                    run.id,
                    paths,
                    here,
                    branch=branch,
                    force=force,
                    tell=tell,
                    joins=bool(done),
                )
                done.append(asdict(applied) | {"id": run.id})
                lines = () if as_json else _lines(applied, run)
                print_lines(line if is_one else f"run {run.id}: {line}" for line in lines)
        except SandboxError:
            if not is_one:
                complain(f"still to be applied: {' '.join(run.id for run in runs[len(done) :])}")
            raise
        finally:
            if as_json and done:
                print_json(done[0] if is_one else done)


def _lines(applied: Applied, run: Checkpoint) -> Iterator[str]:
    if applied.files:
        yield f"applied {count(len(applied.files), 'file')}"
    yield from applied.git
    if not (applied.undo_id or applied.git):
        yield "there was nothing to apply"
    yield from applied.notices
    if applied.held_back:
        yield f"held back, until you name them: {_named(applied.held_back)}"
    if applied.not_applied:
        cause = "as hidden, skipped, too large or in the way of what is held back"
        yield f"not applied, {cause}: {_named(applied.not_applied)}"
    if applied.copy:
        yield f"the rest waits in {applied.copy}; `sandbox discard {run.id}` would drop it"
    if applied.undo_id:
        yield f"`sandbox undo {applied.undo_id}` takes this back"


def _named(paths: list[str]) -> str:
    """As they can be typed here."""
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(map(os.path.relpath, paths[:_MOST_NAMED])) + more


@click.command()
@run_argument
@click.argument("others", nargs=-1, metavar="[RUN...]")
@json_option
def discard(wanted: str, others: tuple[str, ...], as_json: bool) -> None:
    """Drop all of these runs' work that has not reached the project."""
    done: list[dict[str, object]] = []
    with review.opened_store() as store:
        # One run is not looked up in the store, which a full disk may keep shut.
        runs = copies.runs_and_paths(store, wanted, others, whole_runs=True)[0] if others else []
        try:
            for word in [run.id for run in runs] or [wanted]:
                run_id, had_work, left = copies.discard(store, word)
                done.append({"discarded": run_id, "had_work": had_work, "left_in_home": left})
                outcome = "discarded what waited" if had_work else "nothing waited"
                print_lines([] if as_json else [f"{outcome} of run {run_id}"])
                for path in left:
                    complain(f"still in the private home, where later runs obey it: {path}")
        finally:
            if as_json and done:
                print_json(done if len(runs) > 1 else done[0])
