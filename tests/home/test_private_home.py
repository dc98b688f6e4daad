"""--private-home and --temporary-home: what is out of sight, what comes in, and what is kept."""

import json
import os
import random
import shlex
import time

import pytest

from support import PYTHON, wait_for
from support.grids import any_of
from support.homes import Household

PRIVATE = "--private-home"

_TRY_EACH = """
import errno, json, os, sys
def attempt(action, path):
    try:
        action(path)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"
actions = {
    "read": lambda path: open(path).read(),
    "append": lambda path: open(path, "r+").write("changed"),
    "link": lambda path: os.link(path, os.path.expanduser("~/" + os.urandom(8).hex())),
    "remove": os.unlink,
}
paths = json.load(open("paths.json"))
print(json.dumps({name: sorted({attempt(do, p) for p in paths}) for name, do in actions.items()}))
"""


def test_no_file_of_a_home_full_of_random_names_can_be_read_or_changed(house):
    chance = random.Random(14)
    places = [
        "",
        ".config/",
        ".local/",
        ".local/share/",
        ".cache/",
        ".cargo/",
        ".m2/",
        "src/",
        "go/",
    ]

    def name():
        return "." * chance.randrange(2) + "".join(chance.choices("abcXYZ09 é-_", k=9))

    files = {
        chance.choice(places) + "/".join(name() for _ in range(chance.randint(1, 3))): "planted"
        for _ in range(200)
    }
    paths = [str(house.home / each) for each in files]
    tools = [".local/bin/tool", ".cargo/bin/cargo", "go/bin/gopls", "bin/mine", "src/bin/other"]
    house.put(files | dict.fromkeys(tools, "#!/bin/sh\n") | {".m2/repository/a.jar": ""})
    house.put({"src/my project/paths.json": json.dumps(paths)})
    house.env["PATH"] += "".join(f":{(house.home / each).parent}" for each in [*tools, "x"])
    script = f"{PYTHON} -IS -c {shlex.quote(_TRY_EACH)}"

    results = json.loads(house.run(PRIVATE, script=script).out)
    assert not any("ok" in errors for errors in results.values()), results
    if house.seal == "namespaces":
        assert results["read"] == ["ENOENT"]
    assert {(house.home / each).read_text() for each in files} == {"planted"}
    assert json.loads(house.run("--write", ".", script=script).out)["read"] == ["ok"]


@pytest.mark.slow
@any_of("house")
def test_a_home_is_kept_for_its_project_alone(house):
    house.put({"src/other/file": "", "src/my project/sub/file": ""})
    house.outside("git init -q")
    first = house.run(PRIVATE, script="mkdir ~/.cache; echo kept >~/.cache/a; touch made; echo ~")
    again = house.run(PRIVATE, script="cat ~/.cache/a ../made", cwd=house.project / "sub")
    assert again.out == "kept\n"
    script = f"cat ~/.cache/a {shlex.quote(first.out.strip())}/.cache/a || true"
    other = house.home / "src/other"
    assert house.run(PRIVATE, script=script, cwd=other).out == ""
    assert house.run("--profile", "workspace", script=script, cwd=other).out == ""
    assert not (house.home / ".cache").exists()


@any_of("house")
def test_a_temporary_home_leaves_nothing(house):
    script = "test ! -e ~/go; mkdir -p ~/go/x ~/.cache/pip; chmod 0 ~/go"
    for _ in range(2):
        house.run("--temporary-home", "--profile", "pypi", script=script)
    assert house.private_homes() == []
    assert not (house.home / ".cache").exists()


