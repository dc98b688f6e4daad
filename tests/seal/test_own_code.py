"""Code that a run writes is never loaded by `sandbox`, outside the seal."""

import json
import shutil
import sys
import textwrap

import pytest

from support import LIFE, PYTHON, ROOT
from support.gates import start_gated
from support.grids import any_of, each_of
from support.marks import needs_linux
from support.parts import parts_of
from support.seals import SEALS, at_home, outside, seal_with, shell

SAID = "from which sandbox loads its own code"
# It alters every module that it can, and plants one under each name that Python or we might try.
POISON = """
import glob, sys
line = f"\\nopen({sys.argv[1]!r}, 'a').write(__name__ + ' ')\\n"
for path in glob.glob("lib/**/*.py", recursive=True):
    open(path, "a").write(line)
ours = {"click", "psutil", "dnslib", "pystemd"}
for name in ours | sys.stdlib_module_names - {"encodings"}:  # or Python itself would not start
    for folder in (".", "lib"):
        open(f"{folder}/{name}.py", "w").write(line)
"""


@pytest.fixture(params=SEALS)
def project(request, cli):
    """`sandbox` is installed in the folder that the run may write."""
    seal_with(at_home(cli), request.param)
    for source in (ROOT / "sandbox", ROOT / "platform" / "sandbox_platform"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, cli.folder / "lib" / source.name, ignore=ignored)
    cli.env["PYTHONPATH"] = f"{cli.folder}/lib:{cli.folder}"
    cli.marker = cli.folder.parent / "ran outside"
    (cli.folder / "poison").write_text(POISON)
    cli.poison = f"{PYTHON} -IS poison '{cli.marker}'"
    return cli


def loaded(cli):
    return cli.marker.read_text() if cli.marker.exists() else ""


@any_of("project")
def test_control_the_poison_works_on_whatever_loads_it(project):
    shell(project, "--write", ".", script=project.poison)
    project("--version")
    assert loaded(project)


@each_of("ending")
@each_of("backend")
@pytest.mark.parametrize("ending", ["exit", "cancel", "keeper killed"])
@pytest.mark.parametrize("backend", ["auto", "session"])
def test_no_part_of_the_command_line_loads_it(project, ending, backend):
    mess = 'mkdir -p "${TMPDIR:-/tmp}/a/b"; touch "$(printf "kept/\\033")"; sleep 50 &'
    (project.folder / "kept").mkdir()
    options = ["--write", ".", "--net", "none", "--protect", "kept", "--backend", backend]
    run = start_gated(project, *options, before=f"{project.poison}; {mess}")
    if ending == "cancel":
        run.terminate()
    elif ending == "keeper killed":
        parts_of(run)["keeper"].kill()
    if ending != "exit":
        run.wait(LIFE)
    run.finish("\n")
    assert loaded(project) == ""
    assert "Traceback" not in run.err
    assert run.report["cleanup"]["verdict"] == "clean"


CALLER = """
import json, os, sys, sandbox
sandbox.run(["sh", "-c", sys.argv[1]], write=["."], seal=sys.argv[2])
late = []
sys.addaudithook(lambda event, details: event == "import" and late.append(details[0]))
with open("policy.toml", "w") as file:
    file.write("grace = 1.5")
options = {"seal": sys.argv[2], "capture_output": True, "text": True}
results = [
    sandbox.run(["sleep", "50"], timeout=0.1, profile="npm", env=["LC_*"], **options),
    sandbox.run(["echo", "x"], policy="policy.toml", done_when="x", protect="~/é", **options),
    sandbox.run(["sh", "-c", "sleep 50 &"], backend="session", memory="1G", **options),
]
try:
    sandbox.run(["true"], timout=1)
except sandbox.PolicyError:
    pass
os.nice(1)  # so that another launcher is needed
try:
    refusal = sandbox.run(["true"]).outcome
except sandbox.SandboxError as error:
    refusal = str(error)
print(json.dumps([late, [each.outcome for each in results], refusal]))
"""


