"""The text of a Seatbelt profile. Paths and names travel beside it, as parameters.

Of the rules for one operation, the last that matches wins. A rule for a single operation outranks
one for a family (`file-write*`) wherever it stands, so an allow and the deny that narrows it are
always spelled alike.

Apple does not publish the language, so the rules follow the forms that other tools use. Each
operation is in the lists that others have extracted from macOS 13.5, 14.4 and 26.4.
"""

from __future__ import annotations

from collections.abc import Iterable

from sandbox_platform.darwin import mark
from sandbox_platform.posix.pathrules import HIDE, READ, WRITE, FileRules, PathRule, parents

# 2147578994 is TIOCSTI. Seatbelt on macOS 13 and 14 knows neither that name nor a hex literal.
_SEAL = """\
(version 1)
(allow default)
(deny signal)
(allow signal (target same-sandbox))
(deny mach-priv-task-port)
(allow mach-priv-task-port (target same-sandbox))
(deny job-creation)
(deny lsopen)
(deny appleevent-send)
(deny file-ioctl (ioctl-command 2147578994))"""

# These change files without `file-write*`, and so would get past any rule for a path. A mount
# covers a folder. cfprefsd writes for a caller who may either set preferences or write their file,
# so the file's rule now decides. F_MAKECOMPRESSED (80) and F_TRANSFEREXTENTS (110) change a file
# through a descriptor that is only open for reading.
_NO_WRITES_BY_OTHER_WAYS = """\
(deny file-mount file-mount-update file-unmount)
(deny user-preference-write)
(deny system-fcntl (fcntl-command 80 110))"""

# Lasting state that has no path. One unknown name makes Seatbelt refuse the whole profile.
_NO_CHANGES_TO_THE_SYSTEM = """\
(deny fs-rename fs-snapshot* fs-quota-on fs-quota-off fs-quota-set*)
(deny nvram-set nvram-delete boot-arg-set opendirectory-user-modify)
(deny file-mknod system-acct system-swap system-set-time system-kext-load system-kext-unload)"""

_READ_ONLY_BY_DEFAULT = """\
(deny file-write*)
(allow file-write* (literal "/dev/null") (literal "/dev/zero") (literal "/dev/dtracehelper"))
(allow file-write* (literal "/dev/tty") (literal "/dev/ptmx") (regex #"^/dev/ttys[0-9]+$"))
(allow file-write* (subpath "/dev/fd"))"""

# Both services would carry data out for the run: one in the names it asks for, one in downloads.
_NO_NETWORK = """\
(deny network*)
(allow network-outbound (remote unix-socket))
(allow network-bind network-inbound (local unix-socket))
(deny mach-lookup (global-name "com.apple.dnssd.service"))
(deny mach-lookup (global-name-prefix "com.apple.nsurlsessiond"))"""

# The kernel shows a process's arguments and variables to whoever passes either of these checks.
_NO_OTHERS_VARIABLES = """\
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(deny process-info-pidinfo)
(allow process-info-pidinfo (target same-sandbox))"""

# A world, whose rules hide "/". The loader opens that folder, and `ttyname` lists /dev. Seatbelt
# gives the extension to whoever made a terminal. It cannot tell whose a System V object is.
_WORLD = """\
(allow file-read* (literal "/") (literal "/dev"))
(allow file-read-metadata (literal "/etc") (literal "/tmp") (literal "/var") (subpath "/dev"))
(allow file-read* (literal "/dev/random") (literal "/dev/urandom") (literal "/dev/autofs_nowait"))
(allow file-read* (literal "/dev/stdin") (literal "/dev/stdout") (literal "/dev/stderr"))
(allow file-read* file-write* (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
(allow file-read* file-write* (literal "/dev/tty") (literal "/dev/ptmx"))
(allow file-read* file-write* (literal "/dev/dtracehelper"))
(deny file-read* file-write* (regex #"^/dev/ttys[0-9]+$"))
(allow file-read* file-write*
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(deny ipc-sysv*)"""

# Services that would hand a world what its file rules hide: the Keychain and its dialogs, Kerberos
# tickets, accounts, the clipboard, Spotlight's index and preferences.
#
# com.apple.SecurityServer stays open, since Apple's TLS fails without it, and so Codex and cargo.
# It only decrypts what its caller has read from a keychain's file, and those files are hidden.
# Codex does not start unless it can read its own preferences.
_NO_SERVICES_OF_THE_USERS = """\
(deny mach-lookup (global-name-prefix "com.apple.securityd") (global-name "com.apple.secd"))
(deny mach-lookup (global-name "com.apple.security.keychaind"))
(deny mach-lookup (global-name-prefix "com.apple.security.agent"))
(deny mach-lookup (global-name-prefix "com.apple.security.authhost"))
(deny mach-lookup (global-name "com.apple.GSSCred") (global-name-prefix "com.apple.accountsd"))
(deny mach-lookup (global-name-prefix "com.apple.pasteboard."))
(deny mach-lookup (global-name-prefix "com.apple.metadata.mds"))
(deny user-preference-read)
(allow user-preference-read (preference-domain "com.openai.codex"))"""

