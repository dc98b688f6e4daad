"""What this host lets an account do, found by trying the kernel and the service manager.

Skips rest on this and never on the product's word, so a product that refuses wrongly fails.
Each method that is named `why_no...` gives None if the host has what it takes, and else a reason.
"""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from support import BACKENDS, LINUX, PATIENCE, PYTHON

_TRIALS = Path(__file__).with_name("host_trials.py").read_text()

SEALS = ("namespaces", "landlock") if LINUX else ("seatbelt",)  # strongest first

# The versions of Landlock that bring these.
MOVES, TRUNCATION, SCOPES, CONNECTIONS = 2, 3, 6, 9

_CHOICES = {
    "--backend": ("auto", *BACKENDS),
    "--seal": ("auto", "namespaces", "landlock", "seatbelt", "off"),
    "--net": ("host", "none"),
}
_FILE_RULES = {"--write", "--read", "--hide"}
_NEED_NOTHING = {"--memory", "--pids", "--protect"}  # sampling, or a notice, stands in
_KNOWN = {*_CHOICES, *_FILE_RULES, *_NEED_NOTHING, "--allow-host", "--cpus", "--user", "--image"}


@functools.cache
def _try(user, *trial):
    identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if user else {}
    done = subprocess.run(
        [PYTHON, "-ISc", _TRIALS, *map(str, trial)],
        cwd="/",
        env={"PATH": os.environ["PATH"]},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        **identity,
    )
    assert done.returncode == 0, f"the trial {trial} broke: {done.stderr}"
    return done.stdout.strip() or None


def _parse(options):
    """Of an option that is given twice the last counts, as it does for `sandbox`."""
    given = {}
    words = iter(map(str, options))
    for name in words:
        if name not in _KNOWN:
            raise ValueError(f"support/host.py does not know what {name} needs of a host")
        given[name] = value = next(words, None)
        if value is None or value not in _CHOICES.get(name, [value]):
            raise ValueError(f"support/host.py does not know {name} {value}")
    return given


def _why_none(names, why_not):
    reasons = []
    for name in names:
        if not (reason := why_not(name)):
            return None
        reasons.append(f"{name}: {reason}")
    return "; ".join(reasons)


class Host:
    """As `user` finds it; by default, as the account that runs the tests does."""

    def __init__(self, user=None):
        self._try = functools.partial(_try, user)
        self._uid = user.pw_uid if user else os.geteuid()

    def why_not(self, *options):
        """For a run with these options. Raises ValueError for one whose needs are not known."""
        given = _parse(options)
        if "--user" in given and (self._uid or not LINUX):
            return "--user needs root on Linux"
        if "--image" in given and (reason := self.why_no_images()):
            return reason
        return self.why_no_backend(
            given.get("--backend", "auto"), *["cpu"] * ("--cpus" in given)
        ) or self.why_no_seal(
            given.get("--seal", "auto"),
            files=bool(_FILE_RULES & given.keys()),
            network=given.get("--net") == "none" or "--allow-host" in given,
        )

    def why_no_backend(self, name, *controllers):
        """With `controllers`, such as "pids", the kernel must also enforce those limits."""
        if name == "auto":
            return _why_none(BACKENDS, lambda each: self.why_no_backend(each, *controllers))
        if controllers and name in ("subreaper", "session"):
            return "it has no cgroup"
        if not LINUX:
            return None if name == "session" else "this is not Linux"
        if name == "session":
            return self._try("proc")
        if name == "subreaper":
            return self._try("proc") or self._try("subreaper")
        return self.why_no_backend("subreaper") or self._try(name, *controllers)

    def why_no_seal(self, name, files=False, network=False):
        """With `files` or `network`, it must also confine those."""
        if name == "auto":
            return _why_none((*SEALS, "off"), lambda each: self.why_no_seal(each, files, network))
        if name == "off":
            return "only a seal confines" if files or network else None
        if name not in SEALS:
            return "this system has none"
        if name == "seatbelt":
            return self._try("seatbelt")
        if name == "namespaces":
            return self._try("namespaces", *["network"] * network) or self._try("seccomp")
        return (
            self.why_no_landlock(TRUNCATION if files else MOVES)
            or self._try("seccomp")
            or (self.why_no_broker() if network else None)
        )

    def why_no_images(self):
        return self.why_no_seal("namespaces") or self._try("overlay", tempfile.gettempdir())

    def why_no_landlock(self, version):
        return self._try("landlock", version)

    def why_no_broker(self):
        """Under Landlock, seccomp hands the run's connections to a process outside."""
        return self._try("seccomp", "notifications") or self._try("yama")

    def why_no_shut_sockets(self, seal):
        """For keeping a run under this seal from a service's socket that has a path."""
        if seal != "landlock" or not self.why_no_landlock(CONNECTIONS):
            return None
        return self.why_no_broker() or self._try("pidfd_getfd")

    @property
    def default_backend(self):
        return next(name for name in BACKENDS if not self.why_no_backend(name))

    @property
    def default_seal(self):
        return next((name for name in SEALS if not self.why_no_seal(name)), "off")
