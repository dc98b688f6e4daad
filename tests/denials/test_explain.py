"""--explain tells what a run was refused, and a command that a rule hides says so."""

import shlex

import pytest

from support import LINUX, PYTHON
from support.grids import each_of
from support.host import SEALS
from support.seals import listen

one_seal = pytest.mark.parametrize("house", SEALS[-1:], indirect=True)
watching = pytest.mark.skipif(not LINUX, reason="needs Linux")

WORK = """
    try() { sh -ec "$1" 2>/dev/null >&2 && echo ok || echo no; }
    try 'cat ~/.ssh/id'
    try 'mkdir -p ~/.cache/tool/a'
    try 'cd ~/docs; echo >>"a b"'
    try 'echo >~/docs/new'
    try 'mv ~/.cache/other/x ~/.cache/other/y'
    try 'echo >file; cat file /etc/passwd >/dev/null; mkdir -p ~/docs; rm -f ~/docs/none; mktemp'
    try '! cat ~/.ssh/absent; ! (echo >/etc/passwd); ! (echo >~/absent/file)'
"""


@watching
def test_it_ends_with_the_refused_files_and_flags_that_open_them(house):
    rules = ["--write", ".", "--hide", "~/.ssh"]
    plain = house.run(*rules, script=WORK)
    done = house.run(*rules, "--explain", script=WORK)
    assert done.out.split() == plain.out.split() == ["no"] * 5 + ["ok"] * 2
    assert plain.report["refused"] is None
    refused, home = done.report["refused"], house.home
    assert [(each["access"], each["place"], each["count"]) for each in refused] == [
        ("write", f"{home}/.cache/other", 2),
        ("write", f"{home}/.cache/tool", 1),
        ("write", f"{home}/docs", 2),
        ("read", f"{home}/.ssh/id", 1),
    ]
    assert done.said[-1] == (
        f"sandbox: could not read {home}/.ssh/id, because of --hide {home}/.ssh; "
        f"to allow it: --read {home}/.ssh/id"
    )
    house.outside("; ".join(each["first"] or ":" for each in refused))
    flags = [word for each in refused for word in shlex.split(each["allow"])]
    again = house.run(*rules, "--explain", *flags, script=WORK)
    assert again.out.split() == ["ok"] * 7
    assert again.said == ["sandbox: no file rule refused the run anything"]


@watching
@one_seal
def test_it_names_the_paths_and_offers_nothing_for_caches_and_probes(house):
    house.put({"servers/tool.py": "", "servers/lib/__pycache__/old.pyc": ""})
    script = """set +e; exec 2>/dev/null; cat /.dockerenv /run/.containerenv; cd ~/servers
        mkdir __pycache__; touch lib/__pycache__/new.pyc ~/docs/a ~/docs/b; true"""
    lent = ["--read", "~/servers", "--read", "~/docs"]
    done = house.run("--private-home", "--explain", *lent, script=script)
    assert [each["place"] for each in done.report["refused"]] == [f"{house.home}/docs"]
    assert f"could not write 2 paths in {house.home}/docs (a, b)," in done.err


@watching
def test_it_tells_what_a_program_missed_in_a_private_home(house):
    script = "cat ~/.npmrc ~/.absent || :; test -d ~/.cache/new || mkdir -p ~/.cache/new"
    (entry,) = house.run("--private-home", "--explain", script=script).report["refused"]
    assert (entry["rule"], entry["allow"]) == ("the private home", f"--read {house.home}/.npmrc")
    assert house.run("--private-home", *entry["allow"].split(), script=script).out == "token"


@watching
def test_it_tells_what_a_program_missed_and_made_anew_also_in_the_next_run(house):
    script = "test -d ~/.cache/other || mkdir -p ~/.cache/other; ls ~/.cache/other"
    for _ in range(2):
        done = house.run("--private-home", "--explain", script=script)
        (entry,) = done.report["refused"]
        assert (done.out, entry["allow"]) == ("", f"--read {house.home}/.cache/other")
    assert house.run("--private-home", *entry["allow"].split(), script=script).out == "x\n"


