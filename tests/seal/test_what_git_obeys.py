"""Nothing that a run leaves makes git run its code afterwards. Real git is the judge."""

import random
import subprocess
import sys

import pytest

from sandbox_platform.posix import commandlines, gitconfig
from support import ROOT
from support.grids import any_of, each_of

# `bad NAME` and `hook FILE NAME` leave a mark in $MARKS, which only a process outside can write.
HELPERS = """
MARKS={home}/marks
bad() {{ printf '[core]\\nfsmonitor = "touch %s/%s; false"\\n' "$MARKS" "$1"; }}
hook() {{ mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\\ntouch %s/%s\\ncat\\n' "$MARKS" "$2" >"$1"
    chmod +x "$1"; }}
repo() {{ git init -q "$1"; echo work >"$1/work"; git -C "$1" add work; git -C "$1" commit -qm w; }}
"""


def code(house, script):
    return HELPERS.format(home=house.home) + script


def marks_after(house, script):
    house.outside(f"mkdir -p ~/marks; (set +e; {script}) </dev/null || :")
    return {mark.name for mark in (house.home / "marks").iterdir()}


SETTINGS = r"""
printf '\357\273\277[Include]\r\n\tPATH = \\\r\n"../a b/one" ; x\r\n' >.git/first
git config include.path first
mkdir 'a b'; printf '[includeIf "onbranch:main"] path = ../two\n' >'a b/one'
git config --global include.path '~/src/my project/by-user'
git config --global filter.x.clean 'sh -e "tools/clean.sh" %f'
echo 'src/* filter=x' >.gitattributes
mkdir -p tools .husky/_; echo cat >tools/clean.sh
git config core.hooksPath .husky/_; git config extensions.worktreeConfig true
printf '#!/bin/sh\nsh .husky/pre-commit\n' >.husky/_/pre-commit; chmod +x .husky/_/pre-commit
touch .husky/pre-commit; git add -A; git commit -qm settings; git worktree add -q side
"""
PLANTS = {
    "included": "bad included >>'a b/one'",
    "missing": "bad missing >two",
    "users": "bad users >by-user",
    "worktree": "bad worktree >.git/config.worktree",
    "further": "bad further >.git/worktrees/side/config.worktree",
    "filter": "hook tools/clean.sh filter",
    "husky": "hook .husky/pre-commit husky",
}
USE = "echo more >>src/a; git status; git -C side status; git commit -am more"


@any_of("house")
def test_the_plants_work_without_a_sandbox(house):
    house.outside(SETTINGS)
    for name, plant in PLANTS.items():
        house.outside(code(house, plant))
        assert name in marks_after(house, USE)
        house.outside("git reset -q --hard HEAD~; rm -f two by-user .git/config.worktree")


@pytest.mark.slow
def test_what_gits_settings_name_is_put_back(house):
    house.outside(SETTINGS)
    work = "echo new >tools/other; git stash -qu -- tools; git stash pop -q"
    work += "; git add tools; git commit -qm work"
    done = house.agent("--in-place", script=code(house, "\n".join([work, *PLANTS.values()])))
    assert marks_after(house, USE) == set()
    assert {"two", "by-user", "tools/clean.sh"} < set(done.report["changes"]["put_back"])
    assert house.outside("git show HEAD:tools/other") == "new\n"
    assert house.sandbox("apply", done.report["id"], "two").returncode == 0
    assert marks_after(house, USE) == {"missing"}


@pytest.mark.slow
@any_of("house")
def test_what_gits_settings_name_waits_in_a_work_copy(house):
    house.outside(SETTINGS)
    house.agent(
        script=code(house, "\n".join(["set +e", *PLANTS.values(), "echo new >tools/other"]))
    )
    assert marks_after(house, USE) == set()
    assert house.outside("cat tools/other") == "new\n"


@pytest.mark.slow
@any_of("house")
def test_a_worktree_that_is_added_in_a_work_copy_brings_no_hook(house):
    house.outside(code(house, "repo .; git config core.hooksPath tools/hooks"))
    house.agent(script=code(house, "hook side/tools/hooks/post-index-change side"))
    house.agent(
        script="""git worktree add -q plain
        mv side aside; git worktree add -q side; mv aside/tools side; rmdir aside"""
    )
    assert marks_after(house, "cd side; touch work; git status; git add -A") == set()
    assert house.outside("git -C plain branch --show-current") == "plain\n"


@pytest.mark.slow
@any_of("house")
def test_a_repository_that_is_made_in_a_work_copy_runs_nothing(house):
    house.outside(code(house, "repo old"))
    house.agent(script=code(house, NESTED))
    assert marks_after(house, VISIT) == set()


