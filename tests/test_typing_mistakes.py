"""A mistyped command is answered with what was probably meant."""

import pytest


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["agnet", "claude"], "did you mean 'agent'?"),
        (["claude", "-p", "hello"], "`sandbox agent claude`"),
        (["redo"], "`sandbox undo --redo`"),
        (["agent", "claude -p hello"], "an argument of its own"),
    ],
)
def test_the_message_names_the_way_out(cli, words, told):
    done = cli(*words)
    assert done.returncode == 125 and told in done.err


def test_a_mistake_in_an_agents_options_leaves_no_earlier_report(cli):
    cli("run", "--report", "earlier.json", "true")
    assert (report := cli.folder / "earlier.json").exists()
    assert cli("agent", "--report", "earlier.json", "--timout", "1", "claude").returncode == 125
    assert not report.exists()