@watching
def test_it_names_what_a_world_leaves_out_and_the_flags_lend_it(house):
    top = house.home.parent
    house.put({"../disk/data/set": "", "../shortcut": "-> store", "../store/tool": ""})
    house.put({"../settings/tool/rc": ""})
    house.env["XDG_CONFIG_HOME"] = f"{top}/settings"
    connect = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
    tries = [f"cat {top}/disk/data/set", f"cat {top}/shortcut/tool"]
    tries += [f"{PYTHON} -Ic '{connect}' {name}" for name in (top / "far", "near")]
    script = "".join(f"{each} 2>/dev/null && echo ok || echo no\n" for each in tries)
    script += 'cat "$XDG_CONFIG_HOME/tool/rc" 2>/dev/null || :'
    with listen(top / "far"), listen(house.project / "near"):
        done = house.run("--private-home", "--explain", script=script)
        assert done.out.split() == ["no"] * 4
        refused = done.report["refused"]
        assert f"{top}/settings/tool/rc" in [path for each in refused for path in each["paths"]]
        assert f"could not connect to {top}/far" in done.err
        flags = [word for each in refused for word in shlex.split(each["allow"])]
        assert house.run("--private-home", *flags, script=script).out.split() == ["ok"] * 4


@watching
@one_seal
def test_a_name_that_the_run_chose_stays_text(house):
    script = r"""touch "$HOME/docs/$(printf '\033[2J\377\n::error::')" 2>/dev/null || :"""
    done = house.run("--write", ".", "--explain", script=script)
    (line,) = done.said
    assert r"docs/\x1b[2J\xff\n::error::" in line


@watching
@one_seal
def test_an_open_sandbox_tells_in_its_own_result(house):
    source = f"""if True:
        import os, sandbox
        os.chdir({str(house.project)!r})
        rules = dict(write=".", hide={str(house.home / ".ssh")!r}, seal={house.seal!r})
        with sandbox.Sandbox(explain=True, **rules) as box:
            box.run(["cat", {str(house.home / ".ssh/id")!r}])
        print([each["place"] for each in box.result.refused])"""
    done = house.cli.python(source)
    assert done.out == f"{[str(house.home / '.ssh/id')]}\n", done.err


def test_it_is_refused_where_nothing_can_watch(cli):
    done = cli.run("--explain", "--seal", "off", command=["touch", "ran"])
    assert done.returncode == 125
    assert "--explain" in done.err
    assert not (cli.folder / "ran").exists()


@one_seal
def test_a_failure_under_a_profile_gets_a_hint(house):
    done = house.start("--profile", "workspace", script=f"cat {house.home}/.npmrc 2>&-").finish()
    (hint,) = done.said
    assert hint.startswith("sandbox: hint: if it was refused a file")
    assert "--explain" in hint


@each_of("house")
@pytest.mark.parametrize("name", ["tool", "linked", "scripted"])
def test_a_command_that_a_rule_hides_says_so_and_the_flag_works(house, name):
    tool = house.home / "secret/tool"
    programs = {"secret/tool": "#!/bin/sh\necho ran\n", "bin/scripted": f"#!{tool}\n"}
    house.put(programs | {"bin/linked": f"-> {tool}"})
    env = house.env | {"PATH": f"{house.home}/secret:{house.home}/bin:/usr/bin:/bin"}
    options = ["--seal", house.seal, "--write", ".", "--hide", "~/secret"]

    def run(*more):
        return house.cli.run(*options, *more, command=[name], cwd=house.project, env=env)

    done = run()
    assert done.returncode in (126, 127)
    reason, _, flag = done.report["reason"].partition("; to allow it: ")
    assert reason.endswith(f"is hidden by --hide {house.home}/secret")
    assert run(*shlex.split(flag)).out == "ran\n"


@one_seal
def test_in_an_open_sandbox_the_hidden_folder_of_path_is_named(house):
    house.put({"secret/tool": "#!/bin/sh\n"})
    house.env["PATH"] += f":{house.home}/secret"
    options = ["--seal", house.seal, "--timeout", 50, "--write", ".", "--hide", "~/secret"]
    run = house.sandbox("open", *options).out.strip()
    try:
        done = house.sandbox("exec", run, "tool")
    finally:
        house.sandbox("kill", run)
    assert f"{house.home}/secret, which is on PATH, is hidden by --hide" in done.err
