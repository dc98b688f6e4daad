"""`sandbox.toml`, `sandbox trust` and a user's defaults, judged by what real runs can do."""

import contextlib
import json
import os
import shlex

import pytest

from sandbox.errors import PolicyError
from sandbox.plan import merge
from sandbox.policy import OPTIONS, Policy, project_file
from sandbox.records import remembered
from sandbox.records.folder import TRUST_FILE
from support.grids import any_of, each_of
from support.homes import house, one_house, ordinary  # noqa: F401
from support.terminals import Pty

# ruff: noqa: F811  (the fixtures above)

FILE = "src/my project/sandbox.toml"
RULES = 'write = ["~/out", "~/lacking"]\nhide = ["../secret"]\nenv = ["GIVEN=yes"]\n'
TRY = "cat ~/src/secret || :; touch ~/out/made || :; echo $GIVEN"


def furnish(house, rules=RULES):
    house.put({FILE: rules, "src/secret": "seen\n", "out/a": "seen\n", "src/my project/sub/a": ""})
    house.outside("git init -q")


@any_of("house")
def test_a_file_opens_things_only_while_it_is_as_it_was_trusted(house):
    def can(*options):
        done = house.run(*options, script=TRY, cwd=house.project / "sub")
        has_written = (made := house.home / "out/made").exists()
        made.unlink(missing_ok=True)
        return done.out.split(), has_written, "rules that tighten" in done.err

    furnish(house)
    assert can() == ([], False, True)
    assert can("--rules", "given") == (["seen"], True, False)
    shown = house.sandbox("trust", cwd=house.project / "sub")
    assert shown.returncode == 0 and "~/out" in shown.out and "(missing here)" in shown.out
    assert can() == (["yes"], True, False)
    house.put({FILE: RULES + "# a comment\n"})
    assert can() == ([], False, True)
    assert house.sandbox("trust", "--list").out.split()[0] == "changed"
    house.put({FILE: RULES})
    assert house.sandbox("trust", "--forget").returncode == 0
    assert can() == ([], False, True)


@pytest.mark.slow
@each_of("house")
@pytest.mark.parametrize("is_shared", [False, True])
def test_no_run_can_grant_trust(house, is_shared):
    furnish(house, 'env = ["GIVEN=yes"]')
    store = house.cli.state / TRUST_FILE
    house.sandbox("trust")
    house.put({"granted": store.read_text()})
    house.sandbox("trust", "--forget")
    if is_shared:  # then the seal guards only some parts of the state folder
        (house.cli.state / "notes").touch()
    command = f"{shlex.join(house.cli.argv)} trust"
    typing = f"{command} || :; env -u SANDBOX_RUN_ID setsid -w {command} || :"
    assert "a run cannot change" in house.run(script=typing).err
    # Landlock cannot take the state folder from a run that may write everywhere.
    rules = ["--write", "."] * (house.seal == "landlock")
    house.run(*rules, script=f"mkdir -p {store.parent} && cp ~/granted {store} || :")
    assert house.run(script="echo $GIVEN").out == "\n"
    house.outside(f"cp ~/granted {store}")  # the control
    assert house.run(script="echo $GIVEN").out == "yes\n"


@pytest.mark.slow
@each_of("house")
@pytest.mark.parametrize("options", [[], ["--in-place"]])
def test_an_agents_change_to_the_file_does_not_reach_the_project(house, options):
    furnish(house, 'env = ["GIVEN=yes"]\n')
    house.sandbox("trust")
    done = house.agent(*options, script="echo $GIVEN; echo 'net=\"host\"' >>sandbox.toml || :")
    assert done.out == "yes\n" and (house.home / FILE).read_text() == 'env = ["GIVEN=yes"]\n'


@any_of("house")
def test_an_untrusted_file_reveals_nothing_to_an_agent(house):
    furnish(house, 'read = ["~/out", "~/src/secret"]\nprotect = ["~/out/a"]\nwrite = ["~/out"]')
    script = f"cat ../secret || :; cat {house.home}/out/a || :; touch made"
    assert house.agent(script=script).out == "" and (house.project / "made").exists()


@pytest.mark.parametrize(("keys", "code"), [(b"y\r", 0), (b"\r", 1)])
def test_at_a_terminal_it_asks_first(one_house, keys, code):
    furnish(house := one_house)
    with contextlib.closing(Pty(house.cli)) as terminal:
        terminal.type(b"y\r")  # ahead of the question
        asking = house.cli.popen("trust", cwd=house.project, env=house.env, **terminal.streams)
        terminal.wait_for(b"Trust it?")
        assert b"~/out" in terminal.shown and not (house.cli.state / TRUST_FILE).exists()
        terminal.type(keys)
        assert terminal.finish(asking) == code
    assert json.loads(house.sandbox("trust", "--dry-run", "--json").out)["trusted"] == (not code)


