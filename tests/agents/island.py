"""A network with no uplink, in which the agents' real host names lead to the test's own server."""

import contextlib
import ctypes
import os
import socket
import subprocess

_NEW_FILESYSTEM_CONTEXT, _NEW_MOUNTS, _NEW_NETWORK = 0x200, 0x20000, 0x40000000

# The gateway refuses a name that leads to a private address. This one exists on the island only.
ADDRESS = "11.22.33.44"
FORBIDDEN = "forbidden.example.com"
NAMES = (
    *("api.anthropic.com", "platform.claude.com", "api.openai.com", "auth.openai.com"),
    *("chatgpt.com", "generativelanguage.googleapis.com", "cloudcode-pa.googleapis.com"),
    *("oauth2.googleapis.com", "www.googleapis.com", "registry.npmjs.org", "pypi.org"),
    *("files.pythonhosted.org", "index.crates.io", "static.crates.io", "proxy.golang.org"),
    *("sum.golang.org", "repo.maven.apache.org", "github.com", "api.github.com"),
    *("api.individual.githubcopilot.com", "api.githubcopilot.com", FORBIDDEN),
)


def has_uplink():
    return any(name != "lo" and _is_up(name) for _, name in socket.if_nameindex())


def _is_up(name):
    return bool(subprocess.check_output(["ip", "-o", "link", "show", "dev", name, "up"]))


def make_certificates(folder):
    """Returns the authority that clients are to trust, and the server's key and certificate."""
    authority, server = folder / "authority.pem", folder / "server.pem"
    new = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-newkey", "ec"]
    new += ["-pkeyopt", "ec_paramgen_curve:prime256v1"]
    signed = ["-CA", authority, "-CAkey", folder / "authority.key"]
    names = "subjectAltName=" + ",".join(f"DNS:{name}" for name in NAMES)
    for argv in (
        [*new, "-subj", "/CN=authority", "-keyout", signed[3], "-out", authority],
        [
            *(*new, "-subj", "/CN=server", "-keyout", server, "-out", server, *signed),
            *("-addext", names, "-addext", "basicConstraints=CA:FALSE"),
        ],
    ):
        subprocess.run(argv, check=True, capture_output=True)
    authority.chmod(0o644)
    return authority, server


@contextlib.contextmanager
def entered(folder):
    """Moves this thread, and so all that it starts, to new namespaces. Needs root."""
    libc = ctypes.CDLL(None, use_errno=True)

    def call(function, *arguments):
        if function(*arguments):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())  # returning to a mount namespace moves us to /
        for kind in ("mnt", "net"):
            home = stack.enter_context(open(f"/proc/thread-self/ns/{kind}"))
            stack.callback(call, libc.setns, home.fileno(), 0)
        stack.callback(call, libc.unshare, _NEW_FILESYSTEM_CONTEXT)  # server threads share ours
        call(libc.unshare, _NEW_MOUNTS | _NEW_NETWORK)
        hosts = folder / "hosts"
        hosts.write_text(f"127.0.0.1 localhost\n{ADDRESS} {' '.join(NAMES)}\n")
        hosts.chmod(0o644)
        for argv in (
            ["mount", "--make-rprivate", "/"],
            ["mount", "--bind", hosts, "/etc/hosts"],
            ["ip", "link", "set", "lo", "up"],
            ["ip", "address", "add", f"{ADDRESS}/32", "dev", "lo"],
        ):
            subprocess.run(argv, check=True)
        assert not has_uplink()
        yield
