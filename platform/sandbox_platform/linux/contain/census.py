"""Finding a run's processes, and holding each so that it can be signalled safely."""

from __future__ import annotations

import errno
import os
import resource
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator

from sandbox_platform.contract import Lineage, Member
from sandbox_platform.linux.sys import procfs
from sandbox_platform.linux.sys.poller import now
from sandbox_platform.linux.sys.procfs import Handle

_LONGEST_SEARCH = 2.0  # a tree may grow as fast as we walk it; later rounds find the rest
_MOST_CHASES = 20  # in one search, of a process that keeps forking and exiting


class Census:
    """The descendants of a subreaper, and whatever else `listed` names.

    A pid read from /proc proves nothing: its process may be gone and the number reused. So a
    process is taken only if, with a handle on it already open, its parent is a process that we
    hold and that still exists, or `listed` still names it.
    """

    def __init__(self, lineage: Lineage, listed: Callable[[], set[int]]) -> None:
        self._lineage = lineage
        self._listed = listed
        self._threads: dict[int, int] = {}
        self._seen: set[int] = {*lineage.aside, os.getpid()} - {lineage.root}
        self._table: dict[int, list[int]] | None = None
        self._fd_budget = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._give_up = now() + _LONGEST_SEARCH
        self.held: dict[int, Handle] = {}
        self.on_early_release: Callable[[Handle], object] = lambda handle: None

    def __enter__(self) -> Census:
        root, birth = self._lineage.root, self._lineage.root_birth
        if root is not None and (handle := self._open(root)):
            if birth is None or procfs.birth(root) == birth:
                self.held[root] = handle
                self._seen.add(root)
            else:
                handle.close()
        return self

    def __exit__(self, *exception: object) -> None:
        for handle in self.held.values():
            handle.close()

    def search(self) -> Iterator[tuple[Member, Handle]]:
        """Yield each member that earlier searches have not, parents before children.

        A process's children are read after it has been yielded, so stopping it then is enough
        to keep it from getting ahead of the search.
        """
        self._table = None if procfs.HAS_CHILDREN_FILES else procfs.children_by_scan()
        yield from self._descend(self._unseen_children(self.held))
        # One that exits while we look leaves its children to an ancestor that we have passed.
        adopters = self.held.keys() & {self._lineage.root, self._lineage.init}
        for _ in range(_MOST_CHASES):
            if now() >= self._give_up or not (orphans := self._unseen_children(adopters)):
                break
            yield from self._descend(orphans)
        for handles in self.open_listed():
            for handle in handles:
                if status := procfs.status(handle.pid):
                    yield from self._take(handle, status)
                else:
                    handle.close()

    def _unseen_children(self, parents: Iterable[int]) -> deque[tuple[int, int]]:
        pairs = ((pid, child) for pid in parents for child in self._children(pid))
        return deque(pair for pair in pairs if pair[1] not in self._seen)

    def _descend(self, queue: deque[tuple[int, int]]) -> Iterator[tuple[Member, Handle]]:
        while queue and now() < self._give_up:
            listed_by, pid = queue.popleft()
            if pid in self._seen or not (handle := self._open(pid)):
                continue
            status = procfs.status(pid)
            if status is None and pid in self._children(listed_by) and handle.exists():
                status = procfs.Status("?", "?", listed_by, 1)  # hidden from us by hidepid
            parent = self.held.get(status.ppid) if status else None
            if status and parent and parent.exists():
                children = yield from self._take(handle, status)
                queue += ((pid, child) for child in children)
            else:
                handle.close()

    def open_listed(self) -> Iterator[list[Handle]]:
        """Handles on the listed that no search has yielded, as many at once as there is room for.

        The caller closes them.
        """
        strays = sorted(self._listed() - self._seen)
        while strays and now() < self._give_up:
            room = max(self._fd_budget - len(self.held), 8)
            handles = [handle for pid in strays[:room] if (handle := self._open(pid))]
            del strays[:room]
            confirmed = self._listed()
            for handle in handles:
                if handle.pid not in confirmed:
                    handle.close()
            yield [handle for handle in handles if handle.pid in confirmed]

    def _take(
        self, handle: Handle, status: procfs.Status
    ) -> Generator[tuple[Member, Handle], None, list[int]]:
        pid = handle.pid
        self.held[pid] = handle
        self._seen.add(pid)
        self._threads[pid] = status.threads
        if pid != self._lineage.init and not status.is_dead:
            try:
                pgid, sid = os.getpgid(pid), os.getsid(pid)
            except OSError:
                pgid = sid = 0
            yield Member(pid, status.ppid, pgid, sid, status.name, status.state), handle
        children = self._children(pid)
        if not children and len(self.held) > self._fd_budget and pid != self._lineage.init:
            self.on_early_release(handle)
            self.held.pop(pid).close()
        return children

    def _children(self, pid: int) -> list[int]:
        if self._table is not None:
            return self._table.get(pid, [])
        return procfs.children(pid, self._threads.get(pid, 1))

    def _open(self, pid: int) -> Handle | None:
        if len(self.held) > self._fd_budget * 3 // 2:
            return None  # a chain deeper than our descriptors: it shortens with each round
        try:
            return Handle(pid)
        except OSError as error:
            if error.errno not in (errno.ESRCH, errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise
            return None
