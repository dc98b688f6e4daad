"""Refuses a run that could read a hidden file of its project through git."""

from __future__ import annotations

import os

from sandbox.features.base import Feature, Making
from sandbox_platform.posix import gitfolders
from sandbox_platform.posix.pathrules import HIDE, READ, FileRules, PathRule


class Hiding(Feature):
    def __init__(self, run: Making) -> None:
        super().__init__(run)
        request, home = run.request, os.path.realpath(os.path.expanduser("~"))
        project = gitfolders.project_around(os.path.realpath(request.cwd or "/"), [home])
        lent = [PathRule(name, READ) for name in (*request.write, *request.read)]
        shut = [PathRule(name, HIDE) for name in request.hide]
        if not (paths := [rule.path for rule in shut if rule.path.startswith(f"{project}/")]):
            return
        from sandbox.features.changes import repositories
        from sandbox.features.changes.scan import as_listed

        rules = FileRules(HIDE if run.launch.plan.image else READ, [*lent, *shut])
        if rules.access(git := f"{project}/.git") == HIDE:
            paths.append(git)
        hidden = [as_listed(path).removeprefix(f"{project}/") for path in paths]
        way_out = "--work-copy --checkpoint-skip"
        repositories.check_hidden(project, hidden, request.state_folder, way_out)


FEATURE = Hiding
