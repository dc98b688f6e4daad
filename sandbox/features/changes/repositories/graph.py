"""What commits are made of: which are new, which paths they touch, and which objects they need."""

from __future__ import annotations

import heapq
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from sandbox.features.changes import gitindex, history
from sandbox.features.changes.repositories.folders import Unusable
from sandbox.features.changes.repositories.objects import BLOB, COMMIT, TAG, TREE, Objects

FOLDER, LINK, GITLINK = 0o40000, 0o120000, 0o160000

_MODES = (0o100644, 0o100755, 0o100664, FOLDER, LINK, GITLINK)
_DEEPEST = 2048  # folders, as in git
_MOST_PATHS = 5_000_000  # a few trees that name each other many times can spell billions
_PERSON = rb"[^<>\n\0]* <[^<>\n\0]*> (?:0|[1-9]\d{0,17}) [+-]\d{4}\n"
_REST = rb"(?:[^\n\0]+\n)*(?:\n|\Z)"
_SOUND = {
    COMMIT: re.compile(
        rb"tree \w+\n(?:parent [0-9a-f]{40,64}\n)*author %scommitter %s%s"
        % (_PERSON, _PERSON, _REST)
    ),
    TAG: re.compile(
        rb"object \w+\ntype \w+\ntag .+\n(?:tagger %s|(?!tagger))%s" % (_PERSON, _REST)
    ),
}
_FIRST_NAME = re.compile(rb"(?:tree|object) ([0-9a-f]{40}|[0-9a-f]{64})\n")
_DATE = re.compile(rb"\ncommitter .*> (\d{1,18}) ")

Item = tuple[int, str]  # a mode and an object
Tree = dict[bytes, Item]


class Commit(NamedTuple):
    tree: str
    parents: list[str]
    date: int


class News(NamedTuple):
    """What some tips add to a repository."""

    commits: list[str]
    objects: dict[str, int]  # each with its kind, after all that it leads to
    touched: set[tuple[bytes, Item | None]]  # each path that a commit changes, and to what


