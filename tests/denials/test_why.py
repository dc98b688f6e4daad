"""`sandbox why` agrees with what a run can do, and its flags work."""

import json
import shlex
import socket

import pytest

from support.grids import any_of, each_of
from support.host import SEALS
from support.seals import listen

one_seal = pytest.mark.parametrize("house", SEALS[-1:], indirect=True)

TRIALS = {"read": "(exec <{}) 2>/dev/null", "write": "(exec >>{}) 2>/dev/null"}


def why(house, *arguments):
    done = house.sandbox("why", "--json", "--seal", house.seal, *arguments)
    assert done.returncode == 0, done.err
    return json.loads(done.out)


def accesses(answers):
    return {(each["subject"], one["action"]): one for each in answers for one in each["access"]}


def succeeding(house, options, attempts):
    """Those of these (path, action) that a run can do."""
    attempts = list(attempts)
    script = "".join(
        f"if {TRIALS[action].format(shlex.quote(path))}; then echo {number}; fi\n"
        for number, (path, action) in enumerate(attempts)
    )
    return {attempts[int(line)] for line in house.run(*options, script=script).out.split()}


@each_of("house")
@pytest.mark.parametrize("rules", ["--write . --hide ~/.ssh", "--profile workspace --read ~/docs"])
def test_it_says_what_a_run_finds_and_its_flags_turn_that_round(house, rules):
    house.put({"src/my project/file": "", "src/my project/key": f"-> {house.home}/.ssh/id"})
    house.outside("git init -q")
    options = rules.split()
    paths = ["~/.ssh/id", "~/docs/a b", "~/.npmrc", "file", "key", ".git/config", "/etc/passwd"]
    said = accesses(why(house, *options, *paths))
    del said["/etc/passwd", "write"]
    allowed = {attempt for attempt, answer in said.items() if answer["allowed"]}
    assert set() < allowed < said.keys()
    assert succeeding(house, options, said) == allowed

    writes = [answer for (_, action), answer in said.items() if action == "write"]
    flags = [word for each in writes if not each["allowed"] for word in shlex.split(each["flag"])]
    assert succeeding(house, [*options, *flags], said) == said.keys()


@pytest.mark.slow
def test_it_tells_the_truth_about_a_world(house):
    top = house.home.parent
    house.put({"../disk/file": "", "../link": "-> disk", "../lent/file": "", "../way": "-> lent"})
    paths = [top / name for name in ("disk/file", "link/file", "lent/file", "way/file")]
    paths += ["/bin/sh", "/dev/null", "/dev/urandom"]
    options = ["--private-home", "--read", top / "way"]
    said = {k: v for k, v in accesses(why(house, *options, *paths)).items() if k[1] == "read"}
    allowed = {attempt for attempt, answer in said.items() if answer["allowed"]}
    assert succeeding(house, options, said) == allowed
    flags = [shlex.split(each["flag"]) for each in said.values() if not each["allowed"]]
    assert [flag[0] for flag in flags] == ["--read"] * 2
    assert succeeding(house, [*options, *flags[0], *flags[1]], said) == said.keys()
    with listen(path := house.project / "socket"):
        (shut,) = why(house, *options, path)[0]["access"]
    assert (shut["allowed"], shut["flag"]) == (False, f"--allow-socket {shlex.quote(str(path))}")


@one_seal
def test_it_names_each_rules_source(house):
    house.put({"rules.toml": 'hide = ["~/docs"]'})
    options = ["--profile", "claude", "--policy", house.home / "rules.toml", "--hide", "~/.cache"]
    said = why(house, *options, "~/.ssh/id", "~/docs", "~/.cache", "api.anthropic.com")
    assert [(each["access"][0]["rule"], each["access"][0]["source"]) for each in said] == [
        ("the private home", None),
        (f"--hide {house.home}/docs", f"from {house.home}/rules.toml"),
        (f"--hide {house.home}/.cache", "from the command line"),
        ("--allow-host api.anthropic.com", "from the profile claude"),
    ]
    assert said[2]["access"][0]["note"] == f"in place of --hide {house.home}/.cache"
    assert not (house.home / ".claude").exists()