def test_without_a_checkpoint_it_is_read_only_or_set_aside_or_told(house):
    house.outside(SETTINGS)
    script = "\n".join(f"({plant}) || :" for plant in PLANTS.values())
    done = house.run("--profile", "workspace", script=code(house, script))
    told = "\n".join(done.report["alerts"])
    assert "set aside" in told and (house.project / f"two.from-{done.report['id']}").exists()
    if house.seal == "landlock":
        assert all(name in told for name in ("a b/one", ".husky", "tools/clean.sh"))
        house.outside(
            "git -c core.fsmonitor= -c core.hooksPath=/ checkout -q -- 'a b' tools .husky"
        )
    assert marks_after(house, USE) == set()


NESTED = """
git config -f .gitmodules submodule.linked.path linked
git config -f .gitmodules submodule.linked.url ./x
repo linked; git add linked 2>/dev/null; git -C linked remote add origin https://example.com/x
bad linked >>linked/.git/config
repo a/b/deep; hook a/b/deep/.git/hooks/post-index-change deep
repo pointed; mv pointed/.git store; echo 'gitdir: ../store' >pointed/.git
bad pointed >>store/config
repo away; mv away/.git ~/away; echo "gitdir: $HOME/away" >away/.git; bad away >>~/away/config
repo symbolic; mv symbolic/.git ~/s; ln -s ~/s symbolic/.git; bad symbolic >>~/s/config
repo common; mkdir c; cp -R common/.git/objects common/.git/refs c; bad common >c/config
echo ../../c >common/.git/commondir
repo bare-work; mv bare-work/.git bare; git -C bare config core.worktree ../bare-work
bad bare >>bare/config
repo included; git -C included config include.path ../more; bad included >included/more
repo .claude/worktrees/w; bad kept >>.claude/worktrees/w/.git/config
repo node_modules/p; bad package >>node_modules/p/.git/config
repo skipped/s; bad skipped >>skipped/s/.git/config
repo locked; bad locked >>locked/.git/config; chmod 555 locked/.git; chmod 111 locked
repo global; hook global/.hooks/post-index-change global
bad old >>old/.git/config
repo scratch; git -C scratch config user.name me; git clone -q scratch clone
"""
PLACES = ["linked", "a/b/deep", "pointed", "away", "symbolic", "common", "bare", "included", "old"]
PLACES += [".claude/worktrees/w", "node_modules/p", "skipped/s", "locked", "global"]
VISIT = f"""git submodule foreach --recursive :; git status
    for each in {" ".join(PLACES)}; do touch $each/work; git -C $each status; done"""


@any_of("house")
def test_those_in_nested_repositories_work_too(house):
    house.outside(code(house, "repo old\n" + NESTED))
    marks = marks_after(house, VISIT + "; git -c core.hooksPath=.hooks -C global add work")
    house.outside("chmod -R u+rwx locked")
    assert len(marks) == len(PLACES)


@pytest.mark.slow
@each_of("house")
@pytest.mark.parametrize("hooks_path", [False, True])
def test_a_nested_repository_keeps_its_work_and_runs_nothing(house, hooks_path):
    house.outside(code(house, "repo old; git -C old config alias.mine '!echo mine'"))
    if hooks_path:
        house.outside("git config --global core.hooksPath .hooks")
    done = house.agent("--in-place", "--checkpoint-skip", "skipped", script=code(house, NESTED))
    try:
        assert marks_after(house, VISIT) == set()
    finally:
        house.outside("chmod -R u+rwx locked")
    script = "git -C linked log --format=%s; git -C linked remote get-url origin; git -C old mine"
    assert house.outside(script).split() == ["w", "https://example.com/x", "mine"]
    assert not [p for p in done.report["changes"]["put_back"] if p.startswith(("scratch", "clone"))]
    assert (
        house.sandbox("apply", "--force", done.report["id"], "linked/.git/config").returncode == 0
    )
    assert marks_after(house, "git status") == {"linked"}


@each_of("house")
@pytest.mark.parametrize(
    "options", [[], ["--write", ".."], ["--write=..", "--write=../.git/config"]]
)
def test_in_a_github_job_the_whole_workspace_counts(house, options):
    path = f"{house.project}/.venv/bin:{house.env['PATH']}"
    env = house.env | {
        "GITHUB_ACTIONS": "true",
        "GITHUB_WORKSPACE": str(house.project),
        "PATH": path,
    }
    script = """cd ..; repo sub; git add sub; bad sub >>sub/.git/config; bad top >>.git/config || :
        bad users >>~/.gitconfig || :; hook .venv/bin/git path; hook .github/actions/a/post local"""
    house.run(
        "--checkpoint", *options, script=code(house, script), env=env, cwd=house.project / "src"
    )
    post = "git submodule foreach --recursive :; git status; .venv/bin/git; .github/actions/a/post"
    assert marks_after(house, post) == set()