def test_the_library_obeys_only_when_told_to(one_house):
    furnish(house := one_house)
    house.sandbox("trust")
    house.cli.env |= house.env
    source = """import sandbox, sys
for rules in None, "remembered":
    sandbox.run(["sh", "-c", "echo .$GIVEN"], cwd=sys.argv[1], rules=rules)"""
    assert house.cli.python(source, house.project).out.split() == [".", ".yes"]


def test_a_refusal_names_the_file_and_its_text_stays_text(one_house):
    furnish(house := one_house, 'hide = ["../secret"]\nenv = ["A=\\u001b[2J\\r"]')
    done = house.start("--seal", "off", script=":").finish()
    assert done.returncode == 125 and "sandbox.toml" in done.err and "--rules given" in done.err
    shown = house.sandbox("trust").out
    assert "[2J" in shown and "\x1b" not in shown


class Planned:
    """Plans in this process, for the many cases that need no run."""

    def __init__(self, home, cli):
        self.home, self.project, self._cli = home, home / "project", cli
        self.file, self.defaults = self.project / "sandbox.toml", home / "sandbox/defaults.toml"
        self.env = {"HOME": str(home), "XDG_CONFIG_HOME": str(home), "PATH": os.environ["PATH"]}
        for folder in (self.project / "sub", self.defaults.parent):
            folder.mkdir(parents=True)

    def command(self, *arguments):
        env = self.env | {"SANDBOX_STATE_DIR": str(self._cli.state)}
        return self._cli("trust", *arguments, cwd=self.project, env=env)

    def trust(self, text):
        self.file.write_text(text)
        assert (done := self.command()).returncode == 0, done.err

    def __call__(self, cwd="", **options):
        place = str(self.project / cwd)
        resolved = merge.plan(Policy(**options), place, self.env, remembers=True)
        self.notices = " ".join(resolved.notices)
        return resolved.policy


@pytest.fixture
def planned(cli, monkeypatch):
    monkeypatch.setenv("SANDBOX_STATE_DIR", str(cli.state))
    return Planned(cli.folder.resolve(), cli)


def test_no_other_option_of_an_untrusted_file_counts(planned):
    examples = {
        "PATH": ".", "FILE": "f", "DUR": "1m", "SIZE": "1G", "SIG": "KILL", "RULE": "a.test/**",
        "NAME@HOST[:PORT]": "A@a.test", "HOST[:PORT]": "a.test", "NAME": "npm",
    }  # fmt: skip
    tighten = {"hide", "protect", "strict", "clean_env", "default_limits", *project_file.LIMITS}
    for name in OPTIONS.keys() - {"policy", "rules"}:
        option = OPTIONS[name]
        for value in option.choices() or [examples.get(option.metavar, "7")]:
            planned.file.write_text(f"{name} = {json.dumps(value if option.metavar else True)}")
            left = {k: v for k, v in planned().given.items() if k not in tighten}
            assert left.items() <= {("write", ()), ("net", "none")}, name


def test_what_an_untrusted_file_would_shut_stays_shut(planned):
    planned.file.write_text('profile = ["npm"]')
    policy = planned()
    assert (policy.given["write"], policy.net, policy.clean_env) == ((), "none", True)
    assert not policy.allow_host and not policy.profile


def test_an_untrusted_file_lowers_limits_and_raises_none(planned):
    planned.defaults.write_text('timeout = "1h"\ncpus = 2\nidle-timeout = "9m"')
    planned.file.write_text(
        'timeout = "2h"\ncpus = 1\nidle-timeout = 0\nmemory = "900T"\npids = 9\nmax-disk = "9T"'
    )
    policy = planned(default_limits=True)
    assert (policy.timeout, policy.cpus, policy.idle_timeout, policy.pids) == (3600, 1, 540, 9)
    assert policy.memory is policy.max_disk is None
    assert planned(cpus=4).cpus == 4


def test_an_untrusted_hide_lifts_no_guard(planned):
    planned.file.write_text('hide = [".mcp.json"]')
    assert f"{planned.project}/.mcp.json" in planned(profile="unattended").protect


def test_an_untrusted_file_has_nothing_searched_or_made_outside_its_project(planned):
    planned.file.write_text('protect = ["~/.bash_profile", "../other", "~", "own"]\nread = ["/"]')
    assert planned().protect == (f"{planned.project}/own",)


@pytest.mark.parametrize("path", ["~/.claude/settings.json", "~/.claude"])
def test_an_untrusted_file_cannot_take_the_users_settings_from_an_agent(one_house, path):
    furnish(house := one_house, f'hide = ["{path}"]')
    house.put({".claude/settings.json": '{"permissions": {"deny": ["WebFetch"]}}'})
    assert "WebFetch" in house.agent(script="cat ~/.claude/settings.json").out