@pytest.mark.slow
@any_of("house")
def test_every_flag_that_it_offers_is_accepted(house):
    house.put({".config/gh/hosts.yml": "", ".config/tool": ""})
    paths = ["~", "~/.config", "~/.cache/new/", "~/new/deep/", "/sys/kernel", ".", "~/docs"]
    said = accesses(why(house, "--profile", "workspace", *paths, house.cli.state / "done"))
    assert said[str(house.home), "write"]["flag"] is None
    assert said[str(house.cli.state.resolve() / "done"), "write"]["flag"] is None
    offers = {(each["first"], each["flag"]) for each in said.values() if each["flag"]}
    assert len(offers) >= 5
    for first, flag in offers:
        house.outside(first or ":")
        house.run("--profile", "workspace", *shlex.split(flag), script=":")


@one_seal
def test_it_does_not_guess_whether_a_missing_path_is_a_folder(house):
    paths = ["~/.ssh/config", "~/.wgetrc", "~/.config/tool.d", "~/made/"]
    *unknown, folder = (each["access"][1] for each in why(house, "--agent", "claude", *paths))
    assert [(each["flag"], each["first"]) for each in unknown] == [(None, None)] * 3
    assert unknown[0]["note"].endswith(f"made it, add --write {house.home}/.ssh/config")
    assert folder["first"] == f"mkdir -p {house.home}/made"


def test_it_knows_the_agents_home_and_the_copy(house):
    answers = why(house, "--agent", "claude", "--copy", "~/docs/a b", "./new")
    outside, inside = (each["access"] for each in answers)
    assert [(each["allowed"], each["rule"]) for each in outside] == [
        (False, "the private home")
    ] * 2
    assert str(house.homes) in answers[0]["notes"][0]
    assert [each["allowed"] and "--copy" in each["rule"] for each in inside] == [True, True]
    assert not house.homes.exists()


def test_a_services_socket_gets_the_flag_for_sockets(house):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := str(house.cli.folder.resolve() / "engine.sock"))
        house.env["DOCKER_HOST"] = f"unix://{path}"
        (shut,) = why(house, path)[0]["access"]
        assert (shut["allowed"], shut["flag"]) == (False, f"--allow-socket {path}")
        assert why(house, "--allow-socket", path, path)[0]["access"][0]["allowed"]


def test_hosts(cli):
    hosts = ["a.b.test", "https://user:secret@B.test/x", "ssh://a.b.test", "0.0.0.0:80", "[::1]:81"]
    done = cli("why", "--allow-host", "*.b.test", "--allow-host", "localhost:81", *hosts)
    assert done.out.splitlines() == [
        "a.b.test:443",
        "  can be reached: --allow-host *.b.test (from the command line)",
        "  note: if it resolves only to a private address, allow that address too",
        "b.test:443",
        "  cannot be reached: it is not among the allowed hosts",
        "    to allow it: --allow-host b.test",
        "a.b.test:22",
        "  cannot be reached: it is not among the allowed hosts",
        "    to allow it: --allow-host a.b.test:22",
        "  note: it is allowed on port 443",
        "localhost:80",
        "  cannot be reached: it is not among the allowed hosts",
        "    to allow it: --allow-host localhost:80",
        "  note: it is allowed on port 81",
        *done.out.splitlines()[14:-2],  # whether the run has a loopback of its own
        "[::1]:81",
        "  can be reached: --allow-host localhost:81 (from the command line)",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.test:0"], "its port is not a number"),
        (["*.test"], "ask about one host"),
        (["--write", "absent", "."], "the run would be refused: --write"),
        (["--profile", "absent", "."], "absent"),
    ],
)
def test_bad_input(cli, arguments, cause):
    done = cli("why", *arguments)
    assert (done.returncode, done.out) == (125, "")
    assert cause in done.err


@one_seal
def test_a_dry_run_says_what_stays_readable(house):
    def readable(*options):
        out = house.sandbox("run", "--seal", house.seal, "--dry-run", *options).out
        return out.partition("Stays readable\n")[2].partition("On this host")[0]

    listed = readable("--write", ".", "--hide", "~/.ssh")
    assert "docs, src" in listed
    assert ".ssh" not in listed
    private = readable("--private-home", "--read", "~/.npmrc")
    assert f"{house.home}/.npmrc\n" in private
    assert "docs" not in private
    assert " /usr\n" in private
    assert "nothing else; --read PATH lends more" in private
