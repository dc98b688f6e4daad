"""The project as a newcomer meets it: the demo, a wheel, an install from git."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import PYTHON, ROOT

SOURCES = ["sandbox", "platform", "pyproject.toml", "README.md", "LICENSE"]


def call(*argv, **keywords):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_shows_the_control_leak_and_ours_not_and_a_wreck_undone():
    said = call(sys.executable, ROOT / "examples" / "demo.py")
    control, ours, undo, rewind = said.split("\n== ")[1:]
    assert control.strip().endswith("LEAKED")
    assert "exit code 124" in ours and ours.strip().endswith("0 in the second after it: gone")
    assert "after the run: empty" in undo and undo.endswith(": .env, app.py, notes.txt\n")
    assert "4 steps" in rewind and "step 3 is the first" in rewind and rewind.endswith("passes\n")


@pytest.fixture
def source(tmp_path):
    """A copy, as a build writes into its source folder."""
    (copy := tmp_path / "source").mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, copy)
    return copy


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(source, tmp_path, route):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if route == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (wanted,) = tmp_path.glob("*-py3-none-any.whl")
        packed = set(zipfile.ZipFile(wanted).namelist())
        for top in (source / "sandbox", source / "platform" / "sandbox_platform"):
            files = {str(path.relative_to(top.parent)) for path in top.rglob("*") if path.is_file()}
            assert files - packed == set()
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
            call(*git, *arguments)
        wanted = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    # Ready-made wheels only: a default install needs no compiler.
    call(*pip, "--python", python, "install", "--no-compile", "--only-binary", "psutil", wanted)
    shutil.rmtree(source)

    timed_out = [python.with_name("sandbox"), "run", "--timeout", "0.1", "sleep", "50"]
    assert subprocess.run(timed_out, cwd="/", capture_output=True).returncode == 124
    assert "doctor" in call(python, "-m", "sandbox", "--help", cwd="/")
    use = "import platform, sandbox; print(platform.system() and sandbox.run(['true']).outcome)"
    assert call(python, "-c", use, cwd="/") == "exited\n"


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "installer", [pytest.param("pipx install", marks=pytest.mark.slow), "uv tool install"]
)
def test_the_readmes_command_installs_it_for_a_python_that_refuses_pip(source, tmp_path, installer):
    assert f"{installer} ." in (ROOT / "README.md").read_text()
    places = {"PIPX_HOME": "pipx", "UV_TOOL_DIR": "uv", "PIPX_MAN_DIR": "man"}
    places |= {"PIPX_BIN_DIR": "bin", "UV_TOOL_BIN_DIR": "bin"}
    env = os.environ | {name: str(tmp_path / place) for name, place in places.items()}
    call(sys.executable, "-m", *installer.split(), "--python", PYTHON, ".", cwd=source, env=env)
    shutil.rmtree(source)
    assert call(tmp_path / "bin" / "sandbox", "run", "echo", "works", cwd="/") == "works\n"


def test_nothing_tells_the_user_to_install_the_strangers_package_of_our_name():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.*")]
    for path in [*pages, *ROOT.glob("sandbox/**/*.py"), *ROOT.glob("platform/**/*.py")]:
        text = path.read_text(errors="replace")
        assert not re.search(r"(pipx?|uv|tool) (install|add) ['\"]?sandbox\b", text), path


@pytest.mark.slow
def test_a_type_checker_understands_the_library(tmp_path):
    (tmp_path / "use.py").write_text(
        "import sandbox\n"
        "reveal_type(sandbox.run(['true'], text=True, timeout='1m').stdout)\n"
        "sandbox.run(['true'], timout=1)\n"
    )
    argv = [sys.executable, "-m", "mypy", "--config-file=", "--follow-imports=silent", "use.py"]
    env = {"MYPYPATH": f"{ROOT}:{ROOT / 'platform'}"}
    out = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert "str | None" in out
    assert "use.py:3: error" in out