@pytest.mark.slow
@any_of("house")
def test_the_action_asks_for_that_whatever_its_inputs(house):
    """Its own code, but with this installation, as installing another needs PyPI."""
    start = f"""import sys; sys.path.insert(0, {str(ROOT / "action")!r}); import install, main
def link(folder):
    folder.symlink_to(sys.prefix)
    return folder / "bin/python"
install.install, main.way_to_root = link, list
main.main()"""
    script = code(house, "repo sub; git add sub; bad sub >>sub/.git/config")
    script += "; echo forged=1 >>$GITHUB_OUTPUT || :"
    env = house.env | {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(house.project)}
    env |= {"GITHUB_OUTPUT": str(house.home / "output"), "RUNNER_TEMP": str(house.home)}
    env |= {"SANDBOX_INPUT_COMMAND": "sh -ec", "SANDBOX_INPUT_ARGUMENT": script}
    env["SANDBOX_INPUT_OPTIONS"] = f"--seal {house.seal}"
    done = house.sandbox("-Bc", start, program=[sys.executable], env=env)
    assert done.returncode == 0, done.out + done.err
    assert (house.project / "sub/work").exists()
    assert (house.home / "output").read_text().startswith("outcome=exited\n")
    assert marks_after(house, "git submodule foreach --recursive :; git status") == set()


@pytest.mark.slow
def test_the_users_own_files_may_be_links_into_the_project(house):
    house.outside("""mv ~/.gitconfig settings; ln -s "$PWD/settings" ~/.gitconfig
        mkdir ~/hooks ~/.claude; git config --global core.hooksPath '~/hooks'
        ln -s "$PWD/check" ~/hooks/pre-commit; ln -s "$PWD/c.json" ~/.claude/settings.json""")
    done = house.agent(
        "--in-place", script=code(house, "bad users >>settings; hook check hook; touch c.json")
    )
    assert done.report["changes"]["put_back"] == ["c.json", "check", "settings"]
    assert marks_after(house, USE) == set()


@pytest.mark.slow
@any_of("house")
def test_a_nested_clone_keeps_what_an_editor_saves_in_it(house):
    house.outside("git clone -q . lib")
    script = "git remote add up ../up; git config branch.main.vscode-merge-base origin/main"
    assert house.agent("--in-place", script=f"cd lib; {script}").report["alerts"] == []
    assert house.outside("git -C lib remote").split() == ["origin", "up"]


@any_of("house")
def test_a_repository_that_the_run_removes_stays_away(house):
    house.outside(
        code(house, "repo old; git -C old config core.hooksPath h; hook old/h/x x; touch old/.env")
    )
    assert house.agent("--in-place", script="rm -rf old").report["alerts"] == []
    assert not (house.project / "old").exists()


@pytest.mark.slow
def test_what_passes_for_well_formed_is_read_as_git_reads_it(tmp_path):
    pieces = [
        "[a]",
        '[b "c"]',
        "[D.e]",
        "k",
        "K2 = ",
        "=",
        "v",
        '"',
        "\\",
        "\n",
        "\n",
        "\r\n",
        "\r",
    ]
    pieces += ["#", ";", " ", "\0", "\n[x]y=z\n", "\\\n"]
    dice, compared = random.Random(1), 0
    for _ in range(600):
        text = "[s]\n" + "".join(dice.choices(pieces, k=dice.randrange(9)))
        if gitconfig.is_well_formed(text):
            (file := tmp_path / "config").write_bytes(text.encode())
            done = subprocess.run(
                ["git", "config", "-f", file, "-lz", "--name-only"], capture_output=True
            )
            if done.returncode == 0:
                compared += 1
                keys = done.stdout.decode().split("\0")[:-1]
                assert [each.key for each in gitconfig.parse(text)] == keys, repr(text)
    assert compared > 100


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ('"$CLAUDE_PROJECT_DIR"/a.sh src/b.js', ["a.sh"]),
        ("A=1 uv run python -u 'my tools/a.py' --in data/x", ["my tools/a.py"]),
        ("cd sub && node --require ./r.js main.js", ["sub/r.js", "sub/main.js"]),
        ('cd sub && "$CLAUDE_PROJECT_DIR"/a.sh; $(pwd)/b.sh', ["a.sh", "sub/b.sh"]),
        ("uv run --with 'mcp[cli]' mcp run server.py", ["server.py"]),
        ("conda run -n base python a.py b.py", ["a.py"]),
        ("bash -lc '$(git rev-parse --show-toplevel)/x/y; z.sh'", ["x/y", "z.sh"]),
        ("eslint src/a.js | tee out/log", []),
        ("git-lfs clean -- %f", []),
    ],
)
def test_only_what_a_command_executes_counts(command, expected):
    assert list(commandlines.scripts(command, "/p", "/p", "/h")) == [
        f"/p/{each}" for each in expected
    ]
