"""Refuses a run that could read a hidden file through git. A copy makes the same check."""

from __future__ import annotations

import os

from sandbox.features.base import Feature, Making
from sandbox_platform.posix import gitfolders, pathrules
from sandbox_platform.posix.pathrules import HIDE, READ, WRITE, FileRules, PathRule


class Hiding(Feature):
    def __init__(self, run: Making) -> None:
        super().__init__(run)
        request, home = run.request, os.path.realpath(os.path.expanduser("~"))
        project = gitfolders.project_around(os.path.realpath(request.cwd or "/"), [home])
        named = ((WRITE, request.write), (READ, request.read), (HIDE, request.hide))
        given = (PathRule(name, access) for access, names in named for name in names)
        rules = FileRules(HIDE if run.launch.plan.image else READ, given)
        if trees := pathrules.work_trees_with_hidden(rules, project):
            from sandbox.features.changes import repositories

            repositories.check_hidden(trees, rules, project, False, request.state_folder)


FEATURE = Hiding
