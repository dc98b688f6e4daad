"""A confined run gets no hold on the host's programs through the links in its own /proc."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from support import LINUX
from support.grids import each_of

pytestmark = pytest.mark.skipif(not LINUX, reason="needs Linux")

ATTACK = "import os; os.chmod('/proc/self/exe', 0o777)"
OPEN = """
import sys, sandbox
with sandbox.Sandbox(write=".", seal=sys.argv[1], temporary_home=True) as box:
    box.run(["true"], check=True)
    try:
        box.run(["./script"])
    except sandbox.NotStartedError:
        pass
"""


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(params=["cli", "user_cli"])
def own(request, folder):
    """The `sandbox` command, on a copy of the interpreter that its user owns."""
    cli = request.getfixturevalue(request.param)
    ask = "import os, sys; print(os.path.realpath(sys.executable), sys.base_prefix, sep='\\n')"
    real, home = cli.python(ask).out.splitlines()
    ask = "import sandbox as s, sandbox_platform as p, click as c\n"
    paths = cli.python(ask + "print(*s.__path__, *p.__path__, *c.__path__)")
    (folder.parent / "bin").mkdir()
    cli.copy = Path(shutil.copy(real, folder.parent / "bin/python"))
    os.chown(cli.copy, cli.user.pw_uid if cli.user else -1, -1)
    cli.argv = [str(cli.copy), "-m", "sandbox"]
    cli.env["PYTHONHOME"] = home
    cli.env["PYTHONPATH"] = ":".join(map(os.path.dirname, paths.out.split()))
    (folder / "script").write_text(f"#!/proc/self/exe\n{ATTACK}\n")
    (folder / "script").chmod(0o755)
    return cli


@each_of("own")
@pytest.mark.parametrize("seal", ["namespaces", "landlock"])
def test_our_interpreter_cannot_be_changed(own, seal):
    if why := own.why_not("--seal", seal):
        pytest.skip(f"no {seal} seal: {why}")
    for command in (["/proc/self/exe", "-c", ATTACK], ["./script"]):
        done = own.run("--seal", seal, "--write", ".", "--temporary-home", command=command)
        assert done.returncode in (1, 126), done.err
        assert "could change" not in done.err
    done = own("-c", OPEN, seal, program=[own.copy])
    assert done.returncode == 0, done.err
    assert mode_of(own.copy) == 0o755
    assert own.run("--seal", seal, command=["./script"]).returncode == 0  # the control
    assert mode_of(own.copy) == 0o777


def test_no_descriptor_of_ours_leads_to_a_program(own, folder):
    if why := own.why_not("--seal", "namespaces"):
        pytest.skip(f"no namespaces seal: {why}")
    (folder / "ways").mkdir()
    for number in range(3, 64):
        (folder / f"ways/{number}").symlink_to(
            f"/proc/self/fd/{number}{'/..' * 20}{own.copy.parent}"
        )
    path = ":".join(f"ways/{number}" for number in range(3, 64))
    options = ["--seal", "namespaces", "--write", ".", "--env", f"PATH={path}"]
    assert own.run(*options, command=["python", "-c", ATTACK]).returncode == 127
    assert mode_of(own.copy) == 0o755
