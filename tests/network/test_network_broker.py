"""The seccomp route: calls that are made for the run must be sound, and feel like its own."""

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from support import scaled
from support.network import ALLOWED, DENIED, DNS, echo, sh
from support.network_runs import listed, probe_command, routes

shutting_only = routes("shutting-root")
brokered = routes("seccomp-user", "docker-user")


@pytest.fixture
def service(net):
    """The socket of a service that the seal shuts."""
    path = str(net.cli.folder / "engine.sock")
    net.world.serve(net.world.host, path, None, echo)
    net.cli.env["DOCKER_HOST"] = f"unix://{path}"
    return path


@pytest.fixture
def compiled(folder):
    def build(source):
        if not shutil.which("cc"):
            pytest.skip("cc is not installed")
        command = ["cc", "-x", "c", "-", "-pthread", "-o", folder / "program"]
        subprocess.run(command, input=source, text=True, check=True)
        return folder / "program"

    return build


def confinement(net):
    return [] if net.mechanism == "shutting" else ["--net", "none"]


REACH_FOR_SERVICE = """
    import os
    os.symlink("engine.sock", "symbolic"), attempt(os.link)("engine.sock", "hard")
    ways = [unix("engine.sock"), unix("symbolic"), unix("hard")]
    ways.append(unix(f"/proc/self/fd/{os.open('engine.sock', os.O_PATH)}"))
    os.rename("engine.sock", "moved")
    show(ways=[*ways, unix("moved")], other=unix("other.sock"))"""


@routes("shutting-root", "seccomp-user", "docker-user")
def test_a_service_stays_shut_under_any_name(net, service):
    net.world.serve(net.world.host, str(net.cli.folder / "other.sock"), None, echo)
    done = net.probe(REACH_FOR_SERVICE, *confinement(net))
    assert done.results["other"] == "ping"
    assert "ping" not in done.results["ways"]
    assert service not in net.world.touched()


