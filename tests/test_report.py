"""`--report`: true to its schema, and out of the run's hands."""

import json
import re

import pytest

from support import PYTHON, ROOT, scaled
from support.grids import each_backend_and_seal
from support.schema import validate


@pytest.mark.parametrize(
    ("options", "command", "outcome"),
    [
        ([], ["true"], "exited"),
        ([], ["sh", "-c", "sleep 50 & kill $$"], "signalled"),
        (["--timeout", "0.2", "--name", "é"], ["sh", "-c", "sleep 50 & wait"], "timed_out"),
        (["--idle-timeout", "0.2"], ["sleep", "50"], "idle"),
        (["--done-when", "ok", "--grace", "0"], ["sh", "-c", "echo ok; sleep 50"], "done"),
        (["--max-output", "1K"], ["yes"], "limit"),
        ([], ["no-such-command-here"], "not_started"),
        (["--backend", "session", "--seal", "off", "--strict"], ["true"], "not_started"),
    ],
)
def test_real_reports_fit_the_schema(cli, options, command, outcome):
    done = cli.run(*options, command=command)
    validate(done.report)
    assert (done.report["outcome"], done.report["exit_code"]) == (outcome, done.returncode)


def test_the_manual_describes_every_field():
    schema = json.loads((ROOT / "docs" / "report.schema.json").read_text())
    described = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "report.md").read_text()))
    for part in (schema, *schema["$defs"].values()):
        bare = {name for name, field in part["properties"].items() if "description" not in field}
        assert bare <= described


@each_backend_and_seal
def test_usage_counts_orphans_and_leaves_unmeasured_figures_null(cli, backend):
    burn = "import time\nwhile time.process_time() < 0.2: pass"
    done = cli.run(command=["sh", "-c", '("$0" -c "$1" &) | cat', PYTHON, burn])
    usage = done.report["usage"]
    loses_orphans = backend == "session" and cli.seal != "namespaces"
    assert usage["cpu_s"] is None if loses_orphans else usage["cpu_s"] >= 0.19
    assert usage["peak_memory_bytes"] is None or usage["peak_memory_bytes"] > 0


def run_in(cli, folder, script):
    (folder / "out").mkdir()
    return cli("run", "--seal", "off", "--report", "out/r.json", "--", "sh", "-c", script)


def test_a_forged_report_is_replaced_and_a_planted_link_not_followed(cli, folder):
    (folder / "precious").write_text("mine")
    assert run_in(cli, folder, "ln -s ../precious out/r.json; exit 3").returncode == 3
    assert json.loads((folder / "out" / "r.json").read_text())["exit_code"] == 3
    assert (folder / "precious").read_text() == "mine"


def test_swapping_the_folder_does_not_redirect_the_report_or_go_unnoticed(cli, folder):
    done = run_in(cli, folder, "mv out real; mkdir out; echo forged >out/r.json")
    assert done.returncode == 125
    assert "do not trust" in done.err
    assert json.loads((folder / "real" / "r.json").read_text())["outcome"] == "exited"


@pytest.mark.parametrize("trick", ["mkdir out/r.json", "echo forged >out/r.json; chmod 500 out"])
def test_the_run_cannot_block_the_report(user_cli, folder, trick):
    user_cli.run(command=["mkdir", "out"])
    assert user_cli("run", "--report", "out/r.json", "sh", "-c", f"{trick}; exit 3").returncode == 3
    assert json.loads((folder / "out" / "r.json").read_text())["exit_code"] == 3


def test_a_report_that_cannot_be_written_fails_the_run(cli, folder):
    done = run_in(cli, folder, "rmdir out")
    assert done.returncode == 125
    assert "cannot write the report" in done.err


def test_an_earlier_report_is_gone_before_the_command_starts(cli, folder):
    (folder / "r.json").write_text('{"cleanup": {"verdict": "clean"}}')
    assert cli("run", "--report", "r.json", "--", "test", "!", "-e", "r.json").returncode == 0


def test_odd_bytes_stay_text_in_messages_and_reports(cli):
    name = b"\x1b[2J\xff\n::error::x ##[error]y"
    done = cli.run("--timeout", scaled(0.3), command=["sh", "-c", "sleep 50 & wait", name])
    assert all(line.isprintable() and line.startswith("sandbox: ") for line in done.said)
    assert "\\x1b[2J\\xff\\n" in done.err and "##[" not in done.err
    json.dumps(done.report, ensure_ascii=False).encode()  # fails on a lone surrogate
    assert done.report["command"][-1] == "\x1b[2J\\xff\n::error::x ##[error]y"
