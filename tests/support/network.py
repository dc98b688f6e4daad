"""A small internet for the network tests, in namespaces of their own with no uplink.

    host     203.0.113.1     where `sandbox` runs, with its own /run and resolver files
      | veth
    remote   203.0.113.53    DNS for *.test
             203.0.113.10    allowed.test, *.wild.test      and 2001:db8::10, six.test
             203.0.113.20    denied.test                    and 2001:db8::20

Each side is one thread of the test's process, which alone has entered its namespaces. Every
server notes what reaches it in `World.seen`: that is the evidence, whatever the product reports.
"""

import contextlib
import ctypes
import functools
import http.server
import os
import select
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import LIFE, PATIENCE

HOST, DNS = "203.0.113.1", "203.0.113.53"
ALLOWED, DENIED = "203.0.113.10", "203.0.113.20"
ALLOWED6, DENIED6 = "2001:db8::10", "2001:db8::20"
ZONE = {"allowed.test": ALLOWED, "wild.test": ALLOWED, "six.test": ALLOWED6, "denied.test": DENIED}
ECHO_PORT, GREETING_PORT = 7, 22

_NEW_MOUNTS, _NEW_NETWORK = 0x20000, 0x40000000


def sh(script):
    subprocess.run(["sh", "-ec", script], check=True, stdin=subprocess.DEVNULL)


class Side:
    """`side(function, ...)` calls it in this side's namespaces, which its children inherit."""

    def __init__(self, flags):
        self._thread = ThreadPoolExecutor(1)
        self.id = self(threading.get_native_id)
        if code := self(_unshare, flags):
            self.close()
            raise OSError(code, os.strerror(code))
        self(sh, "ip link set lo up")

    def __call__(self, function, *arguments, **keywords):
        return self._thread.submit(function, *arguments, **keywords).result()

    def connect(self, address, port):
        return self(socket.create_connection, (address, port), PATIENCE)

    def close(self):
        self._thread.shutdown()


def _unshare(flags):
    return ctypes.CDLL(None, use_errno=True).unshare(flags) and ctypes.get_errno()