@shutting_only
def test_shutting_sockets_leaves_the_network_as_it_was(net, service):
    code = f"""
        import ctypes
        libc = ctypes.CDLL(None, use_errno=True)
        libc.prctl(4, 0)  # PR_SET_DUMPABLE, as ssh-agent does
        bound = socket.socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        bound.bind(("", 0))
        port = bound.getsockname()[1]
        bound.connect(("denied.test", 7))
        netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
        error_of = lambda *given: libc.connect(*given) and errno.errorcode[ctypes.get_errno()]
        show(
            shut=unix("engine.sock"),
            reached=[tcp("six.test"), udp("{DENIED}", connected=True), unix(serve("\\0own", 1))],
            kept=[
                bound.getsockname()[1] == port,
                bound.getpeername() == ("{DENIED}", 7),
                bound.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) == 1,
                netlink.connect((0, 0)) is None,
            ],
            errors=[
                tcp("denied.test", 9), attempt(bound.connect)(("{DENIED}", 7)),
                error_of(999, bytes(16), 16), error_of(1, bytes(16), 16),
                error_of(bound.fileno(), None, 16), error_of(bound.fileno(), bytes(16), -1),
            ],
        )"""
    done = net.probe(code, env=net.cli.env | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.results == {
        "shut": "EACCES",
        "reached": ["ping"] * 3,
        "kept": [True] * 4,
        "errors": ["ECONNREFUSED", "EISCONN", "EBADF", "ENOTSOCK", "EFAULT", "EINVAL"],
    }
    assert done.report["network"] is None
    imported = {line.split()[-1] for line in done.err.splitlines()}
    assert "sandbox_platform.linux.net.notify.layer" in imported
    assert not imported & {"dnslib", "sandbox.gateway.core"}


@routes("shutting-root", "docker-root")
def test_a_slow_connect_holds_up_neither_signals_nor_other_calls(net, service):
    code = """
        full = socket.socket(socket.AF_UNIX)
        full.bind("full"), full.listen(0)
        socket.socket(socket.AF_UNIX).connect("full")
        threading.Thread(target=unix, args=["full"], daemon=True).start()
        def interrupt(*_):
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            unix("full")
        except KeyboardInterrupt:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(50)
            show(other=unix(serve("free", socket.AF_UNIX)))"""
    assert net.probe(code, *confinement(net)).results == {"other": "ping"}


@shutting_only
def test_a_sandbox_in_a_sandbox_keeps_its_seal(net, service):
    inner = [*net.cli.argv, "run", "--seal", "landlock"]
    assert net.run(command=[*inner, "true"]).returncode == 0
    refused = net.run(command=[*inner, "--net", "none", "true"])
    assert refused.returncode == 125
    assert "taken by an outer sandbox" in refused.err


FLIPPING = """
#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static volatile struct sockaddr_in to = {AF_INET};
static in_addr_t addresses[2];
static void *flip(void *_) { for (unsigned n = 0;; n++) to.sin_addr.s_addr = addresses[n & 1]; }
int main(int count, char **words) {
    pthread_t thread;
    int outcomes[2] = {0, 0};
    alarm(50);
    to.sin_port = htons(7), addresses[0] = inet_addr(words[1]), addresses[1] = inet_addr(words[2]);
    pthread_create(&thread, NULL, flip, NULL);
    while (outcomes[0] < 50 || outcomes[1] < 50) {
        char byte;
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        int joined = !connect(fd, (struct sockaddr *)&to, sizeof to);
        if (joined && (write(fd, "x", 1) != 1 || read(fd, &byte, 1) != 1)) return 1;
        outcomes[joined]++, close(fd);
    }
}
"""


@pytest.mark.slow
@brokered
def test_changing_the_address_during_the_call_wins_nothing(net, compiled):
    done = net.run(allow=[f"{ALLOWED}:7"], command=[compiled(FLIPPING), ALLOWED, DENIED])
    assert done.returncode == 0, done.err
    assert net.world.touched() == {ALLOWED}
    assert (DENIED, 7) in listed(done, "denied")


THROUGH_THE_32_BIT_TABLE = """
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
static int call(int number, long a, long b, long c) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(a), "c"(b), "d"(c) : "memory");
    return number;
}
int main(int count, char **words) {
    unsigned *low = mmap(0, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
    struct sockaddr_un *to = (void *)(low + 4);
    for (int n = 1; n < count; n++) {
        to->sun_family = AF_UNIX, strcpy(to->sun_path, words[n]);
        low[0] = socket(AF_UNIX, SOCK_STREAM, 0), low[1] = (long)to, low[2] = sizeof *to;
        printf("%d ", call(102, 3, (long)low, 0));
        printf("%d ", call(362, socket(AF_UNIX, SOCK_STREAM, 0), low[1], low[2]));
    }
    printf("%d", call(359, AF_INET, SOCK_DGRAM, 0) >= 0);
}
"""


@routes("shutting-root", "seccomp-root")
def test_32_bit_calls_meet_the_same_rules(net, service, compiled):
    if platform.machine() != "x86_64":
        pytest.skip("no 32-bit x86 calls on this machine")
    command = [compiled(THROUGH_THE_32_BIT_TABLE), "engine.sock", "other.sock"]
    if subprocess.run(command[:1], capture_output=True).returncode:
        pytest.skip("no 32-bit x86 calls on this machine")
    net.world.serve(net.world.host, str(net.cli.folder / "other.sock"), None, echo)
    if net.mechanism == "shutting":
        assert net.run(command=command).out == "-13 -13 0 0 1"
    else:
        assert net.run("--net", "none", command=command).out == "-13 -13 -13 0 0"
    assert service not in net.world.touched()


@brokered
def test_a_server_of_the_runs_does_not_open_the_hosts_beside_it(net):
    port = net.world.serve(net.world.host, "127.0.0.1", 0, echo)
    net.world.serve(net.world.host, "\0twin", None, echo)
    code = f"""
        only6 = socket.create_server(("::", {port}), family=socket.AF_INET6)
        serve(("127.0.0.2", {port}))
        twin = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        twin.bind("\\0twin"), twin.listen(), twin.setblocking(False)
        untied = socket.socket()
        show(
            hosts=[tcp("127.0.0.1", {port}), tcp("::ffff:127.0.0.1", {port})],
            own=tcp("127.0.0.2", {port}),
            twin=with_socket(socket.AF_UNIX, to="\\0twin"),
            untie=attempt(untied.setsockopt)(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b""),
        )"""
    done = net.probe(code, "--net", "none")
    assert done.results["hosts"] == ["ECONNREFUSED"] * 2
    assert (done.results["own"], done.results["untie"]) == ("ping", "ENOPROTOOPT")
    assert net.world.seen == []
    assert listed(done, "denied", "allow") == {("127.0.0.1", port, f"127.0.0.1:{port}")}


@brokered
def test_a_connect_that_does_not_wait_behaves_as_the_kernels(net):
    code = """
        import os, select
        connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        place = (lookup("allowed.test"), 7)
        first = connection.connect_ex(place)
        select.select([], [connection], [])
        again = [connection.connect_ex(place) for _ in range(2)]
        flags = [os.get_blocking(connection.fileno()), connection.get_inheritable()]
        connection.setblocking(True)
        show(
            codes=[first in (0, errno.EINPROGRESS), again[1] == errno.EISCONN],
            flags=flags,
            reply=exchange(connection),
        )"""
    done = net.probe(code, allow=["allowed.test:7"])
    assert done.results == {"codes": [True, True], "flags": [False, False], "reply": "ping"}
    assert listed(done, "reached", "count") == {("allowed.test", 7, 1)}


# The hosts that refuse namespaces

ERRAND = f"""
    import subprocess
    proxied = subprocess.run(["curl", "-sS", "http://allowed.test/"], stdout=subprocess.PIPE)
    show(
        allowed=[tcp("allowed.test"), proxied.stdout.decode(), tcp(*serve(("127.0.0.1", 0)))],
        denied=[tcp("denied.test"), tcp("{DENIED}"), udp("{DENIED}")],
    )"""
ERRAND_OPTIONS = ["--allow-host", "allowed.test:7", "--allow-host", "allowed.test:80"]


def check_errand(world, done):
    assert done.returncode == 0, done.err
    assert json.loads(done.out) == {
        "allowed": ["ping", "hello", "ping"],
        "denied": ["no such name", "ECONNREFUSED", "ENETUNREACH"],
    }
    assert done.report["network"]["route"] == "seccomp"
    assert world.touched() == {DNS, "allowed.test", ALLOWED}


@pytest.fixture
def yama():
    setting = Path("/proc/sys/kernel/yama/ptrace_scope")
    before = setting.read_text()
    setting.write_text("1")
    yield setting
    setting.write_text(before)


@pytest.mark.rough
def test_it_works_where_apparmor_refuses_namespaces_and_yama_guards_memory(world, yama, user_cli):
    sh("in-shape runner true")  # loads the profile
    user_cli.argv[:0] = ["aa-exec", "-p", "sandbox-runner"]
    errand = {"command": probe_command(ERRAND)}
    check_errand(world, world.host(user_cli.run, *ERRAND_OPTIONS, **errand))
    yama.write_text("2")
    refused = world.host(user_cli.run, *ERRAND_OPTIONS, **errand)
    assert refused.returncode == 125
    assert "ptrace_scope is 2" in refused.err
    assert "sudo sandbox run --user" in refused.err


@pytest.mark.rough
@pytest.mark.parametrize("options", [[], ["--user", "tester"]], ids=["root", "user"])
def test_it_works_in_a_default_container(world, yama, cli, options):
    wait = ["sh", "-c", 'readlink /proc/self/ns/net >&2; read _; exec "$@"', "sh"]
    state = f"SANDBOX_STATE_DIR={cli.state}"
    cli.argv[:0] = ["in-shape", "container", "env", state, *wait]
    keywords = {"command": probe_command(ERRAND), "stdin": subprocess.PIPE}
    run = world.host(cli.start, *ERRAND_OPTIONS, *options, **keywords)
    network = run.stderr.readline().strip()
    (pid, *_) = [each.parent.parent.name for each in _networks() if _link(each) == network]
    world.remote(
        sh,
        f"""ip link add name box{pid} type veth peer name out netns {pid}
        ip address add 192.0.2.1/24 dev box{pid}; ip link set dev box{pid} up
        ip route replace 192.0.2.2 dev box{pid}
        nsenter -n -t {pid} sh -ec 'ip link set lo up; ip address add 192.0.2.2/24 dev out
            ip link set dev out up; ip route add default via 192.0.2.1'""",
    )
    check_errand(world, run.finish("\n", scaled(50)))


def _networks():
    return [Path(f"/proc/{name}/ns/net") for name in os.listdir("/proc") if name.isdigit()]


def _link(path):
    try:
        return os.readlink(path)
    except OSError:
        return None
