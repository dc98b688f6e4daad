"""Whole runs through the macOS layer: the real one on a Mac, and over a stand-in on Linux."""

import ast
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from sandbox.records import scratch
from sandbox_platform.darwin import places
from support import LINUX, PYTHON, ROOT, scaled, wait_for
from support.cli import SANDBOX, Sandbox
from support.grids import any_of
from support.keyed_server import KEY, Mirror
from support.marks import needs_linux
from support.projects import refused
from support.seatbelt import allows

STAND_IN = [sys.executable, "-P", str(ROOT / "tests/darwin/stand_in.py")]


@pytest.fixture
def mac(folder):
    cli = Sandbox(folder, STAND_IN if LINUX else SANDBOX)
    yield cli
    cli.close()


def public_names(path):
    names = set()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            names |= set(ast.literal_eval(node.value)) if target.id == "__all__" else {target.id}
    return {name for name in names if not name.startswith("_")}


def test_macos_has_every_name_that_linux_has():
    package = ROOT / "platform/sandbox_platform"
    assert public_names(package / "linux/host.py") == public_names(package / "darwin/host.py")


@pytest.mark.parametrize(("script", "code"), [("exit 7", 7), ("kill -TERM $$", 143)])
def test_an_ordinary_run_keeps_its_code_and_is_sealed(mac, script, code):
    done = mac.run(command=["sh", "-c", f"echo out; {script}"])
    assert (done.returncode, done.out, done.said) == (code, "out\n", [])
    assert (done.report["backend"], done.report["seal"]) == ("session", "seatbelt")
    assert done.report["notices"] == []


def test_a_failure_that_seatbelt_may_have_caused_names_the_way_out(mac):
    assert "--seal off" in mac.run(command=["sh", "-c", "exit 71"]).err


@needs_linux
def test_inside_another_sandbox_an_ordinary_run_goes_on_and_says_so(mac):
    mac.env["STAND_IN_SEATBELT"] = "nested"
    done = mac.run(command=["true"])
    assert (done.returncode, done.report["seal"]) == (0, "off")
    assert "the run is not sealed" in done.err


def test_the_deadline_is_kept(mac):
    done = mac.run("--timeout", scaled(0.3), command=["sleep", "50"])
    assert done.returncode == 124
    (entry,) = done.report["cleanup"]["ended"]
    assert (entry["command"], entry["state"]) == (["sleep", "50"], "S")


@any_of("shape", count=3)
@pytest.mark.parametrize("shape", ["three_levels", "daemon", "deaf", "respawns", "stopped"])
def test_a_tree_is_ended(mac, tree, shape):
    run = mac.start("--grace", "0.3", command=tree.command(shape))
    tree.wait_for()
    run.terminate()
    assert run.finish().report["cleanup"]["verdict"] == "clean"
    assert tree.is_gone()
    assert run.returncode == -signal.SIGTERM


def test_a_live_run_can_be_reached(mac, tree):
    run = mac.start("--name", "job", command=tree.command("three_levels"))
    tree.wait_for()
    assert mac("kill", "job").returncode == 0
    assert tree.is_gone()
    assert run.finish().report["outcome"] == "cancelled"


def test_the_mark_finds_a_daemon_with_no_environment(mac, tree):
    done = mac.run("--strict", command=["true"])
    assert (done.returncode, done.report["seal"], done.report["notices"]) == (0, "seatbelt", [])
    run = mac.start("--strict", command=tree.command("scrubbed_daemon"))
    tree.wait_for()
    run.terminate()
    assert run.finish().report["cleanup"]["verdict"] == "clean"
    assert tree.is_gone()


def test_another_runs_mark_is_not_ours(mac, trees):
    ours, neighbour = trees(), trees()
    run = mac.start("--strict", command=ours.command("daemon"))
    ours.wait_for()
    mac.start("--strict", command=neighbour.command("tells_signals"))
    neighbour.wait_for()
    run.terminate()
    run.finish()
    assert ours.is_gone()
    assert (neighbour.is_gone(), neighbour.heard) == (False, ["ready"])


def test_a_command_that_stops_itself_has_not_exited(mac):
    script = "(sleep 0.3; kill -CONT $$) & kill -STOP $$; wait; exit 7"
    assert mac.run(command=["sh", "-c", script]).returncode == 7