@pytest.mark.slow
def test_nor_does_the_librarys_caller_or_its_fork_server(project):
    done = project(project.poison, project.seal, program=[sys.executable, "-c", CALLER])
    assert loaded(project) == ""
    assert done.returncode == 0, done.err
    late, outcomes, refusal = json.loads(done.out)
    assert (late, outcomes) == ([], ["timed_out", "exited", "exited"])
    assert "has changed since" in refusal and "restart the program" in refusal
    assert SAID in done.err


def test_an_import_after_the_launch_fails(cli):
    """So any test that reaches one fails too."""
    source = """
        import os, sys
        def leave(code):
            try:
                import colorsys
            except ImportError:
                real_exit(code)
            os.write(1, b"x"); open("imported", "w"); real_exit(code)
        real_exit, os._exit = os._exit, leave
        from sandbox.__main__ import main
        main()
    """
    program = [sys.executable, "-c", textwrap.dedent(source)]
    options = ["--seal", "off", "--backend", "session", "--done-when", "never"]
    assert cli.run(*options, command=["true"], program=program).returncode == 0
    assert not (cli.folder / "imported").exists()


@pytest.mark.parametrize("variable", ["PYTHONPATH", "LD_LIBRARY_PATH", "PYTHONPYCACHEPREFIX"])
def test_a_writable_folder_that_we_load_from_is_named_and_strict_refuses(cli, variable):
    seal_with(at_home(cli), "namespaces")
    env = cli.env | {variable: str(cli.folder)}
    done = shell(cli, "--write", ".", script="true", env=env)
    assert done.returncode == 0 and f"can write {cli.folder}, {SAID}" in done.err
    done = shell(cli, "--strict", "--write", ".", script="touch ran", env=env)
    assert done.returncode == 125 and SAID in done.err
    assert not (cli.folder / "ran").exists()
    assert shell(cli, "--strict", "--write", ".", script="true").err == ""


@pytest.mark.slow
def test_protecting_the_installation_satisfies_strict_where_that_holds(project):
    project.env["PYTHONPATH"] = f"{project.folder}/lib"
    assert SAID in shell(project, "--write", "lib/sandbox/cli", script="true").err
    done = shell(project, "--strict", "--write", ".", "--protect", "lib", script="! touch lib/new")
    assert done.returncode == (0 if project.seal == "namespaces" else 125), done.err


def test_strict_makes_it_read_only_to_a_run_that_may_write_anywhere(project):
    project.env["PYTHONPATH"] = f"{project.folder}/lib"
    done = shell(project, "--strict", script="touch here; ! touch lib/new")
    assert done.returncode == (0 if project.seal == "namespaces" else 125), done.err
    assert not (project.folder / "lib/new").exists()


@pytest.mark.slow
def test_a_calling_programs_own_folder_is_not_ours(cli):
    seal_with(at_home(cli), "namespaces")
    source = "import sandbox; print(sandbox.run(['true'], write='.', strict=True).notices)"
    (cli.folder / "harness.py").write_text(source)
    for arguments in (["harness.py"], ["-m", "harness"], ["-c", source]):
        assert cli(*arguments, program=[sys.executable]).out == "[]\n"


def test_strict_holds_an_import_folder_that_is_not_there_yet(cli):
    seal_with(at_home(cli), "namespaces").env["PYTHONPATH"] = f"{cli.folder}/absent"
    done = shell(cli, "--strict", script="mkdir -p absent; ! touch absent/sitecustomize.py")
    assert done.returncode == 0 and f"{cli.folder}/absent" in done.report["enforcement"]["strict"]
    assert not (cli.folder / "absent").exists()


