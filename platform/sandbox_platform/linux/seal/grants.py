"""File rules as Landlock grants.

A grant covers all beneath a folder, and nothing can be taken back further down. So the folders
above an exception get no grant, and each of their other entries gets its own.
"""

from __future__ import annotations

import os
from collections.abc import Collection

from sandbox_platform.linux.sys.landlock import Ruleset
from sandbox_platform.posix.pathrules import FileRules, PathRule, is_within, parents


def grant(
    ruleset: Ruleset,
    rights: int,
    rules: FileRules,
    allowing: Collection[str],
    top: str = "/",
    folders_only: bool = False,
) -> None:
    """Give `rights` beneath `top`, wherever the rules' access is one of `allowing`."""
    within = [rule for rule in rules.rules if rule.exists and is_within(rule.path, top)]
    denied = [rule for rule in within if _denies(rule, allowing, folders_only)]
    split = {folder for rule in denied for folder in parents(rule.path)}
    named = {top, *(rule.path for rule in rules.rules if is_within(rule.path, top))}
    places = {path for path in named if rules.access(path) in allowing}
    for folder in split:
        if is_within(folder, top) and rules.access(folder) in allowing:
            places |= _entries(folder, folders_only) - named
    for place in places - split:
        ruleset.grant(place, rights)


def _denies(rule: PathRule, allowing: Collection[str], folders_only: bool) -> bool:
    return rule.access not in allowing and (rule.is_folder or not folders_only)


def _entries(folder: str, folders_only: bool) -> set[str]:
    try:
        with os.scandir(folder) as entries:
            return {
                entry.path
                for entry in entries
                if not entry.is_symlink() and (not folders_only or entry.is_dir())
            }
    except OSError:
        return set()
