"""The part of a run that fills its private home before the launch, and gives it back."""

from __future__ import annotations

import os
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress

from sandbox.core.plan import shelf_of
from sandbox.features.base import Feature, Making, Relocation
from sandbox.features.home import (
    answers,
    caches,
    consent,
    gitsettings,
    leftovers,
    needed,
    precommit,
    settings,
    store,
    system,
)
from sandbox.features.home.folder import HomeFolder
from sandbox.features.home.toolchains import CACHES
from sandbox.features.home.toolsettings import environments_at
from sandbox_platform.contract import Backend, Refused, RunLocation, Seal
from sandbox_platform.contract.causes import in_words
from sandbox_platform.posix import users
from sandbox_platform.posix.pathrules import is_within, listed, parents


class PrivateHome(Feature):
    """Made before anything looks at the file rules, which need the home to exist."""

    def __init__(self, run: Making) -> None:
        super().__init__(run)
        assert run.launch.plan.home
        self._home = home = run.launch.plan.home
        self._user = run.request.user
        self._tell = run.record.notice
        kept = "removed with the run" if home.is_temporary else "kept for this project"
        self.enforcement["private_home"] = f"{home.path}, {kept}"
        with self._refusing():
            self._tenancy: store.Tenancy | None = store.Tenancy(home.path)
            for tool in home.caches:
                os.makedirs(shelf_of(home.path, tool), 0o700, exist_ok=True)

    def prepare(self) -> None:
        assert self._tenancy
        self._cwd = self.run.request_on_disk.cwd  # which an agent has to trust
        with self._refusing(), store.changing(self._tenancy.path) as (folder, ledger):
            self._furnish(folder, ledger, self._tenancy.is_alone())

    def start(self, backend: Backend, seal: Seal) -> RunLocation:
        if (copy := self.run.copy) and copy.is_elsewhere(seal.name) and self._tenancy:
            with self._refusing(), store.changing(self._tenancy.path) as (folder, ledger):
                self._point_at(copy, folder, ledger)
        return {}

    def _point_at(self, copy: Relocation, folder: HomeFolder, ledger: store.Ledger) -> None:
        """The settings that we have copied name the project, where the run cannot go."""
        home = self._home
        texts = {own: os.fsencode(text) for own, text in home.texts.items()}
        moved = {own: copy.moved_text(data) for own, data in home.contents.items()}
        self._home = home._replace(contents=moved, project=copy.places.get(home.project, self._cwd))
        for own in filter(self._is_free, texts.keys() - home.copies.keys()):
            if (text := copy.moved_text(texts[own])) != texts[own]:
                folder.write(own, text, 0o700 if text.startswith(b"#!") else 0o600)
        for own in filter(self._is_free, {*home.copies, *home.edits}):
            if own in home.edits or moved.get(own) != home.contents.get(own):
                self._copy_setting(folder, own)
        cwd = os.path.realpath(self.run.request.cwd)
        for own, name in environments_at(self._home.project, home.project, cwd, texts).items():
            if folder.link(name, target := f"{home.path}/{own}"):
                ledger["links"][name] = target

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            with _acting_as(self._user):
                yield
        except OSError as error:
            what = f"cannot make the private home {self._home.path}"
            raise Refused.of(error, what, "set XDG_DATA_HOME to a writable folder") from None

    def release(self) -> None:
        if not (tenancy := self._tenancy):
            return
        self._tenancy = None
        try:
            with _acting_as(self._user):
                try:
                    if self._home.is_temporary and (failure := store.remove(tenancy.path)):
                        raise failure
                finally:
                    tenancy.close()
        except OSError as error:
            self._tell(f"cannot tidy the private home {self._home.path}: {in_words(error)}")

    def _furnish(self, folder: HomeFolder, ledger: store.Ledger, is_alone: bool) -> None:
        ledger["project"] = self._home.project
        links = {
            own: to for own, to in self._home.links.items() if not self._is_beneath_a_link(own)
        }
        links = dict(self._spread(folder, links, ledger["links"]))
        self._home = home = self._home._replace(links=links)
        if ledger["logins"] and not is_alone:
            raise Refused(
                f"a run of an older sandbox keeps a copy of your login in {home.path}; wait until "
                "it has ended, or add --temporary-home"
            )
        for notice in leftovers.remove(folder, ledger, os.path.dirname(home.path)):
            self._tell(notice, True)
        if is_alone:  # or a live run may need them
            for own, target in list(ledger["links"].items()):
                if links.get(own) != target:
                    folder.remove(own, if_link_to=ledger["links"].pop(own))
            while ledger["copies"]:
                if (own := ledger["copies"].pop()) not in {*home.copies, *home.texts}:
                    folder.remove(own)
        ledger["links"] |= links
        ledger["copies"] = sorted({*ledger["copies"], *home.copies, *home.texts})
        for own in links.keys() & {*home.copies, *home.texts, ".gitconfig", ".config/git/config"}:
            folder.remove(own)  # ours, from a run that was not given the real one
        if blocked := [f"~/{own}" for own, to in links.items() if not folder.link(own, to)]:
            self._tell(
                f"the private home has its own {listed(blocked)}, which the run will find instead "
                f"of yours; to use yours, remove that from {home.path}"
            )
        for own, text in home.texts.items():
            if self._is_free(own) and own not in home.copies:
                folder.write(own, os.fsencode(text), 0o700 if text.startswith("#!") else 0o600)
        for own in filter(self._is_free, {*home.copies, *home.edits}):
            self._copy_setting(folder, own)
        if self._is_free(".config/git/config"):
            has_key, self.run.authorities = gitsettings.furnish(folder, home)
            has_signing_key = has_key or ".gitconfig" in links
            self.run.drops_signing = not has_signing_key
        self._note_names()
        if withheld := [*self._lend_caches(folder, ledger, is_alone), *(home.withheld or ())]:
            self._tell(
                f"the run is not lent your cached {listed(withheld)}, since a run may have added "
                "the name; `sandbox trust --packages` lends what the project names now"
            )
        self._list_hooks(folder, ledger)

    def _note_names(self) -> None:
        if self._home.consent and not os.path.lexists(note := self._home.consent[0]):
            texts = {}
            with suppress(OSError):  # of which `_lend_caches` tells
                texts = needed.naming_texts(self._home.project, self._home.consent[1:])
            consent.write(note, self._home.project, texts)

    def _lend_caches(self, folder: HomeFolder, ledger: store.Ledger, is_alone: bool) -> list[str]:
        """Returns the packages that are withheld."""
        withheld, project, note = [], self._home.project, (self._home.consent or [""])[0]
        for tool in (tool for tool, cache in CACHES.items() if self._is_free(cache.own)):
            shelf = shelf_of(self._home.path, tool)
            if lent := self._home.caches.get(tool):
                ledger["caches"][tool] = shelf
                try:
                    withheld += caches.refresh(folder, tool, shelf, lent, project, note, is_alone)
                except OSError as error:
                    self._tell(f"cannot lend what {tool} has fetched outside: {in_words(error)}")
            elif ledger["caches"].pop(tool, ""):
                caches.withdraw(folder, tool, shelf)
        return withheld

    def _list_hooks(self, folder: HomeFolder, ledger: store.Ledger) -> None:
        """Only when they have changed, as the index also lists those that runs have installed."""
        hooks = self._home.hooks
        stamp = ascii(hooks) if hooks else ""
        if stamp != ledger["caches"].get("pre-commit", "") and self._is_free(precommit.INDEX):
            if hooks:
                folder.write(precommit.INDEX, precommit.index_of(hooks))
            else:
                folder.remove(precommit.INDEX)
            ledger["caches"]["pre-commit"] = stamp

    def _spread(
        self, folder: HomeFolder, links: Mapping[str, str], made: Container[str]
    ) -> Iterator[tuple[str, str]]:
        """Where the private home has files in a folder that is to be read, each entry is linked.

        It always has in ~/.config, for git.
        """
        for own, target in links.items():
            is_taken = own == ".config" or folder.has_files(own, but=made)
            if is_taken and os.path.isdir(target) and not self._is_written(target):
                within = {f"{own}/{each.name}": each.path for each in system.entries(target)}
                yield from self._spread(folder, within, made)
            else:
                yield own, target

    def _is_written(self, path: str) -> bool:
        return any(is_within(os.path.realpath(path), each) for each in self._home.writable)

    def _is_beneath_a_link(self, own: str) -> bool:
        return any(above[1:] in self._home.links for above in parents(f"/{own}"))

    def _is_free(self, own: str) -> bool:
        """Whether the path is the private home's own, and not the user's by a link."""
        return own not in self._home.links and not self._is_beneath_a_link(own)

    def _copy_setting(self, folder: HomeFolder, own: str) -> None:
        real = self._home.copies.get(own)
        data = self._home.contents.get(own)
        if edit := self._home.edits.get(own):
            data = settings.edited(own, data or b"", edit, sorted({self._home.project, self._cwd}))
            data = answers.answered(data, folder.read(own), edit, self._stand_ins())
        if data is not None:
            folder.write(own, data, 0o700 if real and os.access(real, os.X_OK) else 0o600)

    def _stand_ins(self) -> dict[str, str]:
        plan = self.run.launch.plan
        names = {rule.partition("@")[0] for rule in plan.policy.secret}
        pairs = (os.fsdecode(entry).partition("=")[::2] for entry in plan.environ)
        return {name: value for name, value in pairs if name in names}


@contextmanager
def _acting_as(user: str | None) -> Iterator[None]:
    """With --user, root works among that user's links, so it does so with that user's rights."""
    entry = users.look_up(user) if user and os.geteuid() == 0 else None
    if entry is None:
        yield
        return
    group, groups = os.getegid(), os.getgroups()
    try:
        os.setgroups([entry.pw_gid])
        os.setegid(entry.pw_gid)
        os.seteuid(entry.pw_uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)


FEATURE = PrivateHome
