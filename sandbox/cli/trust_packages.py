"""`sandbox trust --packages`: agreeing to what the POMs and pre-commit's settings name now."""

from __future__ import annotations

import os

from sandbox.cli import confirming
from sandbox.cli.display import print_json, print_lines
from sandbox.cli.output import tell
from sandbox.errors import PolicyError
from sandbox.features.home import consent, needed, precommit, toolchains
from sandbox.features.home.folder import read_file
from sandbox.plan import merge
from sandbox.policy.options import Policy
from sandbox.policy.user import current_folder
from sandbox_platform.contract.causes import in_words


def trust_packages(dry_run: bool, as_json: bool) -> None:
    home = merge.plan(Policy(private_home=True), current_folder(), os.environ).home
    assert home
    if not home.consent:
        raise PolicyError("you have no cache of Maven's or pre-commit's from which to lend")
    note, *files = home.consent
    try:
        texts, agreed = needed.naming_texts(home.project, files), consent.read(note)
        source = needed.Source(home.caches.get("maven", [""])[0], home.project, agreed)
        if source.root:
            list(needed.maven_packages(source, texts))
        index = read_file(f"{toolchains.PRE_COMMIT.find(home.real, os.environ)}/db.db") or b""
        packages = sorted({*source.withheld, *precommit.hooks_for(texts, agreed, index)[1]})
        changed = sorted(path for path, text in texts.items() if agreed.get(path) != text)
        lines = [f"changed  {path}" for path in changed] + [f"lends    {one}" for one in packages]
        asks = bool(changed) and not dry_run and os.isatty(0)
        if asks and (as_json or not os.isatty(1)):
            tell(lines)
        if not as_json:
            print_lines(lines)
        is_agreed = not asks or confirming.ask(0, "Trust them? [y/N]") in confirming.YES
        if is_agreed and changed and not dry_run:
            consent.write(note, home.project, agreed := agreed | texts)
    except OSError as error:
        raise PolicyError(f"cannot note what this project names: {in_words(error)}") from None
    is_trusted = texts.items() <= agreed.items()
    if as_json:
        print_json({"files": changed, "packages": packages, "trusted": is_trusted})
    else:
        tell([f"runs get {'what these files name now' if is_trusted else 'no more than before'}"])
    if not (is_trusted or dry_run):
        raise SystemExit(1)