class World:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.site = self.folder / "site"  # what the web servers serve
        self.site.mkdir()
        (self.site / "index.html").write_text("hello")
        self.seen = []  # (what, address or name, port)
        self._servers = []
        self.host = Side(_NEW_NETWORK | _NEW_MOUNTS)
        self.remote = Side(_NEW_NETWORK)
        self._wire()
        self._give_host_its_files()
        self._start_remote_servers()

    def _wire(self):
        self.host(sh, f"ip link add name out type veth peer name in netns {self.remote.id}")
        sides = [
            (self.host, "out", [HOST, "2001:db8::1"]),
            (self.remote, "in", [DNS, ALLOWED, DENIED, ALLOWED6, DENIED6]),
        ]
        for side, device, addresses in sides:
            sized = [f"{each}/64 nodad" if ":" in each else f"{each}/24" for each in addresses]
            added = "".join(f"ip address add {each} dev {device}\n" for each in sized)
            side(sh, f"{added}ip link set dev {device} up")

    def _give_host_its_files(self):
        script = "mount --make-rprivate /; mount -t tmpfs -o mode=755 tmpfs /run\n"
        for name, text in {
            "resolv.conf": f"nameserver {DNS}\n",
            "hosts": f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n",
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        }.items():
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o644)
            target = os.path.realpath(f"/etc/{name}")
            if target.startswith("/run/"):
                script += f"install -D /dev/null {target}\n"
            script += f"mount --bind {self.folder / name} {target}\n"
        self.host(sh, script)

    def _start_remote_servers(self):
        self.certificate, key = self.folder / "certificate.pem", self.folder / "key.pem"
        names = "DNS:allowed.test,DNS:*.wild.test,DNS:six.test,DNS:denied.test"
        sh(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
            f" -subj /CN=test -addext 'subjectAltName={names}' -keyout {key}"
            f" -out {self.certificate} 2>/dev/null; chmod a+r {self.certificate}"
        )
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(self.certificate, key)
        self.tls.sni_callback = lambda _, name, __: self.seen.append(("tls", name, 443))
        self.serve_datagrams(self.remote, DNS, 53, self._look_up)
        for address in (ALLOWED, DENIED, ALLOWED6, DENIED6):
            self.serve_datagrams(self.remote, address, ECHO_PORT, lambda data: data)
            handlers = {80: self.web, 443: self._secure_web, ECHO_PORT: echo, GREETING_PORT: greet}
            for port, handle in handlers.items():
                self.serve(self.remote, address, port, handle)

    def _look_up(self, packet):
        import dnslib  # which a Mac does not install

        query = dnslib.DNSRecord.parse(packet)
        name = str(query.q.qname).rstrip(".").lower()
        self.seen.append(("dns", name, None))
        reply = query.reply()
        if not (address := ZONE.get(".".join(name.split(".")[-2:]))):
            reply.header.rcode = dnslib.RCODE.NXDOMAIN
        elif dnslib.QTYPE[query.q.qtype] == (kind := "AAAA" if ":" in address else "A"):
            reply.add_answer(*dnslib.RR.fromZone(f"{name} 0 {kind} {address}"))
        return reply.pack()

    def web(self, connection):
        _Files(connection, ("", 0), None, directory=self.site)

    def _secure_web(self, connection):
        with self.tls.wrap_socket(connection, server_side=True) as secure:
            self.web(secure)

    def serve(self, side, address, port, handle):
        """Returns the port. Without one, `address` is that of a Unix socket."""
        family = socket.AF_UNIX if port is None else _family(address)
        place = address if port is None else (address, port)
        server = side(socket.create_server, place, family=family, backlog=1024)
        if port is not None:
            port = server.getsockname()[1]
        elif not address.startswith("\0"):
            side(os.chmod, address, 0o777)

        def converse(connection):
            with connection, contextlib.suppress(OSError):
                connection.settimeout(LIFE)
                handle(connection)

        def accept():
            connection = server.accept()[0]
            self.seen.append(("stream", address, port))
            threading.Thread(target=converse, args=[connection], daemon=True).start()

        self._repeat(server, accept)
        return port

    def serve_datagrams(self, side, address, port, answer):
        server = side(socket.socket, _family(address), socket.SOCK_DGRAM)
        server.bind((address, port))

        def exchange():
            data, client = server.recvfrom(4096)
            self.seen.append(("datagram", address, server.getsockname()[1]))
            server.sendto(answer(data), client)

        self._repeat(server, exchange)
        return server.getsockname()[1]

    def _repeat(self, server, step):
        stop_read, stop_write = socket.socketpair()

        def loop():
            poller = select.poll()
            for each in (server, stop_read):
                poller.register(each, select.POLLIN)
            with server, stop_read:
                while server.fileno() in dict(poller.poll()):
                    with contextlib.suppress(OSError):
                        step()

        (thread := threading.Thread(target=loop, daemon=True)).start()
        self._servers.append((stop_write, thread))

    @contextlib.contextmanager
    def for_one_test(self):
        """The servers that are started meanwhile stop at its end."""
        self.seen.clear()
        lasting = len(self._servers)
        try:
            yield self
        finally:
            self._stop_servers(lasting)

    def _stop_servers(self, lasting):
        while len(self._servers) > lasting:
            stop, thread = self._servers.pop()
            stop.close()
            thread.join()

    def touched(self):
        """Every address that got a connection or a datagram, and every name that was asked for."""
        return {where for _, where, _ in self.seen}

    def close(self):
        self._stop_servers(0)
        self.host.close()
        self.remote.close()


class _Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


def _family(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def echo(connection):
    for data in iter(functools.partial(connection.recv, 1 << 18), b""):
        connection.sendall(data)


def greet(connection):
    connection.sendall(b"SSH-2.0-test\r\n")
    connection.recv(4096)


def without_proxies(environ):
    return {name: value for name, value in environ.items() if not name.lower().endswith("_proxy")}
