"""--env and --clean-env."""

import pytest

from sandbox.policy import Policy, environment

SECRET = "hunter2-hunter2"


def variables(done):
    return dict(line.split("=", 1) for line in done.out.splitlines())


def test_a_clean_environment_has_the_base_and_what_was_named(cli):
    base = {"PATH": cli.env["PATH"], "HOME": "/nowhere", "LC_TIME": "C", "TERM": "dumb"}
    others = {"KEPT": "a=b", "TOKEN": SECRET, "SSH_AUTH_SOCK": "/a", "LD_LIBRARY_PATH": "/b"}
    named = ["--env", "KEPT", "--env", "UNSET", "--env", "SET=é x", "--env", "EMPTY="]
    inherited = base | others | {"SANDBOX_STATE_DIR": str(cli.state)}
    done = cli.run("--seal", "off", "--clean-env", *named, command=["env"], env=inherited)
    added = {"KEPT": "a=b", "SET": "é x", "EMPTY": "", "SANDBOX_RUN_ID": done.report["id"]}
    assert variables(done) == base | added


def test_the_last_word_on_a_name_counts_and_the_rest_keep_their_bytes():
    inherited = [b"A=1", b"A=2", b"RAW=\xff", b"odd", b"B=mine"]
    policy = Policy(env=["A=x", "A=y", "B=default", "B", "C=default", "C"])
    assert environment.build(policy, inherited) == [
        *(b"RAW=\xff", b"odd", b"A=y", b"B=mine", b"C=default")
    ]


@pytest.mark.parametrize(("name", "named"), [("PLAIN", True), ("SOME_API_KEY", False)])
def test_a_value_reaches_no_report_record_or_message(cli, name, named):
    script = f'(sleep 50; : {SECRET}) & test "${name}" = {SECRET}'
    options = ["--env", f"{name}={SECRET}"] if named else []
    done = cli.run(*options, command=["sh", "-c", script], env=cli.env | {"SOME_API_KEY": SECRET})
    assert done.returncode == 0
    assert done.report["cleanup"]["ended"]
    records = [path.read_text() for path in cli.state.rglob("*") if path.is_file()]
    assert records
    assert SECRET not in "".join([done.err, done.report_path.read_text(), *records])


def test_short_values_and_paths_do_not_garble_a_command_line():
    entries = [b"A=true", b"VENV=/usr/bin", b"KEYBOARD=english", b"B=/not/a/path"]
    assert environment.secrets(Policy(env=["A", "VENV", "B"]), entries) == {"/not/a/path": "B"}