@needs_linux
def test_a_process_that_goes_while_it_is_read_does_not_stop_the_search(mac, tree):
    mac.env["STAND_IN_PSUTIL"] = "fails"
    done = mac.run("--strict", command=tree.command("daemon", then_exit=True))
    assert (done.returncode, tree.is_gone()) == (0, True), done.err


# As Node does: the child gets a new session and no inherited descriptor, and is orphaned at once.
DETACHES_A_SYSTEM_PROGRAM = """
import os, subprocess
if not os.fork():
    daemon = subprocess.Popen(["sleep", "20"], start_new_session=True, stdout=-3, stderr=-3)
    print(daemon.pid, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.parametrize("options", [["--seal", "off"], []], ids=["unsealed", "default"])
def test_no_detached_system_program_survives_a_clean_verdict(mac, options):
    done = mac.run(*options, command=[PYTHON, "-c", DETACHES_A_SYSTEM_PROGRAM])
    if has_survived := is_running(int(done.out)):
        os.kill(int(done.out), signal.SIGKILL)
    assert done.report["cleanup"]["guarantee"] == "best_effort"
    assert "verified" not in done.err
    assert options or not has_survived  # without the mark, the scan may see it in passing
    assert done.returncode == (121 if has_survived else 0), done.err
    assert not has_survived or f"process {int(done.out)} (sleep)" in done.err


ENDS_ALL = """
import sys
if sys.platform == "linux":
    import stand_in; stand_in.install()
import sandbox
box = sandbox.Sandbox.attach(sys.argv[1])
service = box.start(["sleep", "50"])
print(box.end_all(keep=service).verdict, flush=True)
box.run([sys.executable, "-c", sys.argv[2]], keep=False)
try:
    print(box.end_all(keep=service).verdict)
except sandbox.ClosedError:
    print("closed")
