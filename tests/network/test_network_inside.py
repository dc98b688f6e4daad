"""What a confined run can do among its own processes is the same by each route."""

import shutil
import socket
import subprocess

import pytest

from support.network import DENIED, DNS, HOST, echo
from support.network_runs import both_routes, each_mechanism, listed, routes

brokered = routes("seccomp-user", "docker-root")
QUERY = b"\0\1\1\0\0\1\0\0\0\0\0\0\7allowed\4test\0\0\1\0\1"


@each_mechanism
def test_its_server_is_reached_at_every_local_address_also_by_a_proxys_client(net):
    hosts = net.world.serve(net.world.host, "0.0.0.0", 0, net.world.web)
    code = f"""
        import http.server, os, urllib.request
        class Server(http.server.ThreadingHTTPServer):
            address_family = socket.AF_INET6
        server = Server(("::", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        @attempt
        def get(host, port=server.server_port):
            return urllib.request.urlopen(f"http://{{host}}:{{port}}/").status
        names = ["0.0.0.0", "127.0.0.2", "[::1]", "[::]", "app.localhost", os.uname().nodename]
        show(
            own=[*map(get, names), get("{HOST}")],
            direct=tcp("{HOST}", serve(("0.0.0.0", 0))[1]),
            hosts=[get(each, {hosts}) for each in ("0.0.0.0", "127.0.0.2", "{HOST}")],
        )"""
    done = net.probe(code, allow=["allowed.test"])
    assert (done.results["own"], done.results["direct"]) == ([200] * 7, "ping")
    assert 200 not in done.results["hosts"]
    assert net.world.seen == []
    assert not listed(done, "reached")


@each_mechanism
def test_udp_works_among_its_processes(net):
    code = """
        import fcntl, os, struct
        def new(family=socket.AF_INET):
            return socket.socket(family, socket.SOCK_DGRAM)
        def round_trip(family, bound, to):
            with new(family) as server, new(socket.AF_INET6 if ":" in to else 2) as client:
                server.bind((bound, 0))
                client.connect((to, server.getsockname()[1]))
                if not os.fork():
                    os.writev(client.fileno(), [b"pi", b"ng"]), os._exit(0)
                os.wait()
                data, source = server.recvfrom(9)
                server.sendmsg([data, b"!"], [], 0, source)
                return os.read(client.fileno(), 9).decode()
        with new() as first, new() as second:
            first.bind(("127.0.0.1", 0))
            place = first.getsockname()
            second.sendto(bytes(60000), place)
            data, source = first.recvfrom(70000)
            facts = [len(data), source[1] == second.getsockname()[1], attempt(new().bind)(place)]
            flags = fcntl.ioctl(first, 0x8913, struct.pack("16s24x", b"lo"))[16]  # SIOCGIFFLAGS
        show(
            trips=[
                round_trip(2, "127.0.0.1", "127.0.0.1"), round_trip(2, "0.0.0.0", "127.0.0.1"),
                round_trip(10, "::1", "::1"), round_trip(10, "::", "127.0.0.1"),
            ],
            facts=facts,
            lo_is_up=flags & 1,
            port_is_free_again=attempt(new().bind)(place),
            many=[new().close() for _ in range(600)].count(None),
        )"""
    assert net.probe(code, "--net", "none").results == {
        "trips": ["ping!"] * 4,
        "facts": [60000, True, "EADDRINUSE"],
        "lo_is_up": 1,
        "port_is_free_again": None,
        "many": 600,
    }


@brokered
def test_no_datagram_leaves_the_run_and_none_comes_from_another_machine(net):
    world = net.world
    port = world.serve_datagrams(world.host, "127.0.0.1", 0, bytes)
    code = f"""
        import ctypes, os, struct
        device = struct.pack("I8x", socket.if_nametoindex("out"))
        sender = socket.socket(type=socket.SOCK_DGRAM)
        sender.bind(("0.0.0.0", 8200))
        renumbered = sender.dup()
        ctypes.CDLL(None).connect(renumbered.fileno(), bytes(16), 16)  # forgets its device
        sender.connect(("127.0.0.1", 9)), ctypes.CDLL(None).connect(sender.fileno(), bytes(16), 16)
        sent = [
            attempt(each.sendmsg)([b"x"], control, 0, to)
            for each in (sender, renumbered)
            for to in (("127.0.0.1", {port}), ("{DENIED}", 7))
            for control in ([], [(socket.IPPROTO_IP, 8, device)])
        ]
        group = socket.inet_aton("224.0.0.251") + bytes(4)
        show(sent=sent, joined=attempt(sender.setsockopt)(0, socket.IP_ADD_MEMBERSHIP, group))
        input()
        sender.sendto(b"own", ("127.0.0.1", 8200))
        print(sender.recv(9).decode())"""
    run = net.start_probe(code, "--net", "none", stdin=subprocess.PIPE)
    shown = run.stdout.readline()
    world.remote(subprocess.run, ["bash", "-c", f"echo far >/dev/udp/{HOST}/8200"], check=True)
    done = run.finish("\n")
    sent = '1, 1, "ENETUNREACH", "ENETUNREACH"' + ', "EPIPE"' * 4
    assert shown == f'{{"sent": [{sent}], "joined": "ENOPROTOOPT"}}\n', done.err
    assert done.out == "own\n"
    assert world.seen == []