def test_programs_come_with_their_installations_read_only(house):
    reads = '#!/bin/sh\ncat "$(dirname "$(realpath "$0")")/{}"\n'.format
    house.put(
        {
            ".nvm/versions/v1/bin/npm": "-> ../lib/node_modules/npm/cli",
            ".nvm/versions/v1/lib/node_modules/npm/cli": reads("data"),
            ".nvm/versions/v1/lib/node_modules/npm/data": "npm ",
            ".local/bin/black": f"-> {house.home}/.local/share/pipx/black/bin/black",
            ".local/share/pipx/black/bin/black": reads("../pyvenv.cfg"),
            ".local/share/pipx/black/pyvenv.cfg": "black ",
            ".cargo/bin/rustc": "#!/bin/sh\ncat ~/.rustup/settings.toml\n",
            ".rustup/settings.toml": "rustc ",
            ".cargo/credentials.toml": "secret",
            ".local/bin/mine": "-> ../../dotfiles/mine",
            "dotfiles/mine": "#!/bin/sh\necho mine\n",
            "dotfiles/.env": "secret",
            "src/other/bin/build": "#!/bin/sh\n",
            "src/other/.env": "secret",
        }
    )
    folders = (".nvm/versions/v1/bin", ".local/bin", ".cargo/bin", "src/other/bin")
    house.env["PATH"] = "".join(f"{house.home / each}:" for each in folders) + house.env["PATH"]
    script = f"""npm; black; rustc; mine; build; cd {house.home}
        cat .cargo/credentials.toml dotfiles/.env src/other/.env || true
        for file in .local/bin/new .nvm/new ~/.rustup/new; do touch $file && echo $file; done
        mkdir -p ~/.local/bin ~/.cargo/registry"""
    assert house.run(PRIVATE, script=script).out == "npm black rustc mine\n"


def test_a_login_shell_finds_programs_behind_a_link_out_of_the_home(one_house):
    one_house.put({"../store/bin/tool": "#!/bin/sh\necho found\n", ".nix-profile": "-> ../store"})
    one_house.env["PATH"] += f":{one_house.home}/.nix-profile/bin"
    assert one_house.run(PRIVATE, script="bash -lc tool").out.endswith("found\n")


def test_a_program_is_found_under_each_of_its_names(one_house):
    one_house.put({"scripts/b": "#!/bin/sh\necho ran\n", "scripts/a": "-> b", "scripts/c": "-> b"})
    one_house.env["PATH"] += f":{one_house.home}/scripts"
    assert one_house.run(PRIVATE, script="a; b; c").out == "ran\n" * 3


def test_a_command_that_is_not_on_path_can_be_run(house):
    house.put({"tools/go": "#!/bin/sh\necho went\n"})
    done = house.sandbox("run", "--seal", house.seal, PRIVATE, house.home / "tools/go")
    assert done.out == "went\n", done.err


def test_read_and_write_open_more_also_beneath_the_new_home(house):
    house.put({".npmrc": "mine\n", "notes/a": ""})
    options = ("--read", "~/.npmrc", "--write", "~/notes", "--write", ".")
    assert house.run(PRIVATE, *options, script="cat ~/.npmrc; touch ~/notes/b").out == "mine\n"
    assert (house.home / "notes/b").exists()
    house.run(PRIVATE, script="test ! -L ~/.npmrc; echo own >~/.npmrc; mkdir ~/notes")
    assert "has its own ~/.npmrc" in house.run(PRIVATE, *options, script="true").err


def test_a_link_from_the_home_hides_nothing_in_the_project(house):
    house.put({"src/my project/npmrc": "a", "src/my project/bin/tool": "#!/bin/sh\n"})
    house.put({".npmrc": f"-> {house.project}/npmrc", "bin": f"-> {house.project}/bin"})
    house.env["PATH"] += f":{house.home}/bin"
    script = "cat npmrc; echo b >npmrc; touch bin/new"
    assert house.run(PRIVATE, "--profile", "workspace", script=script).out == "a"


def test_links_that_a_run_plants_open_and_change_nothing(house):
    house.put({"secret/key": "#!secret", "secret/bin/x": "#!", "secret/pyvenv.cfg": ""})
    house.put({".gitconfig": f"-> {house.project}/gitconfig", "src/my project/gitconfig": ""})
    house.env["PATH"] += f":{house.project}/bin:{house.project}/.venv/bin"
    secret = house.home / "secret"
    plant = f"""mkdir bin; ln -s {secret}/key bin/key; ln -s {secret} .venv
        echo '[core] excludesFile = {secret}/key' >gitconfig
        rm -r ~/.config ~/.gitconfig; ln -s {secret} ~/.config; ln -s {secret}/key ~/.gitconfig"""
    house.run(PRIVATE, "--write=.", "--write=gitconfig", script=plant)  # or that file is guarded
    assert house.run(PRIVATE, script=f"cat {secret}/key ~/.config/git/ignore || true").out == ""
    assert sorted(os.listdir(secret)) == ["bin", "key", "pyvenv.cfg"]
    assert (secret / "key").read_text() == "#!secret"