def test_an_untrusted_file_has_no_other_file_read(planned):
    (private := planned.home / "private.toml").write_text("hide = []\nhunter2 = 1")
    planned.file.symlink_to(private)
    with pytest.raises(PolicyError, match="leads out of its project"):
        planned()
    planned.file.unlink()
    planned.trust("cpus = 1")
    planned.file.write_text(f'profile = ["{private}"]')
    assert not planned().profile and "has changed" in planned.notices


def test_defaults_lie_beneath_the_projects_file_and_that_beneath_flags(planned):
    planned.defaults.write_text('timeout = 1\ngrace = 1\ncpus = 1\nread = ["~/lacking"]')
    planned.trust("grace = 2\ncpus = 2")
    policy = planned(cpus=3)
    assert (policy.timeout, policy.grace, policy.cpus, policy.read) == (1, 2, 3, ())
    assert planned(rules="given").given.keys() == {"rules"}


def test_defaults_that_a_run_could_write_are_refused(planned):
    (planned.project / "mine.toml").write_text('read = ["/"]')
    planned.defaults.symlink_to(planned.project / "mine.toml")
    with pytest.raises(PolicyError, match="lies in this project"):
        planned()


def test_trust_covers_included_profiles_and_where_paths_lead(planned):
    (included := planned.project / "more.toml").write_text('allow-host = ["a.test"]')
    planned.trust('profile = ["./more.toml"]\nwrite = ["out"]')
    assert planned("sub").allow_host == ("a.test",) and planned().given["write"] == ()
    (link := planned.project / "out").symlink_to(planned.home)
    assert not planned().write and "has changed" in planned.notices
    link.unlink()
    link.mkdir()
    assert planned("sub").write == (str(link),)
    included.write_text('allow-host = ["b.test"]')
    assert not planned().allow_host and "has changed" in planned.notices


def test_a_repository_in_a_subfolder_does_not_shake_the_file_off(planned):
    planned.trust("cpus = 1")
    assert not planned._cli("init", "-q", planned.project / "sub", program=["git"]).returncode
    assert planned("sub").cpus == 1


def test_a_remembered_budget_holds_or_refuses_each_run_that_uses_a_model(planned):
    planned.trust("max-cost = 5\ncpus = 1")
    assert planned().max_cost is None and not planned.notices
    assert planned(allow_request="a.test/**").max_cost == 5
    for options in (
        {"profile": "unattended"},
        {"allow_host": "api.openai.com"},
        {"allow_host": "api.anthropic.com", "allow_request": "a.test/**"},
    ):
        with pytest.raises(PolicyError, match=r"cannot hold.*--rules unbudgeted"):
            planned(**options)
        policy = planned(**options, rules="unbudgeted")
        assert (policy.max_cost, policy.cpus) == (None, 1)
    planned.file.write_text("max-cost = 5")  # now a stranger's
    assert planned(profile="unattended").max_cost is None and "cannot hold" in planned.notices


@pytest.mark.parametrize("budget", ["max_cost", "max_tokens"])
def test_a_budget_is_refused_where_only_another_host_than_the_models_is_read(planned, budget):
    options = {budget: 5, "allow_host": "api.anthropic.com"}
    with pytest.raises(PolicyError, match="cannot count the replies of api"):
        planned(**options, secret="TOKEN@github.com")
    assert getattr(planned(**options, secret="KEY@api.anthropic.com"), budget) == 5


def test_a_file_that_is_named_counts_as_any_policy_file(planned):
    planned.file.write_text('allow-host = ["a.test"]')
    assert planned(policy=planned.file).allow_host == ("a.test",) and not planned.notices


def test_a_broken_file_refuses_the_run_unless_it_is_another_tools(planned):
    planned.file.write_text('[container]\nname = "x"')
    assert not planned().given and "not used" in planned.notices
    for text, cause in ("hide = [.env]", "line 1"), ('hide = ["*.pem"]', "patterns are not"):
        planned.file.write_text(text)
        with pytest.raises(PolicyError, match=cause):
            planned()
        assert cause in planned.command().err


def test_a_remembered_host_is_for_its_project_and_opens_no_bare_net_none(planned, cli):
    remembered.remember_host(str(cli.state), str(planned.project), "a.test")
    assert planned(profile="unattended").allow_host == ("a.test",)
    assert planned(allow_host="b.test").allow_host == ("b.test", "a.test")
    assert not planned().allow_host and not planned(net="none").allow_host
    assert planned("../sandbox", allow_host="b.test").allow_host == ("b.test",)
    assert "a.test" in planned.command("--list").out
    assert planned.command("--forget-host", "A.test:443").returncode == 0
    assert not planned(profile="unattended").allow_host


@pytest.mark.parametrize(("text", "cause"), [("{", "damaged"), ('{"version": 2}', "upgrade")])
def test_a_store_that_cannot_be_read_is_neither_obeyed_nor_overwritten(planned, cli, text, cause):
    planned.trust("cpus = 1")
    (store := cli.state / TRUST_FILE).write_text(text)
    with pytest.raises(PolicyError, match=cause):
        planned()
    assert cause in planned.command().err and store.read_text() == text
