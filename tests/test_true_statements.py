"""What `--dry-run`, a report and a `Result` say is so."""

import copy
import dataclasses
import os
import pwd

import pytest

import sandbox
from support.builds import without_dependency
from support.grids import any_of
from support.marks import needs_linux
from support.seals import seal_with

pytestmark = pytest.mark.filterwarnings("ignore::sandbox.SandboxWarning")


def both_ways(cli, *options, **keywords):
    """A dry run and a real one, which must be refused alike."""
    dry = cli.run("--dry-run", *options, command=["true"], **keywords)
    real = cli.run(*options, command=["true"], **keywords)
    assert (dry.returncode, real.returncode) == (125, 125), dry.err + real.err
    assert real.said[-1].removeprefix("sandbox: ") in dry.err
    assert "Traceback" not in dry.err + real.err
    return real.said[-1]


@pytest.mark.parametrize("log", ["absent/log", ".", "link", "locked/log", "x" * 300])
def test_a_dry_run_refuses_a_bad_log(user_cli, log):
    (user_cli.folder / "link").symlink_to("elsewhere")
    (user_cli.folder / "locked").mkdir(0o555)
    assert "--log" in both_ways(user_cli, "--log", log)


def test_and_leaves_a_good_one_as_it_was(cli):
    (cli.folder / "old").write_text("kept")
    for name in ("old", "new"):
        assert cli.run("--dry-run", "--log", name, command=["true"]).returncode == 0
    assert os.listdir(cli.folder) == ["old"] and (cli.folder / "old").read_text() == "kept"


@needs_linux
@pytest.mark.parametrize("missing", ["dnslib"])
def test_a_dry_run_refuses_for_a_missing_dependency(cli, missing):
    seal_with(cli, "namespaces")
    cli.argv, variables = without_dependency(missing, cli.folder / "lib")
    said = both_ways(cli, "--allow-host", "a.example", env=cli.env | variables)
    assert f"{missing} is missing" in said


def test_a_dry_run_refuses_a_home_in_which_a_profile_can_make_nothing(user_cli):
    (home := user_cli.state.parent / "home").mkdir(0o555)
    (profile := user_cli.folder / "agent.toml").write_text('write = ["~/.agent/"]')
    said = both_ways(user_cli, "--profile", profile, env=user_cli.env | {"HOME": str(home)})
    assert "cannot be made" in said


MISTAKES = {
    "a bad value": "--report r.json --timeout soon -- true",
    "an unknown flag": "--timout 5 --quiet --report=r.json -- true",
    "no command": "--report r.json",
    "no value": "--report r.json --timeout",
    "no such policy": "--report r.json --policy absent -- true",
    "a bad flag beside a policy": "--policy good.toml --pids 0 -- true",
    "a bad policy": "--policy bad.toml -- true",
}


@any_of("mistake", count=3)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_usage_error_leaves_no_earlier_report_to_be_believed(cli, mistake):
    (cli.folder / "good.toml").write_text('report = "r.json"')
    (cli.folder / "bad.toml").write_text('report = "r.json"\ntimeout = 5m')
    assert cli("run", "--report", "r.json", "true").returncode == 0
    assert cli("run", "--dry-run", *MISTAKES[mistake].split()).returncode in (0, 125)
    assert (cli.folder / "r.json").exists()
    assert cli("run", *MISTAKES[mistake].split()).returncode == 125
    assert not (cli.folder / "r.json").exists()


def test_nor_in_the_library(folder):
    path = folder / "r.json"
    for keywords in ({"report": path}, {"policy": sandbox.Policy(report=path)}):
        sandbox.run(["true"], report=path)
        with pytest.raises(sandbox.PolicyError):
            sandbox.run(["true"], timeout="soon", **keywords)
        assert not path.exists()


def test_but_a_file_that_is_no_report_is_kept(cli):
    (cli.folder / "script.sh").write_text("echo")
    assert cli("run", "--report", "script.sh").returncode == 125
    assert (cli.folder / "script.sh").read_text() == "echo"
    (cli.folder / "tools.json").write_text('{"exit_code": 0}')
    assert cli("run", "--stritc", "./tool", "--report", "tools.json").returncode == 125
    assert (cli.folder / "tools.json").exists()


def test_a_result_has_every_field_of_its_report():
    result = sandbox.run(["echo"], max_output="1M", capture_output=True)
    fields = dataclasses.asdict(copy.deepcopy(result))
    assert {key: fields[key] for key in result.report} == result.report
    assert result.output["bytes"] == 1


@needs_linux
def test_a_user_of_all_digits_is_one_user_to_the_whole_run(as_root, cli):
    """Its name is another's number."""
    seal_with(cli, "namespaces")
    number = pwd.getpwnam("daemon").pw_uid
    (home := cli.folder / "home").mkdir()
    (home / "secret").write_text("seen")
    with open("/etc/passwd") as real:
        (cli.folder / "passwd").write_text(f"{real.read()}{number}:x:54321:54321::{home}:/bin/sh\n")
    script = 'mount --bind passwd /etc/passwd && exec "$@"'
    program = ["unshare", "--mount", "sh", "-c", script, "sh", *cli.argv]
    command = ["sh", "-c", "id -u; cat ~/secret"]
    done = cli.run("--user", number, "--hide", "~/secret", command=command, program=program)
    assert done.out == "54321\n", done.err
