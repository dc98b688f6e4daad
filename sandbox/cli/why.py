"""`sandbox why`: what a run with these options may do with a path or a host, and by which rule."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

import click

from sandbox.cli import answers
from sandbox.cli.answers import Answer
from sandbox.cli.app import given_options, run_options
from sandbox.cli.display import as_json_text, json_option
from sandbox.cli.help_groups import GroupedHelp
from sandbox.cli.output import refuse
from sandbox.cli.rehearsal import Rehearsal
from sandbox.plan import agents
from sandbox.plan.sources import Sources
from sandbox.policy.options import Policy
from sandbox.policy.user import current_folder
from sandbox.text import printable

_VERBS = {"read": "read", "write": "written", "connect": "reached"}


@click.command(cls=GroupedHelp, params=run_options())
@click.option("--agent", metavar="PROGRAM", help="Answer for `sandbox agent PROGRAM`.")
@json_option
@click.argument("subjects", nargs=-1, required=True, metavar="PATH|HOST...")
def why(subjects: tuple[str, ...], agent: str | None, as_json: bool, **values: object) -> None:
    """Say what a run may do with a path or a host, and why.

    It takes the options of a run, and names the rule and the flag that would change it. Nothing
    is executed, and no host is contacted. Write a path that does not exist with a slash: ./name.

    The exit code is 0 whatever the answer, and 125 if the run would be refused.

    \b
    Examples:
      sandbox why --profile claude ~/.cache/uv
      sandbox why --agent codex ~/.npmrc registry.npmjs.org
      sandbox why --net none localhost:5432
    """
    options: Mapping[str, object] = given_options(values)
    cwd, command = current_folder(), [agent] if agent else []
    questions = [answers.parse(subject, cwd) for subject in subjects]
    if agent:
        policy, _ = agents.as_agent(Policy(**options), [os.fsencode(agent)], cwd, os.environ)
        options = {**options, "profile": policy.profile}
    rehearsal = Rehearsal(options, command)
    sources = Sources(Policy(**options), rehearsal.policy, cwd, os.environ, rehearsal.remembered)
    with open(os.dup(1), "w", errors="backslashreplace") as stdout:  # the run silences ours
        report, view = rehearsal.run()
        if not view:
            refuse(f"the run would be refused: {report['error'] or report['reason']}")
        oracle = answers.Oracle(view, rehearsal.policy, sources, cwd)
        found = [oracle.answer(question) for question in questions]
        lines = [printable(line) for answer in found for line in _lines(answer)]
        stdout.write((as_json_text(found) if as_json else "\n".join(lines)) + "\n")


def _lines(answer: Answer) -> Iterator[str]:
    target = f", which leads to {answer['leads_to']}" if answer["leads_to"] else ""
    yield f"{answer['subject']}{target}"
    for each in answer["access"]:
        source = f" ({each['source']})" if each["source"] else ""
        can = "can" if each["allowed"] else "cannot"
        yield f"  {can} be {_VERBS[each['action']]}: {each['rule']}{source}"
        if each["flag"]:
            first = f", after {each['first']}" if each["first"] else ""
            yield f"    to {'forbid' if each['allowed'] else 'allow'} it: {each['flag']}{first}"
        if each["note"]:
            lead = "no flag forbids it: " if each["allowed"] and not each["flag"] else ""
            yield f"    {lead}{each['note']}"
    yield from (f"  note: {note}" for note in answer["notes"])
