"""--image as a feature of a run: the folder that takes the run's writes, from start to removal.

upper/, work/                   the overlay's
hosts, hostname, resolv.conf    mounted in /etc, so that no snapshot has them
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypedDict

from sandbox.core.plan import JOINING
from sandbox.features.base import Feature, Finishing, Making
from sandbox.features.images import owners, snapshots, store
from sandbox.features.images.model import ImageError, cannot_write
from sandbox.records import model as report
from sandbox.text import quoted, well_formed
from sandbox_platform import ids, mechanisms
from sandbox_platform.contract import IMAGES_FOLDER, Refused, Request, Rootfs, Seal
from sandbox_platform.contract.causes import in_words

_HOST_NAME = "sandbox"
_FILE_CLOCK_LAG = 0.05  # seconds: files are dated by a coarse clock


class SavedOfImage(TypedDict, total=False):
    image: str
    is_fork: bool
    image_folder: str
    image_began: float
    writable: dict[str, bool]


class Images(Feature):
    Saved = SavedOfImage

    def __init__(self, run: Making) -> None:
        super().__init__(run)
        plan, request = run.launch.plan, run.request
        assert plan.image
        if "namespaces" not in mechanisms.SEALS:
            raise Refused(f"images need Linux; {mechanisms.how_to_allow_images(None)}")
        handles, (_, _, workdir, user, joined) = run.launch.descriptors.handles, plan.image
        with ExitStack() as held:
            try:
                images = store.Store(plan.state_folder)
                held.callback(os.close, images.hold(plan.image.id))
            except ImageError as error:
                raise Refused(str(error)) from None
            folder, lock = images.new_scratch()
            held.callback(os.close, lock)
            run.record.claim(
                {
                    "image": plan.image.id,
                    "image_folder": folder,
                    "image_began": time.time() - _FILE_CLOCK_LAG,
                    "is_fork": snapshots.is_on_top(plan.image.layers),
                }
            )
            is_on_lan = request.confines_network and bool(plan.policy.hostname or joined)
            rootfs = Rootfs(
                *(plan.image.layers, folder, workdir, user),
                plan.policy.hostname or [request.run_id if is_on_lan else _HOST_NAME],
                *(images.ids, is_on_lan, [handles[role] for role in JOINING if joined]),
            )
            _fill(rootfs, request.confines_network, joined)
            self._held = held.pop_all()
        run.request = request._replace(
            rootfs=rootfs, user=None, hide=("/", *request.hide), confines_writes=True
        )
        run.record.report["cwd"] = well_formed(workdir)
        self.enforcement["image"] = f"{plan.image.id}, under an overlay that goes with the run"
        if user:
            self.enforcement["user"] = f"the image's {user}"
        if cannot_write(user, plan.policy.write):
            self.notices.append(
                f"what --write lends is root's in the image, so {quoted(user)} cannot write "
                "there; give --user root, or have root chown it in the run"
            )
        if images.ids.lack:
            self.notices.append(
                "root is the image's only user, so su, chown, apt and user= will fail: "
                + images.ids.lack
            )

    def seal(self, name: str, request: Request, create: Callable[[Request], Seal]) -> Seal:
        if name != "namespaces":
            why = self.run.record.report["passed_over"][-1]
            why["fix"] = mechanisms.how_to_allow_images(why["errno"]) or why["fix"]
            fix = f"; to fix: {why['fix']}" if why["fix"] else ""
            raise Refused(f"an image cannot run here: {why['reason']}{fix}")
        return create(request)

    def release(self) -> None:
        self._held.close()

    @staticmethod
    def finish(saved: SavedOfImage, run: Finishing) -> None:
        with _noting(run, "files in the --write folders may still be the image's users'"):
            began = saved.get("image_began", time.time())
            owners.reclaim(saved.get("writable", {}), began, ids.current())
        if not run.is_late:  # `gc` finds these in the store, and so need believe no record
            with _noting(run, "what the run wrote in its image is left for `sandbox gc`"):
                owners.discard(folder := saved["image_folder"])
                if saved.get("is_fork"):
                    images = store.Store(folder.rpartition(f"/{IMAGES_FOLDER}/")[0])
                    snapshots.drop_if_unused(images, saved["image"], owners.discard)


@contextmanager
def _noting(run: Finishing, outcome: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ImageError, Refused, ValueError) as error:
        cause = in_words(error) if isinstance(error, OSError) else error
        report.add_notice(run.report, well_formed(f"{outcome}: {cause}"), is_alert=True)


def _fill(rootfs: Rootfs, has_own_network: bool, joined: str | None) -> None:
    """`joined` is the folder of a run whose private network this one joins."""
    folder = rootfs.folder
    for name in ("upper", "work"):
        os.mkdir(path := f"{folder}/{name}")
        os.chmod(path, 0o755)
    hosts = b"127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n"
    resolver = b"nameserver 127.0.0.1\nsearch .\n"
    if not has_own_network:
        hosts, resolver = _read("/etc/hosts") or hosts, _read("/etc/resolv.conf")
    if not rootfs.is_on_lan:
        hosts = b"127.0.1.1 %b\n%b\n" % (" ".join(rootfs.hostnames).encode(), hosts.rstrip())
    files = {"hostname": f"{rootfs.hostnames[0]}\n".encode(), "resolv.conf": resolver}
    if not joined:
        files["hosts"] = hosts
    for name, text in files.items():
        with open(f"{folder}/{name}", "xb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(text)
    try:
        if joined:
            os.link(f"{joined}/hosts", f"{folder}/hosts")
    except FileNotFoundError:
        raise Refused("the sandbox that was to be joined has ended") from None


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


FEATURE = Images