@brokered
def test_the_port_of_the_hosts_udp_server_cannot_be_shared_but_one_for_tcp_can(net):
    options = [socket.SO_REUSEADDR, socket.SO_REUSEPORT]
    with net.world.host(socket.socket, type=socket.SOCK_DGRAM) as server:
        for option in options:
            server.setsockopt(socket.SOL_SOCKET, option, 1)
        server.bind(("127.0.0.1", 8201))
        code = f"""
            def share(kind, number=lambda made: made):
                made = number(socket.socket(type=kind))
                socket.socket(type=kind).close()  # which has init forget those that are closed
                for option in {options}:
                    made.setsockopt(socket.SOL_SOCKET, option, 1)
                kept.append(made)
                return attempt(made.bind)(("127.0.0.1", 8201))
            kept = []
            show(
                udp=[share(socket.SOCK_DGRAM), share(socket.SOCK_DGRAM, socket.socket.dup)],
                tcp=[share(socket.SOCK_STREAM), share(socket.SOCK_STREAM)],
                sent=udp("127.0.0.1", 8201, connected=True),
            )"""
        assert net.probe(code, "--net", "none").results == {
            "udp": ["EADDRINUSE"] * 2,
            "tcp": [None] * 2,
            "sent": "ECONNREFUSED",
        }
        with pytest.raises(BlockingIOError):
            server.recv(9, socket.MSG_DONTWAIT)


@brokered
def test_a_name_servers_reply_never_goes_to_the_hosts_server(net):
    with net.world.host(socket.socket, type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 8202))
        code = f"""
            own = socket.socket(type=socket.SOCK_DGRAM)
            own.bind(("{HOST}", 8202))
            show(sent=own.sendto({QUERY!r}, ("127.0.0.1", 53)))"""
        assert net.probe(code, "--net", "none").results == {"sent": len(QUERY)}
        with pytest.raises(BlockingIOError):
            server.recv(99, socket.MSG_DONTWAIT)


@brokered
def test_other_files_work_under_the_numbers_that_udp_sockets_get(net):
    code = """
        import os
        kept = socket.socket(type=socket.SOCK_DGRAM)
        source, sink = os.pipe()
        os.write(os.dup2(sink, 1000), b"pipe")
        pair = socket.socketpair()
        socket.socket(fileno=os.dup2(pair[0].fileno(), 1001)).sendmsg([b"pair"])
        show(got=(os.read(source, 9) + pair[1].recv(9)).decode())"""
    assert net.probe(code, "--net", "none").results == {"got": "pipepair"}


@each_mechanism
def test_a_resolver_that_uses_udp_finds_allowed_names(net):
    code = f"""
        import select
        def ask(receive, connects=False):
            with socket.socket(type=socket.SOCK_DGRAM) as asker:
                if connects:
                    asker.connect(("{DNS}", 53)), asker.send({QUERY!r})
                else:
                    asker.sendto({QUERY!r}, ("{DNS}", 53))
                select.select([asker], [], [])
                reply, *_, source = receive(asker, 512)
                return tcp(socket.inet_ntoa(reply[-4:])), source
        kinds = socket.socket.recvfrom, socket.socket.recvmsg
        show(got=[ask(each, connects) for each in kinds for connects in (False, True)])"""
    done = net.probe(code, allow=["allowed.test:7"])
    assert done.results["got"] == [["ping", [DNS, 53]]] * 4


GO_LOOKUP = """package main
import ("fmt"; "net"; "os")
func main() {
    for _, name := range os.Args[1:] { _, e := net.Dial("tcp", name); fmt.Println(e == nil) }
}
"""


@both_routes
def test_gos_own_resolver_finds_allowed_names(net, folder):
    if not shutil.which("go"):
        pytest.skip("go is not installed")
    (folder / "dial.go").write_text(GO_LOOKUP)
    build = ["env", "CGO_ENABLED=0", "go", "build", "-o", "dial", "dial.go"]
    subprocess.run(build, cwd=folder, check=True)
    port = net.world.serve(net.world.remote, "203.0.113.10", 0, echo)
    command = [folder / "dial", f"allowed.test:{port}", "denied.test:7"]
    done = net.run(allow=[f"allowed.test:{port}"], command=command)
    assert done.out.split() == ["true", "false"], done.err
    assert ("denied.test", None) in listed(done, "denied")
