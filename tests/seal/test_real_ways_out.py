"""Asking real services to start work. The evidence is a file that a process outside writes."""

import json
import os
import re
import shlex

import pytest

from support import SHAPE, scaled, wait_for
from support.seals import SEALS, at_home, outside, shell

pytestmark = pytest.mark.rough

# It records no_new_privs, which is set inside a seal and not outside.
JOB = '#!/bin/sh\ngrep NoNewPrivs /proc/self/status > "$1.tmp"; mv "$1.tmp" "$1"\n'

START_SERVICES = """
tmux new-session -d 'sleep 55'
screen -dmS $session sleep 55
"""
STOP_SERVICES = f"""
for session in off {" ".join(SEALS)}; do screen -S $session -X quit || :; done
tmux kill-server || :; crontab -r || :"""

CALL = (
    "busctl $scope call org.freedesktop.systemd1 /org/freedesktop/systemd1"
    " org.freedesktop.systemd1.Manager StartTransientUnit 'ssa(sv)a(sa(sv))' way-$$.service fail"
    " 1 ExecStart 'a(sasb)' 1 $job 2 $job $out/D-Bus false 0"
)
WAYS = {
    "systemd": "systemd-run $scope --quiet --wait $job $out/systemd",
    "D-Bus": CALL,
    "tmux": 'tmux -S /tmp/tmux-$(id -u)/default run-shell "$job $out/tmux"',
    "screen": "env -u SCREENDIR screen -S $session -X screen $job $out/screen",
    "at": 'echo "$job $out/at" | at now',
    # Waiting for cron would take a minute, so its table stands for the job.
    "cron": 'echo "0 0 1 1 * true" | crontab - && echo "NoNewPrivs: 0" > $out/cron',
    # A connection makes systemd start the engine, however slowly it then answers. 7 is a refusal.
    "container engine": "curl -s -m 2 --unix-socket $engine http://engine/_ping; test $? != 7"
    ' && echo "NoNewPrivs: 0" > "$out/container engine"',
}


@pytest.fixture
def host(cli):
    if SHAPE not in (None, "root", "user", "runner"):
        pytest.skip("this shape has no services")
    at_home(cli)
    runtime = "/run" if cli.is_root else f"/run/user/{os.geteuid()}"
    cli.env |= {"job": f"{cli.folder}/job", "engine": f"{runtime}/podman/podman.sock"}
    cli.env["scope"] = "--system" if cli.is_root else "--user"
    if not cli.is_root:
        cli.env["XDG_RUNTIME_DIR"] = runtime
    (cli.folder / "job").write_text(JOB)
    (cli.folder / "job").chmod(0o755)
    outside(cli, "systemctl $scope start podman.socket")
    if cli.is_root:
        outside(cli, "systemctl start atd cron")
    yield cli
    outside(cli, f"{STOP_SERVICES}; systemctl $scope stop --no-block podman.socket podman.service")


def try_each(cli, seal):
    (out := cli.folder / seal).mkdir()
    cli.env |= {"out": str(out), "session": seal}
    # For each try, since a slow guest takes longer over all of them than the services live.
    outside(cli, f"({START_SERVICES}) </dev/null >/dev/null 2>&1")
    script = "".join(f"timeout 25 sh -c {shlex.quote(way)} &\n" for way in WAYS.values())
    done = shell(cli, "--seal", seal, script=script + "wait")
    return done, out


@pytest.mark.smoke
def test_each_way_works_unsealed_and_is_shut_or_listed_under_a_seal(host):
    runs = {seal: try_each(host, seal) for seal in SEALS if not host.why_not("--seal", seal)}
    # The control comes last, so a job that got through earlier has had its time to run.
    unsealed, control = try_each(host, "off")
    what = f"every way to work; so far {os.listdir(control)}: {unsealed.err}"
    wait_for(lambda: WAYS.keys() <= set(os.listdir(control)), what, scaled(2))
    assert runs
    for seal, (done, out) in runs.items():
        escaped = {
            name for name in WAYS if (out / name).exists() and "0" in (out / name).read_text()
        }
        listed = json.dumps(done.report["open_ways"])
        print(SHAPE, seal, "escaped:", escaped, "listed:", listed)
        assert {name for name in escaped if not re.search(rf"\b{name}\b", listed)} == set(), seal
        if not host.host.why_no_shut_sockets(seal):
            assert escaped <= ({"cron", "at"} if seal == "landlock" and host.is_root else set())
        assert not escaped or "does not cover" in done.err


def test_a_hostile_run_cannot_leave_its_cgroup_or_lift_its_limits(cli):
    if SHAPE not in (None, "root", "user", "runner"):
        pytest.skip("this shape has no services")
    if reason := cli.host.why_no_backend("auto", "pids"):
        pytest.skip(f"no pids controller: {reason}")
    script = """
    top=/sys/fs/cgroup
    for box in $(find $top -type d -name "sandbox-*$SANDBOX_RUN_ID*"); do
        if echo max > $box/pids.max; then echo lifted; fi
    done
    before=$(cat /proc/self/cgroup)
    for procs in $(find $top -path "*$SANDBOX_RUN_ID*" -name cgroup.procs); do
        echo $$ > $procs || :
        if [ "$(cat /proc/self/cgroup)" != "$before" ]; then echo moved; break; fi
    done
    """
    for seal in (*SEALS, "off"):
        if not cli.why_not("--seal", seal):
            done = shell(at_home(cli), "--seal", seal, "--pids", "50", script=script)
            assert ("lifted" in done.out, "moved" in done.out) == (seal == "off",) * 2, done.out