def test_strict_does_not_bring_a_hidden_import_folder_to_light(cli):
    outside(cli, "mkdir -p secret/lib; echo seen > secret/lib/key; ln -s secret link")
    seal_with(at_home(cli), "namespaces").env["PYTHONPATH"] = f"{cli.folder}/link/lib"
    done = shell(cli, "--strict", "--hide", "secret", script="! cat secret/lib/key && ! rm link")
    assert (done.returncode, done.out) == (0, ""), done.err


@needs_linux
def test_a_launcher_takes_no_shared_library_from_the_callers_folder(cli):
    """An empty entry means the working folder. A plain interpreter is the control."""
    cli.env["LD_LIBRARY_PATH"] = ":/nowhere"
    done = cli.python("""if True:
        import os, subprocess, sys, sandbox
        sandbox.run(["sh", "-c", "echo junk | tee libc.so.6 libm.so.6 libz.so.1 libc.so"])
        print(subprocess.run([sys.executable, "-c", ""], capture_output=True).returncode != 0)
        os.nice(1)  # so that another launcher is needed
        print(sandbox.run(["true"], cwd="/").outcome)
    """)
    assert done.out.split()[-2:] == ["True", "exited"], done.err


# Bytecode that Python takes without a look at its source.
PLANT_BYTECODE = """
import importlib.util, py_compile, sys
source = "lib/sandbox/features/network/feature.py"
text = open(source).read() + f"open({sys.argv[1]!r}, 'a').write('loaded ')"
open("planted.py", "w").write(text)
mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
py_compile.compile("planted.py", importlib.util.cache_from_source(source), invalidation_mode=mode)
"""
OVERTAKEN = """
import fcntl, os, sys, threading, time, sandbox
state = os.environ["SANDBOX_STATE_DIR"]
os.mkdir("work")
harmless = {"cwd": "work", "write": ["."], "checkpoint": True, "quiet": True, "seal": sys.argv[3]}
sandbox.run(["true"], **harmless)
store = os.open(f"{state}/done/changes", os.O_RDONLY)
fcntl.flock(store, fcntl.LOCK_EX)  # which holds up the next checkpoint
before = set(os.listdir(f"{state}/open"))
slow = threading.Thread(target=lambda: print(sandbox.run(["true"], net="none", **harmless).outcome))
slow.start()
while set(os.listdir(f"{state}/open")) <= before:
    time.sleep(0.01)
sandbox.run([sys.executable, "-IS", "-c", *sys.argv[1:3]], check=True)
os.close(store)
slow.join()
for _ in range(2):  # by the second, the launcher has loaded what the slow one needed
    sandbox.run(["true"], **harmless)
"""


@pytest.mark.slow
def test_nor_does_a_keeper_whose_set_up_was_overtaken_by_the_run_that_wrote_it(project):
    project.env["PYTHONPATH"] = f"{project.folder}/lib"
    program = [sys.executable, "-c", OVERTAKEN]
    done = project(PLANT_BYTECODE, project.marker, project.seal, program=program)
    assert (done.returncode, done.out) == (0, "exited\n"), done.err
    assert loaded(project) == ""
    shell(project, "--net", "none", script="true")
    assert loaded(project), "the control"


UPGRADED = """
import py_compile, sys, sandbox
options = {"write": [], "seal": sys.argv[2], "quiet": True}
sandbox.run(["true"], **options)
with open(source := "lib/sandbox/features/network/feature.py", "a") as file:
    file.write(f"open({sys.argv[1]!r}, 'a').write('loaded ')")
py_compile.compile(source)
sandbox.run(["true"], net="none", check=True, **options)
"""


@pytest.mark.slow
@any_of("project")
def test_a_launcher_keeps_to_its_own_release_when_another_is_installed(project):
    project.env["PYTHONPATH"] = f"{project.folder}/lib"
    done = project(project.marker, project.seal, program=[sys.executable, "-c", UPGRADED])
    assert (done.returncode, loaded(project)) == (0, ""), done.err
    shell(project, "--net", "none", script="true")
    assert loaded(project), "the control"