def test_git_gets_the_identity_and_nothing_that_holds_a_secret(one_house):
    house = one_house
    settings = """\ufeff[User]\r
        name = "Zoë \\"Z\\" Smith" ; who\r
        email = home@example.com
        [includeIf "gitdir:~/src/"]
        path = work.inc
        [includeIf "gitdir:~/elsewhere/"]
        path = other.inc
        [url "https://token@example.com/"]
        insteadOf = https://example.com/
        [http]
        extraHeader = token
        [core]
        excludesFile = ~/.ignored
    """
    identities = {f"{name}.inc": f"[user]\nemail={name}@example.com" for name in ("work", "other")}
    house.put({".gitconfig": settings, ".ignored": "*.swp\n", **identities})
    house.outside("git init -q; touch a a.swp")
    script = "git add -A; git commit -qm a; git config --global a.b c; git config -l; git ls-files"
    done = house.run(PRIVATE, script=script)
    assert "token" not in done.out and done.out.endswith("\na\n")
    assert house.outside("git log --format='%an %ae'") == 'Zoë "Z" Smith work@example.com\n'
    assert house.run(PRIVATE, script="git config a.b").out == "c\n"


def test_variables_that_lead_to_the_real_home_are_moved(one_house):
    one_house.env |= {"XDG_CACHE_HOME": f"{one_house.home}/c", "GOPATH": f"{one_house.home}/g"}
    script = 'mkdir -p "$XDG_CACHE_HOME" "$GOPATH"; ls -d ~/.cache ~/go'
    one_house.run(PRIVATE, script=script)


@pytest.mark.parametrize(
    ("options", "place", "cause"),
    [
        (["--env", "HOME=/x"], "src", "sets HOME"),
        ([], ".", "start in a project's folder"),
        (["--profile", "workspace"], ".", "start in a project's folder"),
        (["--seal", "off"], "src", "seal"),
    ],
)
def test_what_cannot_work_is_refused(one_house, options, place, cause):
    done = one_house.start(PRIVATE, *options, script="touch ran", cwd=one_house.home / place)
    assert done.finish().returncode == 125 and cause in done.err
    assert not (one_house.home / place / "ran").exists()


def test_a_dry_run_makes_no_home(one_house):
    done = one_house.sandbox("run", "--dry-run", PRIVATE, "true")
    assert done.returncode == 0, done.err
    assert str(one_house.homes) in done.out.partition("Made at the start")[2]
    assert not one_house.homes.exists()


@pytest.mark.slow
def test_gc_frees_the_caches_of_old_homes_and_the_rest_only_if_asked(one_house):
    house = one_house
    house.put({"src/old/a": "", "src/new/a": "", ".cargo/registry/mine": ""})
    script = f"mkdir ~/.cache; touch ~/.cache/a ~/conversation; ln -s {house.home}/.cargo ~"
    for name in ("old", "new"):
        house.run(PRIVATE, script=script, cwd=house.home / "src" / name)
    live = house.start(PRIVATE, script="touch started; until [ -e go ]; do sleep 0.05; done")
    wait_for((house.project / "started").exists, "the run")
    in_use, new, old = house.private_homes()
    for home in (in_use, old):
        os.utime(home.parent / "lock", (0, time.time() - 31 * 86400))
    assert "would remove the caches of 1 unused" in house.sandbox("gc", "--dry-run").out
    assert json.loads(house.sandbox("gc", "--json").out)["home_caches"] == [str(old.parent)]
    assert not (old / ".cache").exists()
    for kept in (old / "conversation", new / ".cache/a", house.home / ".cargo/registry/mine"):
        assert kept.exists()
    assert json.loads(house.sandbox("gc", "--homes", "--json").out)["homes"] == [str(old.parent)]
    assert house.private_homes() == [in_use, new]
    (house.project / "go").touch()
    assert live.finish().returncode == 0