RESOLVER_SOCKET = "/private/var/run/mDNSResponder"


class Profile:
    """A profile under construction.

    Starts as the seal. Call the methods in the order in which they stand here.
    """

    def __init__(self, run_id: str) -> None:
        self._lines = [_SEAL, _NO_WRITES_BY_OTHER_WAYS]
        self._names: dict[str, str] = {}
        denied, allowed = mark.services(run_id)
        self._lines.append(f"(deny mach-lookup (global-name {self._parameter(denied)}))")
        self._lines.append(f"(allow mach-lookup (global-name {self._parameter(allowed)}))")

    @property
    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    @property
    def parameters(self) -> dict[str, str]:
        return {name: value for value, name in self._names.items()}

    def hide_others_variables(self) -> None:
        self._lines.append(_NO_OTHERS_VARIABLES)

    def confine_network(self, outbound: Iterable[int], inbound: Iterable[int]) -> None:
        """Deny the network, but for these loopback ports. Seatbelt can name no other host."""
        self._lines.append(_NO_NETWORK)
        for port in sorted(set(outbound)):
            self._lines.append(f'(allow network-outbound (remote ip "localhost:{port:d}"))')
        for port in sorted(set(inbound)):
            address = f'(local ip "localhost:{port:d}")'
            self._lines.append(f"(allow network-bind network-inbound {address})")

    def confine_files(self, rules: FileRules) -> None:
        if rules.default == READ:
            self._lines += [_NO_CHANGES_TO_THE_SYSTEM, _READ_ONLY_BY_DEFAULT]
        for rule in rules.rules:
            self._add_rule(rules, rule)
        for rule in rules.rules:
            self._pin(rules, rule)

    def make_world(self, terminals: Iterable[str], own_folders: Iterable[str]) -> None:
        """Shut every terminal but these and new ones, and every socket outside these folders."""
        self._lines += [_WORLD, _NO_SERVICES_OF_THE_USERS]
        for path in terminals:
            for operation in ("file-read*", "file-write*"):
                self._on_path("allow", operation, path, "literal")
        self.set_sockets("deny", ["/"])
        self.set_sockets("allow", own_folders)

    def allow_listing(self, folder: str) -> None:
        self._on_path("allow", "file-read*", folder, "literal")

    def shut_away(self, rules: FileRules, hidden: PathRule) -> None:
        """Hide one more path, whatever `rules` say about it or about what is in it."""
        self._add_rule(rules, hidden)
        self._pin(rules, hidden)

    def deny_writing(self, path: str) -> None:
        self._on_path("deny", "file-write*", path)

    def set_sockets(self, verdict: str, paths: Iterable[str]) -> None:
        """Allow or deny connections to the Unix sockets at or beneath these paths."""
        for path in paths:
            place = f"(remote unix-socket (subpath {self._parameter(path)}))"
            self._lines.append(f"({verdict} network-outbound {place})")

    def _add_rule(self, rules: FileRules, rule: PathRule) -> None:
        self._on_path("allow" if rule.access == WRITE else "deny", "file-write*", rule.path)
        if rule.access == HIDE:
            self._on_path("deny", "file-read*", rule.path)
            self.set_sockets("deny", [rule.path])
        elif rules.access_above(rule.path) == HIDE:
            self._on_path("allow", "file-read*", rule.path)
            self.set_sockets("allow", [rule.path])
            for parent in parents(rule.path):  # realpath and getcwd look at each on the way
                if rules.access(parent) == HIDE:
                    self._on_path("allow", "file-read-metadata", parent, "literal")
        for link in rule.links if rule.access != HIDE else ():  # following one takes that right
            for path in (link, *parents(link)):
                if rules.access(path) == HIDE:
                    self._on_path("allow", "file-read-metadata", path, "literal")

    def _pin(self, rules: FileRules, rule: PathRule) -> None:
        """Keep the folders that lead to a rule's path from being renamed.

        Rules go by name, so a file whose folder was renamed would be out of their reach.
        """
        if rule.access == WRITE:
            return
        for anchor in rules.anchors(rule):
            self._on_path("deny", "file-write-unlink", anchor, "literal")
            if rule.access == READ:  # or a missing folder could be moved in, contents and all
                self._on_path("deny", "file-write-create", anchor, "literal")

    def _on_path(self, verdict: str, operation: str, path: str, extent: str = "subpath") -> None:
        line = f"({verdict} {operation} ({extent} {self._parameter(path)}))"
        if extent == "subpath" or line not in self._lines:
            self._lines.append(line)

    def _parameter(self, value: str) -> str:
        name = self._names.setdefault(value, f"P{len(self._names)}")
        return f'(param "{name}")'