"""


def test_an_open_sandbox_does_not_pass_over_a_daemon_that_has_left_its_command(mac):
    assert "one command from another" in refused(mac, "open", "--seal", "seatbelt", "--strict")
    opened = mac("open", "--seal", "seatbelt", "--timeout", 50)
    assert opened.returncode == 0 and "can outlive its command's verdict" in opened.err
    try:
        argv = [sys.executable, "-c", ENDS_ALL, opened.out.strip(), DETACHES_A_SYSTEM_PROGRAM]
        said = subprocess.check_output(argv, env=mac.env, cwd=ROOT / "tests/darwin", text=True)
        first, daemon, second = said.split()
        assert first == "clean" and not is_running(int(daemon))
        assert second in ("closed", "clean")  # the command's scan may have seen it in passing
    finally:
        mac("kill", opened.out.strip())


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_tools_that_ignore_tmpdir_are_pointed_at_the_runs_folder_too(mac, folder):
    mac.env["HOME"] = str(folder)
    script = 'echo "$TMPDIR"; echo "$CLAUDE_CODE_TMPDIR"; dirname "$xcrun_db"'
    (project := folder / "project").mkdir()
    done = mac.run("--profile", "claude", command=["sh", "-c", script], cwd=project)
    (place,) = set(done.out.splitlines())
    assert done.report["id"] in place


def test_the_temporary_folder_leaves_room_for_a_sockets_name(monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: True)
    usual = "/private/var/folders/zz/zyxvpxvq6csfxvn_n0000000000000/T/"
    assert len(scratch.path_for("x" * 16, {"TMPDIR": usual})) < 40


def test_docker_desktops_folder_is_not_opened(tmp_path):
    (sockets := tmp_path.resolve() / "Library/Containers/com.docker.docker/Data").mkdir(
        parents=True
    )
    opened = []
    spelled = places.as_the_kernel_spells(str(sockets), lambda path: opened.append(path) or path)
    assert (spelled, opened) == (str(sockets), [str(sockets.parents[1])])


def test_memory_is_sampled(mac):
    hog = "import time; held = bytearray(b'x') * (96 << 20); time.sleep(50)"
    done = mac.run("--memory", "48M", command=[PYTHON, "-c", hog])
    assert (done.returncode, done.report["enforcement"]["memory"]) == (123, "sampling")


def test_with_write_the_run_gets_a_temporary_folder_of_its_own(mac, folder):
    done = mac.run("--write", folder, command=["sh", "-c", 'touch "$TMPDIR/a" && echo "$TMPDIR"'])
    assert (done.returncode, done.report["enforcement"]["write"]) == (0, "Seatbelt")
    assert done.report["id"] in done.out
    assert not (ROOT / done.out.strip()).exists()


def test_allow_host_goes_through_the_proxy(mac):
    script = "import urllib.request as r; r.urlopen('http://denied.invalid/')"
    done = mac.run("--allow-host", "allowed.invalid", command=[PYTHON, "-c", script])
    assert "403" in done.err
    assert done.report["network"]["route"] == "proxy"
    assert "denied.invalid" in str(done.report["network"]["denied"])


def test_the_proxy_serves_only_those_who_have_the_runs_password(mac):
    ask = "curl -s -o /dev/null -w '%{http_code} ' http://denied.invalid/"
    script = f"""place=${{http_proxy#*@}}; {ask} -x $place; {ask} -x sandbox:wrong@$place; {ask}
        git ls-remote https://by-git.invalid/a"""
    done = mac.run("--allow-host", "allowed.invalid", command=["sh", "-c", script])
    assert done.out.split() == ["407", "407", "403"]
    denied = {each["host"]: each["count"] for each in done.report["network"]["denied"]}
    assert denied == {"denied.invalid": 1, "by-git.invalid": 1}


def test_ask_has_a_proxy_that_says_why_with_no_host_allowed(mac):
    done = mac.run("--ask", command=["curl", "-sS", "https://denied.invalid/"])
    assert f"sandbox allow {done.report['id']} denied.invalid" in done.out, done.err
    assert (done.report["seal"], done.report["network"]["route"]) == ("seatbelt", "proxy")


def test_a_secret_for_loopback_goes_through_the_proxy(mac):
    seen = []
    with socketserver.TCPServer(("127.0.0.1", 0), lambda c, *_: Mirror(c, ("", 0), seen)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        host = f"localhost:{server.server_address[1]}"
        script = f'curl -sS -H "x-api-key: $K" http://{host}/'
        done = mac.run(
            "--secret", f"K@{host}", command=["sh", "-c", script], env=mac.env | {"K": KEY}
        )
    assert [each.headers["x-api-key"] for each in seen] == [KEY], done.err
    assert (done.report["seal"], done.report["network"]["route"]) == ("seatbelt", "proxy")
    assert "x-api-key: sk-ant" in done.out and KEY not in done.out


def test_what_a_rule_cannot_cover_gets_a_notice(mac, folder):
    (folder / "secret").write_text("x")
    (folder / "alias").hardlink_to(folder / "secret")
    with socket.socket() as inherited:
        done = mac.run("--hide", "secret", "--net", "none", command=["true"], stdin=inherited)
    assert "other hard links" in done.err
    assert "descriptor 0 is a network socket" in done.err
    done = mac.run("--seal", "off", "--protect", "secret", command=["true"])
    assert (done.report["seal"], "the run can write" in done.err) == ("off", True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--cpus", "1"], "--cpus needs a cgroup"),
        (["--backend", "cgroup"], "does not exist on this platform"),
        (["--seal", "off", "--net", "none"], "only Seatbelt confines"),
    ],
)
def test_what_macos_cannot_enforce_is_refused(mac, folder, options, cause):
    done = mac.run(*options, command=["touch", "started"])
    assert (done.returncode, (folder / "started").exists()) == (125, False)
    assert cause in done.err


@needs_linux
@pytest.mark.parametrize(
    ("seatbelt", "cause"),
    [("toothless", "a write that the profile denies went through"), ("nested", "was refused")],
)
def test_confinement_is_refused_when_the_probe_fails(mac, folder, seatbelt, cause):
    mac.env["STAND_IN_SEATBELT"] = seatbelt
    done = mac.run("--write", folder, command=["touch", "started"])
    assert (done.returncode, (folder / "started").exists()) == (125, False)
    assert cause in done.err


@needs_linux
def test_without_the_mark_a_run_says_so_and_strict_refuses(mac, folder):
    mac.env["STAND_IN_SEATBELT"] = "markless"
    done = mac.run("--write", folder, command=["true"])
    assert done.returncode == 0
    assert "Seatbelt mark" in done.err
    assert mac.run("--strict", command=["true"]).returncode == 125


@pytest.mark.slow
def test_an_ignored_folder_is_cloned_and_names_the_copy(mac):
    script = mac.folder / "node_modules/.bin/tool"
    script.parent.mkdir(parents=True)
    for word in ("first", "second"):
        script.write_text(f"#!/bin/sh\necho {word} {mac.folder}\n")
        script.chmod(0o755)
        done = mac.run("--work-copy", command=[str(script)])
        assert [done.out] == [f"{word} {copy}\n" for copy in mac.state.glob("copies/*/work")]


@pytest.mark.slow
def test_a_step_is_found_and_taken_back(mac):
    assert mac.run("--work-copy", command=["touch", "bad"]).returncode == 0
    assert json.loads(mac("bisect", "--json", "--", "test", "!", "-e", "bad").out)["step"] == 1
    assert mac("undo", "--step", "1").returncode == 0
    assert os.listdir(mac.folder) == []


def test_a_runs_changes_are_its_steps(mac):
    script = "touch a; until [ -e go ]; do sleep 0.05; done; touch b"
    run = mac.start("--work-copy", "--timeout", "50", command=["sh", "-c", script])
    wait_for(
        lambda: any('"begins":2' in log.read_text() for log in mac.state.glob("done/steps/*")),
        "step 2",
    )
    (mac.folder / "go").touch()
    assert run.finish().report["seal"] == "seatbelt"
    steps = map(json.loads, mac("steps", "--json").out.splitlines())
    assert [each["files"] for each in steps] == [["a"], ["b"]]


@pytest.mark.slow
def test_a_work_copy_is_carried_both_ways_through_the_gate_and_undone(mac):
    git = "git -c user.name=t -c user.email=t@example.com"
    start = f"git init -q; echo .env >.gitignore; git add -A; {git} commit -qm start"
    subprocess.run(["sh", "-ec", start], cwd=mac.folder, check=True)
    (mac.folder / ".env").write_text("API_TOKEN=HUSH0123456789\n")
    (mac.folder / "hidden").write_text("HUSH")
    script = f"""grep -r HUSH .; echo run >new; git add new; {git} commit -qm run; touch .envrc
        until [ -s mine ]; do sleep 0.05; done; cat mine"""
    options = ["--work-copy", "--hide", "hidden", "--timeout", "50"]
    run = mac.start(*options, command=["sh", "-c", script])
    wait_for((mac.folder / "new").exists, "the run's file")
    (mac.folder / "mine").write_text("user\n")
    assert (run.finish().returncode, run.out) == (0, "user\n"), run.err
    assert run.report["changes"]["commits"] == 1 and ".envrc" in run.err
    assert not (mac.folder / ".envrc").exists()
    assert mac("undo").returncode == 0
    assert sorted(os.listdir(mac.folder)) == [".env", ".git", ".gitignore", "hidden", "mine"]


@pytest.mark.slow
@needs_linux
def test_a_run_in_a_copy_is_granted_neither_the_project_nor_another_copy(mac, folder):
    """By our reading of the profile that the run enters. It has not been run on a Mac."""
    mac.env["STAND_IN_PROFILE"] = str(folder.parent / "profile")
    other = mac.run("--copy", command=["sh", "-c", "pwd -P; touch a"]).out.strip()
    own = mac.run("--work-copy", command=["pwd", "-P"]).out.strip()
    profile = SimpleNamespace(**json.loads((folder.parent / "profile").read_text()))
    for operation in ("file-read-data", "file-write-data"):
        places = (own, other, folder)
        assert [each for each in places if allows(profile, operation, f"{each}/a")] == [own]


def test_a_copy_has_another_path_and_can_be_applied(mac):
    done = mac.run("--copy", command=["sh", "-c", "pwd -P; echo a >a"])
    assert (done.returncode, done.report["seal"]) == (0, "seatbelt"), done.err
    assert [done.out] == [f"{copy}\n" for copy in mac.state.glob("copies/*/work")]
    assert os.listdir(mac.folder) == []
    assert mac("apply", done.report["id"]).returncode == 0
    assert (mac.folder / "a").read_text() == "a\n"


@needs_linux
def test_a_world_is_granted_what_it_is_lent_and_no_socket_of_the_hosts(mac, folder):
    """By our reading of the profile that the run enters. It has not been run on a Mac."""
    for name in ("home/project", "lent", "disk"):
        (folder / name).mkdir(parents=True)
    mac.env |= {"HOME": f"{folder}/home", "STAND_IN_PROFILE": f"{folder}/profile"}
    options = ["--private-home", "--read", folder / "lent", "--allow-socket", folder / "engine"]
    script = 'echo "$TMPDIR"; echo "$HOME"'
    done = mac.run(*options, command=["sh", "-c", script], cwd=folder / "home/project")
    profile = SimpleNamespace(**json.loads((folder / "profile").read_text()))
    own = [f"{place}/a" for place in done.out.splitlines()]
    lent = ["/usr/bin/env", f"{folder}/lent/a", f"{folder}/home/project/a"]
    places = [*own, *lent, f"{folder}/engine", f"{folder}/disk/a", f"{folder}/home/a", "/tmp/a"]

    def where(operation):
        return [place for place in places if allows(profile, operation, place)]

    assert where("file-read-data") == [*own, *lent]
    assert where("file-write-data") == [*own, lent[-1]]
    assert where("network-outbound") == [*own, f"{folder}/engine"]
    assert "(deny ipc-sysv*)" in profile.text and "(deny user-preference-read)" in profile.text
    shut = "".join(line for line in profile.text.splitlines() if line.startswith("(deny mach-"))
    assert '"com.apple.pasteboard."' in shut and '"com.apple.securityd"' in shut
    assert "trustd" not in shut and "SecurityServer" not in shut  # TLS needs both
    asked = mac("why", "--json", *options, *places[2:5], places[6], cwd=folder / "home/project")
    assert [each["access"][0]["allowed"] for each in json.loads(asked.out)] == [True] * 3 + [False]


@pytest.mark.slow
def test_an_agents_run_is_entered_and_a_port_gets_another_number(mac, folder):
    (project := folder / "home/project").mkdir(parents=True)
    mac.env |= {"HOME": f"{folder}/home"}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--profile", "unattended", "--net", "none", "--publish", port, "--grace", 1]
    script = ["sh", "-c", "echo up; read line"]
    run = mac.start(*options, command=script, stdin=subprocess.PIPE, cwd=project)
    assert run.stdout.readline() == "up\n", run.finish().err
    guest = mac("exec", "sh", "-c", "env -i sleep 50 & echo $!; sleep 0.2", cwd=project)
    assert guest.returncode == 0 and is_running(int(guest.out)), guest.err
    assert "start the run with --publish 8" in mac("publish", 8, cwd=project).err
    outside = json.loads(mac("publish", "--json", f"0:{port}", cwd=project).out)["outside"]
    with (
        socket.create_server(("127.0.0.1", port)) as server,  # where the run's would listen
        socket.create_connection(("127.0.0.1", outside)) as client,
        server.accept()[0] as end,
    ):
        client.sendall(b"ping")
        assert end.recv(9) == b"ping"
    done = run.finish("\n")
    assert done.returncode == 0 and not is_running(int(guest.out))
    assert [each["pid"] for each in done.report["cleanup"]["ended"]] == [int(guest.out)]


@pytest.mark.slow
@needs_linux
def test_the_verdict_passes_what_works_and_fails_what_the_stand_in_cannot_confine(mac):
    only = [f"--only={words}" for words in ("confine files", "budget", "trusted")]
    argv = [sys.executable, ROOT / "tests/hosts/verdict.py", *only, *STAND_IN]
    done = subprocess.run(argv, env=mac.env, text=True, capture_output=True)
    marks = [line.split()[0] for line in done.stdout.splitlines() if line[:2] in ("ok", "FA")]
    assert (done.returncode, marks) == (1, ["FAILED", "ok", "ok"]), done.stdout + done.stderr
    assert "wrote outside" in done.stdout and done.stdout.endswith("2 of 3 trials passed\n```\n")
