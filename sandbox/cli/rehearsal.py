"""Setting a run up for real and executing nothing, as `--dry-run` and `sandbox why` do."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from sandbox.cli.detach import with_deadline
from sandbox.cli.foreground import Foreground
from sandbox.cli.run import gather
from sandbox.core.plan import Launch, shelf_of
from sandbox.features.explain.view import Enforced, FileView
from sandbox.plan import merge
from sandbox.policy.options import HOME_OPTIONS, Policy
from sandbox.policy.user import current_folder
from sandbox.records.model import Report
from sandbox_platform.contract import FileRule
from sandbox_platform.posix.pathrules import READ, WRITE


class Rehearsal:
    """Raises `PolicyError` for options that a run would refuse. It makes nothing that stays."""

    launch: Launch  # once it has run

    def __init__(
        self, options: Mapping[str, object], command: Sequence[str], detached: bool = False
    ) -> None:
        self._given, self._command = Policy(**options), command
        program = command[0] if command else ""
        resolved = merge.plan(self._given, current_folder(), os.environ, program, remembers=True)
        self.remembered = resolved.remembered
        policy, self.missing, self._home, self._notices = resolved[:4]
        self.command_rules = resolved.command_rules
        if self._home and not os.path.isdir(self._home.path):
            self.missing[f"{self._home.path}/"] = ""
        self.policy = with_deadline(policy) if detached else policy
        # A temporary home is planned where its user can make it, which may be in /tmp.
        unchecked = {f"{self._home.path}/"} if self._home and self._home.is_temporary else set()
        merge.check_creation(self.policy, self.missing.keys() - unchecked, os.environ)
        self._absent = {path.rstrip("/") for path in self.missing}
        if home := self._home:
            self._absent.update(shelf_of(home.path, tool) for tool in home.caches)

    def run(self) -> tuple[Report, FileView | None]:
        """The report, and the files as the run would have them, unless it would be refused.

        From here on nothing can be imported, and descriptor 1 leads nowhere.
        """
        flagged = merge.flagged_paths(self._given, current_folder(), os.environ)
        self.launch = gather(self._what_can_be_tried(), self._command or ["true"], dry_run=True)
        report = (foreground := Foreground(self.launch)).run()
        report["notices"] += self._notices
        if report["exit_code"] or not report["seal"]:
            return report, None
        plain_rules, *rest = foreground.client.location["enforced"]
        rules = [FileRule(*each) for each in plain_rules]
        for access in (WRITE, READ):
            untried = self._absent.intersection(getattr(self.policy, access))
            rules += [FileRule(os.path.realpath(name), access, name, access) for name in untried]
        sandbox = self.launch.plan._replace(
            policy=self.policy, home=self._home, flagged_paths=flagged
        )
        return report, FileView(report["seal"], Enforced(rules, *rest), sandbox)

    def _what_can_be_tried(self) -> dict[str, object]:
        """The policy without what a real start would make, and with nothing left to expand."""
        expanded = ("profile", "policy", *HOME_OPTIONS)
        given = {name: value for name, value in self.policy.given.items() if name not in expanded}
        for name in given.keys() & {"write", "read"}:
            given[name] = [path for path in given[name] if path not in self._absent]
        return given | {"quiet": True, "rules": "given"}  # notices go in the answer, on stdout