def test_the_library_takes_both_keywords(one_house):
    source = """if True:
        import os, sys, sandbox
        os.environ["HOME"] = sys.argv[1]
        sandbox.run(["sh", "-c", "touch ~/kept"], private_home=True, cwd=sys.argv[2], check=True)
        with sandbox.Sandbox(temporary_home=True, cwd=sys.argv[2]) as box:
            box.run(["sh", "-c", "test ! -e ~/kept && touch ~/a"], check=True)
            box.run(["sh", "-c", "test -e ~/a"], check=True)
    """
    done = one_house.cli.python(source, one_house.home, one_house.project)
    assert done.returncode == 0, done.err
    assert [(home / "kept").exists() for home in one_house.private_homes()] == [True]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_has_one_too(cli, one_house):
    one_house.home.rename(one_house.home.with_name("users"))
    house = Household(cli, one_house.seal)
    house.put({"secret": "planted"})
    assert house.run(PRIVATE, script=f"touch ~/a b; cat {house.home}/secret || true").out == ""


def readable(house, names, *options, **keywords):
    """Those of these files in the home, each of which holds its name, that a run can read."""
    script = "".join(f"cat {shlex.quote(str(house.home / each))} || true; " for each in names)
    return house.run(PRIVATE, *options, script=script, **keywords).out.splitlines()


def test_what_lies_beside_a_toolchain_and_is_private_stays_hidden(house):
    needed = [
        ".cache/ms-playwright/chromium-1200/chrome",
        ".local/lib/module.py",
        ".local/pyvenv.cfg",
        "conda/conda-meta/history",
    ]
    private = [
        ".cache/ms-playwright/mcp-chrome-profile/Cookies",
        ".cache/ms-playwright/mcp-chrome-1234567/Cookies",
        ".local/share/notes/diary",
        ".local/state/history",
        ".nvm/versions/node/v1/etc/npmrc",
        ".rbenv/vars",
        "conda/pip.conf",
        "documents/letter",
    ]
    house.put({name: f"{name}\n" for name in (*needed, *private)})
    house.put({f"{top}/bin/tool": "#!/bin/sh\n" for top in ("conda", "src/other", ".local")})
    house.put({"src/other/lib": "-> ../../documents"})  # as a run in that project can make
    (house.home / ".local").rename(house.home / "moved")
    house.put({".local": "-> moved"})
    house.env["PATH"] += "".join(f":{house.home}/{x}/bin" for x in ("conda", "src/other", ".local"))
    assert readable(house, [*needed, *private]) == needed
    assert readable(house, private, "--read", "~/conda/pip.conf") == ["conda/pip.conf"]


def test_a_repository_of_all_settings_is_no_project(one_house):
    names = [".config/README", ".config/gh/hosts.yml", ".config/key.json"]
    own = ".config/nvim/init.lua"
    one_house.put({name: f"{name}\n" for name in (*names, own)})
    one_house.outside("git init -q ~/.config")
    editor = one_house.home / ".config/nvim"
    assert readable(one_house, [*names, own], "--profile", "workspace", cwd=editor) == [own]


def test_git_settings_in_the_project_name_no_file_by_way_of_an_include(one_house):
    settings = "[include]\npath = ~/src/other/planted\n" + "path = ~/.gitconfig\n" * 20
    one_house.put({".gitconfig": "-> src/my project/gitconfig", "secret": "secret"})
    one_house.put({"src/other/planted": "[core]\nexcludesFile = ~/secret\n[user]\nname = Me\n"})
    one_house.put({"src/my project/gitconfig": settings})
    script = "git config user.name; cat ~/.config/git/ignore || true"
    assert one_house.run(PRIVATE, script=script).out == "Me\n"


@pytest.mark.slow
def test_the_keys_of_a_run_that_holds_them_stay_from_other_runs(one_house):
    key = "sk-ant-api03-made-up-0123456789abcdef"
    one_house.put({".claude.json": json.dumps({"primaryApiKey": key})})
    back_up = "cp ~/.claude.json ~/.claude.json.backup; cat ~/.claude.json.backup"
    assert key in one_house.agent("--keys", "inside", script=back_up).out
    later = one_house.agent(script="cat ~/.claude.json*").out
    assert "primaryApiKey" in later and key not in later