class Graph:
    def __init__(self, objects: Objects, shallow: Collection[str] = ()) -> None:
        self.objects, self.shallow = objects, shallow
        self.commit = lru_cache(100_000)(self._commit)
        self.tree = lru_cache(2048)(self._tree)
        self._row = re.compile(rb"([0-7]{5,6}) ([^\0]+)\0(.{%d})" % objects.width, re.DOTALL)

    def _data(self, name: str, kind: int) -> bytes:
        found = self.objects[name]
        if found.kind != kind:
            raise Unusable(f"the object {name} is of the wrong kind")
        return found.data

    def _first_name(self, name: str, data: bytes) -> str:
        if not (found := _FIRST_NAME.match(data)):
            raise Unusable(f"the object {name} is malformed")
        return found[1].decode()

    def _commit(self, name: str) -> Commit:
        data = self._data(name, COMMIT)
        parents = [] if name in self.shallow else history.parents_in(data)
        date = _DATE.search(data)
        return Commit(self._first_name(name, data), parents, int(date[1]) if date else 0)

    def _tree(self, name: str) -> Tree:
        rows = self._row.findall(self._data(name, TREE))
        return {path: (int(mode, 8), raw.hex()) for mode, path, raw in rows}

    def peeled(self, name: str) -> tuple[list[str], str, int]:
        """The tags on the way, and the name and kind of what the last one marks."""
        tags = []
        while (found := self.objects[name]).kind == TAG:
            tags.append(name)
            name = self._first_name(name, found.data)
        return tags, name, found.kind

    def descends(self, later: str, earlier: str) -> bool:
        def parents_of(name: str) -> list[str]:
            try:
                return self.commit(name).parents
            except Unusable:
                return []

        return history.descends(later, earlier, parents_of)

    def item(self, commit: str | None, path: bytes) -> Item | None:
        item: Item | None = (FOLDER, self.commit(commit).tree) if commit else None
        for name in path.split(b"/"):
            item = self.tree(item[1]).get(name) if item and item[0] == FOLDER else None
        return item

    def files(self, tree: str, prefix: bytes = b"") -> Iterator[tuple[bytes, Item]]:
        pending = [(prefix, tree)]
        for _ in range(_MOST_PATHS):
            if not pending:
                return
            prefix, tree = pending.pop()
            for name, item in self.tree(tree).items():
                if item[0] == FOLDER:
                    pending.append((prefix + name + b"/", item[1]))
                else:
                    yield prefix + name, item
        raise Unusable("a commit has too many folders")

    def edited(self, tree: str | None, edits: Mapping[bytes, Item | None]) -> str | None:
        """Make the tree with these paths set or removed. None if it would be empty."""
        rows, below = dict(self.tree(tree)) if tree else {}, dict[bytes, dict[bytes, Item | None]]()
        for path, item in edits.items():
            name, _, rest = path.partition(b"/")
            if rest:
                below.setdefault(name, {})[rest] = item
            elif item:
                rows[name] = item
            elif name in rows and rows[name][0] not in (FOLDER, GITLINK):
                del rows[name]
        for name, inner in below.items():
            old = rows[name][1] if name in rows and rows[name][0] == FOLDER else None
            if name in rows and rows[name][0] == GITLINK:
                continue
            if new := self.edited(old, inner):
                rows[name] = FOLDER, new
            elif old:
                del rows[name]
        return self.objects.make(TREE, _serialised(rows)) if rows else None

    def news(
        self, tip: str, known: Collection[str], may_be_known: Callable[[str], bool] | None = None
    ) -> News:
        """What `tip` leads to and the `known` tips do not. It may hold more, but never less."""
        news = News([], {}, set())
        if tip in known:
            return news
        tags, name, kind = self.peeled(tip)
        if kind == COMMIT:
            news.commits.extend(self._new_commits(name, known, may_be_known))
        elif kind == TREE:
            self._compare(news, name, [])
        else:
            news.objects[name] = kind
        for name in news.commits:
            tree, parents, _ = self.commit(name)
            self._compare(news, tree, [self.commit(parent).tree for parent in parents])
            news.objects[name] = COMMIT
        news.objects.update(dict.fromkeys(reversed(tags), TAG))
        return news

    def _new_commits(
        self, tip: str, known: Collection[str], may_be_known: Callable[[str], bool] | None
    ) -> list[str]:
        """Parents first. Mostly the walk ends at the known tips, and those need not be read."""
        ordered = self._in_order(tip, lambda name: name in known, may_be_known)
        if ordered is None:
            new = self.unreached([tip], known)
            ordered = self._in_order(tip, lambda name: name not in new, lambda name: False)
        return ordered or []

    def _in_order(
        self, tip: str, is_old: Callable[[str], bool], is_unsure: Callable[[str], bool] | None
    ) -> list[str] | None:
        ordered, seen, pending = [], set(), [(tip, False)]
        while pending:
            name, is_done = pending.pop()
            if is_done:
                ordered.append(name)
            elif name not in seen and not is_old(name):
                if is_unsure is None or is_unsure(name):
                    return None
                seen.add(name)
                pending += [(name, True), *((each, False) for each in self.commit(name).parents)]
        return ordered

    def unreached(self, tips: Collection[str], known: Iterable[str]) -> set[str]:
        """As git does it, newest first. A false date can only make an old commit seem new."""
        old, new, waiting = set[str](), set[str](), set(tips)
        if not (queue := sorted((-self.commit(tip).date, True, tip) for tip in waiting)):
            return new

        def mark_old(names: Iterable[str]) -> None:
            for each in names:
                if each not in old:
                    try:
                        name = self.peeled(each)[1]
                        heapq.heappush(queue, (-self.commit(name).date, False, name))
                    except Unusable:
                        continue
                    old.add(name)
                    waiting.discard(name)

        mark_old(known)
        oldest = float("inf")
        while queue and (waiting or -queue[0][0] >= oldest):
            date, is_new, name = heapq.heappop(queue)
            if not is_new:
                mark_old(self.commit(name).parents)
            elif name in waiting:
                waiting.remove(name)
                new.add(name)
                oldest = min(oldest, -date)
                for each in self.commit(name).parents:
                    if not (each in old or each in new or each in waiting):
                        waiting.add(each)
                        heapq.heappush(queue, (-self.commit(each).date, True, each))
        return new - old

    def _compare(self, news: News, tree: str, parents: list[str]) -> None:
        """Add what differs from every parent, as all else has come with one of those."""
        pending: list[tuple[bytes, str | None, list[str] | None]] = [(b"", tree, parents)]
        for _ in range(_MOST_PATHS):
            if not pending:
                return
            prefix, name, olds = pending.pop()
            if olds is None:
                news.objects.setdefault(name or "", TREE)
                continue
            if name in olds:
                continue
            if prefix.count(b"/") > _DEEPEST:
                break
            pending += [(prefix, name, None)] * bool(name)
            rows, earlier = self.tree(name) if name else {}, [self.tree(each) for each in olds]
            for entry in {entry for entry, _ in rows.items() ^ (earlier or [{}])[0].items()}:
                item, were = rows.get(entry), [each.get(entry) for each in earlier]
                if item in were or (not item and len(olds) < len(parents)):
                    continue
                folders = [each[1] for each in were if each and each[0] == FOLDER]
                inner = item[1] if item and item[0] == FOLDER else None
                if inner or folders:
                    pending.append((prefix + entry + b"/", inner, folders))
                if not inner and (item or len(folders) < len(were)):
                    news.touched.add((prefix + entry, item))
                if item and item[0] not in (FOLDER, GITLINK):
                    news.objects.setdefault(item[1], BLOB)
        raise Unusable("a commit has too many folders")

    def check(self, name: str, kind: int) -> None:
        """Raises `Unusable` for what `git fsck` would call an error."""
        data, is_sound = self._data(name, kind), True
        if kind == TREE:
            rows = self.tree(name)
            # Some old tools wrote a folder's mode with a leading zero, of which git only warns.
            plain = self._row.sub(lambda row: row[0].removeprefix(b"0"), data)
            is_sound = _serialised(rows) == plain and all(
                mode in _MODES and b"/" not in path and gitindex.is_safe(path, mode)
                for path, (mode, _) in rows.items()
            )
        elif kind != BLOB:
            is_sound = bool(_SOUND[kind].match(data))
        if is_sound and kind == TAG:
            marked = self.objects[self._first_name(name, data)].whole().partition(b" ")[0]
            is_sound = data.split(b"\n")[1] == b"type " + marked
        if not is_sound:
            raise Unusable(f"the object {name} is malformed; name its ref to `apply --force`")


def _serialised(rows: Tree) -> bytes:
    order = sorted(rows, key=lambda name: name + b"/" * (rows[name][0] == FOLDER))
    return b"".join(b"%o %s\0%s" % (rows[n][0], n, bytes.fromhex(rows[n][1])) for n in order)
