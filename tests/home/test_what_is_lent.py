"""What a world is lent from beyond its project: toolchains anywhere, and what each tool needs."""

import base64
import hashlib
import os
import random
import shlex
import subprocess
import tomllib

import pytest

from sandbox.policy.toml_text import as_toml
from support import PYTHON
from support.grids import any_of
from support.homes import Household
from support.marks import needs_linux

PRIVATE = "--private-home"
COVERED = ("/opt/", "/usr/local/sbin/", "/mnt/", "/srv/", "/usr/src/")
PROGRAM = "#!/bin/sh\necho ran\n"
CERTIFICATE = "-----BEGIN CERTIFICATE-----\nQUJD\n-----END CERTIFICATE-----\n"


def readable(house, names, *options):
    """Those of these paths, given from the home, that a run can read."""
    script = "".join(
        f"! cat {shlex.quote(os.path.normpath(house.home / name))} >/dev/null || echo '{name}'; "
        for name in names
    )
    return house.run(*(options or [PRIVATE]), script=script).out.splitlines()


def test_another_disk_gives_its_toolchains_and_nothing_else(house):
    needed = ["../disk/jdk/lib/modules", "../disk/jdk/conf/a", "../disk/brew/Cellar/a/1/data"]
    private = ["../disk/client/.env", "../disk/documents/tax", "../disk/brew/var/postgres/table"]
    private += ["../disk/app/secrets", "Documents/tax"]
    tops = ("jdk", "brew", "app")
    house.put(dict.fromkeys([*needed, *private[:-1]], "") | {"Documents": "-> ../disk/documents"})
    house.put({f"../disk/{top}/bin/{top}": PROGRAM for top in tops})
    house.env["PATH"] += "".join(f":{house.home.parent}/disk/{top}/bin" for top in tops)
    assert house.run(PRIVATE, script="jdk; brew; app").out == "ran\n" * 3
    assert readable(house, [*needed, *private]) == needed
    assert readable(house, private, "--write", ".") == private


@needs_linux
@pytest.mark.parametrize("seal", ["namespaces", "landlock"])
def test_root_gets_a_toolchain_in_opt_but_no_private_file(as_root, cli, seal):
    house = Household(cli, seal)
    if os.path.realpath(PYTHON).startswith(COVERED) or __file__.startswith(COVERED):
        pytest.skip("the test covers the folder that it runs from")
    make = f"""for top in {" ".join(COVERED)}; do mount -t tmpfs -o mode=755 none $top; done
        mkdir -p /opt/tool/bin /opt/tool/data /opt/other /mnt/c/Users/me/bin
        printf '#!/bin/sh\\ncat /opt/tool/data/needed' >/opt/tool/bin/tool
        chmod +x /opt/tool/bin/tool; cp /opt/tool/bin/tool /mnt/c/Users/me/bin/a
        ln -s /opt/tool/bin/tool /usr/local/sbin; echo needed >/opt/tool/data/needed
        echo planted | tee /opt/other/a /srv/a >/opt/tool/key; chmod 600 /opt/tool/key
        mkdir -p /usr/src/other/.git /usr/src/headers; echo planted >/usr/src/other/a
        echo needed >/usr/src/headers/a; mkdir -p /usr/src/built/.git
        cp /opt/tool/bin/tool /usr/src/built/built; ln -s /usr/src/built/built /usr/local/sbin
        PATH=/usr/local/sbin:$PATH:/mnt/c/Users/me/bin; exec "$@" """
    program = ["unshare", "--mount", "sh", "-ec", make, "sh", *cli.argv]
    script = "tool; built; cat /opt/other/a /opt/tool/key /srv/a /mnt/c/Users/me/bin/a /etc/shadow"
    script += " /usr/src/other/a /usr/src/headers/a"

    def output(*options):
        arguments = ("run", "--seal", seal, *options, "sh", "-c", script)
        return house.sandbox(*arguments, program=program).out

    assert output(PRIVATE) == "needed\n" * 3
    assert output("--write", ".").count("planted") == 4


def test_an_installations_settings_are_lent_unless_they_hold_a_token(house):
    harmless = {
        "a/.condarc": "channels: [https://conda.anaconda.org/conda-forge]",
        "a/conf/settings.xml": "<settings><!-- <password>example</password>\n--></settings>",
    }
    private = {
        "b/.condarc": "channels: [https://me:x@conda.example]",
        "b/condarc.d/firm.yml": "channels: [https://conda.example/t/x/firm]",
        "b/conf/settings.xml": "<settings><password>x</password></settings>",
        "b/init.d/firm.gradle": "credentials { password 'x' }",
    }
    house.put(harmless | private)
    house.put({f"{top}/{name}": PROGRAM for top in "ab" for name in ("bin/tool", "conda-meta/a")})
    house.env["PATH"] += f":{house.home}/a/bin:{house.home}/b/bin"
    assert readable(house, [*harmless, *private]) == list(harmless)


def test_each_installation_of_a_manager_keeps_its_tokens(house):
    private = [
        *(".asdf/installs/nodejs/20/etc/npmrc", ".local/share/mise/installs/node/20/etc/npmrc"),
        *(".sdkman/candidates/maven/3/conf/settings.xml", ".volta/tools/image/node/20/etc/npmrc"),
        *(".pyenv/versions/3/pip.conf", ".pyenv/.git/config", ".nvm/versions/node/v20/etc/npmrc"),
        *("conda/envs/a/.condarc", "conda/envs/a/conda-meta/state", "conda/pkgs/urls.txt"),
        *("conda/envs/a/etc/conda/activate.d/env_vars.sh", "brew/etc/wireguard/a.conf"),
    ]
    needed = [f"{os.path.dirname(name)}/needed" for name in private]
    house.put(dict.fromkeys(private, "token=x") | dict.fromkeys(needed, ""))
    house.put(dict.fromkeys(("conda/bin/a", "conda/conda-meta/a"), PROGRAM))
    house.put(dict.fromkeys(("brew/bin/a", "brew/Cellar/a"), PROGRAM))
    (house.home / private[-1]).chmod(0o600)
    house.env["PATH"] += f":{house.home}/conda/bin:{house.home}/brew/bin"
    assert readable(house, [*needed, *private]) == needed


def test_a_project_on_path_is_not_taken_for_an_installation(house):
    signs = ["a/pyvenv.cfg", "a/requirements.txt", "b/pkg/tool/a.go", "b/go.mod"]
    house.put(dict.fromkeys([*signs, "a/secrets", "b/secrets"], ""))
    house.put({"a/bin/a": PROGRAM, "b/bin/b": PROGRAM})
    house.env["PATH"] += f":{house.home}/a/bin:{house.home}/b/bin"
    assert readable(house, ["a/bin/a", "b/bin/b", "a/secrets", "b/secrets"]) == [
        "a/bin/a",
        "b/bin/b",
    ]


def test_the_users_own_bin_gives_programs_and_their_interpreters_only(house):
    private = [f".local/bin/{name}" for name in (".env", "notes.txt", ".git/config", "keys.sh")]
    private.append(".local/bin/keys/a.pem")
    house.outside("$(command -p -v python3) -m venv --without-pip ~/envs/a")
    house.put(
        dict.fromkeys(private, "TOKEN=x")
        | {".local/bin/helper.py": "import sys; print(sys.prefix)"}
    )
    house.put({".local/bin/tool": f"#!{house.home}/envs/a/bin/python\nimport helper"})
    house.env["PATH"] += f":{house.home}/.local/bin"
    assert readable(house, private) == []
    assert house.run(PRIVATE, script="tool").out == f"{house.home}/envs/a\n"


@pytest.mark.slow
def test_a_worktree_outside_the_home_has_its_repository(house):
    house.put({"../disk/tree/.keep": ""})
    tree = (house.home / "../disk/tree/a").resolve()
    if user := house.cli.user:
        os.chown(tree.parent, user.pw_uid, user.pw_gid)
    house.put({".gitconfig": "[user]\nname=Me\nemail=me", "src/my project/private": ""})
    commit = "git commit -q --allow-empty -m"
    house.outside(f"git init -q; {commit} one; git worktree add -q {tree}; mkdir {tree}/sub")
    house.run(PRIVATE, script=f"{commit} two; ! cat '{house.project}/private'", cwd=tree)
    script = f"! {commit} three; git log --format=%s"
    assert house.run(PRIVATE, script=script, cwd=tree / "sub").out == "two\none\n"
    house.run(PRIVATE, "--copy", script=f"{commit} three", cwd=tree)
    assert house.outside("git log --format=%s", cwd=tree) == "two\none\n"


def test_settings_above_the_project_apply_unless_they_hold_a_token(house):
    house.put({".cargo/config.toml": "[build]\njobs = 1\n", ".yarnrc.yml": "npmAuthToken: x"})
    names = [".cargo/config.toml", ".yarnrc.yml"]
    assert readable(house, names) == []
    house.put(
        {f"src/my project/{name}": "own" for name in ("Cargo.toml", "package.json", names[1])}
    )
    assert readable(house, names) == names[:1]
    assert house.run(PRIVATE, script='cat "$YARN_RC_FILENAME"').out == "own"


def test_what_a_run_installs_is_on_path_but_does_not_replace_the_command(one_house):
    one_house.put({".local/bin/old": PROGRAM})
    one_house.env["PATH"] = f"{one_house.home}/.local/bin:{one_house.env['PATH']}"
    install = """mkdir -p ~/.local/bin ~/go/bin
        for f in ~/.local/bin/old ~/go/bin/new; do echo 'echo own' >$f; chmod +x $f; done"""
    assert one_house.run(PRIVATE, script=f"{install}; old; bash -lc new").out == "own\nown\n"
    assert one_house.sandbox("run", PRIVATE, "old").out == "ran\n"


@pytest.mark.parametrize("earlier", ["true", "touch ~/.config/app/own"])
def test_a_wider_read_shows_in_the_home(one_house, earlier):
    one_house.put(
        {".config/app/deep/a": "a", ".config/app/b": "b", ".gitconfig": "[user]\nname=Me"}
    )
    one_house.run(PRIVATE, "--read", "~/.config/app/deep/a", script=earlier)
    script = "cat ~/.config/app/deep/a ~/.config/app/b; git config user.name"
    for wider in ("~/.config/app", "~/.config"):
        assert one_house.run(PRIVATE, "--read", wider, script=script).out == "abMe\n"


def test_the_terminals_description_and_pins_above_the_project_are_there(house):
    house.put({"kitty/terminfo/x/xterm-kitty": "kitty ", "src/.nvmrc": "22"})
    house.env |= {"TERM": "xterm-kitty", "TERMINFO": f"{house.home}/kitty/terminfo"}
    script = "cat ~/.terminfo/x/xterm-kitty ../.nvmrc"
    assert house.run("--profile", "workspace", script=script).out == "kitty 22"


def test_a_companys_certificates_come_in_without_what_lies_beside_them(house):
    settings = '[http "https://git.example"]\nsslCAInfo = ~/firm.pem\nextraHeader = secret'
    house.put(
        {"firm.pem": f"secret\n{CERTIFICATE}", "pip.pem": CERTIFICATE, ".gitconfig": settings}
    )
    house.put({".npmrc": "_authToken=secret\r\ncafile = ~/pip.pem\r\n"})
    house.env["PIP_CERT"] = f"{house.home}/pip.pem"
    script = """cat "$(git config --get-urlmatch http.sslcainfo https://git.example/a)"
        cat "$npm_config_cafile" "$PIP_CERT"; ! grep -rs secret ~"""
    assert house.run("--profile", "workspace", script=script).out == CERTIFICATE * 3


def test_gits_authority_is_in_the_bundle_of_a_run_with_a_secret(one_house):
    one_house.put({".gitconfig": "[http]\nsslCAInfo = ~/firm.pem"})
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=firm -keyout ~/key -out ~/firm.pem"
    one_house.outside(make)
    one_house.env["TOKEN"] = "made-up-0123456789"
    options = (PRIVATE, "--secret", "TOKEN@api.invalid")
    bundle = one_house.run(*options, script='cat "$GIT_SSL_CAINFO"').out
    assert "".join((one_house.home / "firm.pem").read_text().split()) in "".join(bundle.split())


@any_of("condition", count=4)
@pytest.mark.parametrize(
    "condition",
    [
        "onbranch:work",
        "onbranch:other",
        "hasconfig:remote.*.url:git@firm.example:*/**",
        "hasconfig:remote.*.url:https://**",
        "gitdir:~/[r-t]rc/",
        "gitdir:~/elsewhere/",
        "gitdir/i:MY PROJECT/.git/worktrees/",
    ],
)
def test_a_conditional_identity_is_the_one_that_git_finds_outside(one_house, condition):
    settings = f'[user]\nname=Me\nemail=home\n[includeIf "{condition}"]\npath=work.inc'
    one_house.put({".gitconfig": settings, "work.inc": "[user]\nemail=work\n[a]\nb=secret"})
    one_house.outside("""git init -q; git remote add origin git@firm.example:team/app
        git commit -q --allow-empty -m start; git worktree add -q ~/elsewhere/work""")
    script, tree = "git config user.email; ! grep -rs secret ~", one_house.home / "elsewhere/work"
    expected = one_house.outside("git config user.email", cwd=tree)
    assert one_house.run(PRIVATE, script=script, cwd=tree).out == expected


def test_mise_gets_its_pins_and_this_projects_trust_but_no_token(one_house):
    trusted = ".local/state/mise/trusted-configs"
    settings = '[tools]\nnode = "18"\ngo = {version = "1", token = "secret"}\n[env]\nA = "secret"'
    one_house.put(
        {
            ".local/share/mise/installs/node/18/bin/node": PROGRAM,
            ".config/mise/config.toml": settings,
            "src/mise.toml": '[tools]\nnode = "20"',
            f"{trusted}/ours": f"-> {one_house.project}",
            f"{trusted}/other": "-> /elsewhere",
        }
    )
    script = "cat ~/.config/mise/conf.d/*"
    pins = tomllib.loads(one_house.run(PRIVATE, script=script).out)
    assert pins == {"tools": {"node": "20", "go": {"version": "1"}}}
    script = f"cd; ls {trusted}; .local/share/mise/installs/node/18/bin/node"
    assert one_house.run(PRIVATE, script=script).out == "ours\nran\n"
    script = 'test "$MISE_TRUSTED_CONFIG_PATHS" = "$PWD" && echo trusted'
    assert (
        one_house.run(PRIVATE, "--work-copy", "--seal=landlock", script=script).out == "trusted\n"
    )


def test_poetrys_environment_can_be_used_and_added_to(house):
    digest = base64.urlsafe_b64encode(hashlib.sha256(bytes(house.project)).digest()).decode()[:8]
    ours, other = (f".cache/pypoetry/virtualenvs/app-{mark}-py3" for mark in (digest, "AAAAAAAA"))
    for each in (ours, other):
        subprocess.run([PYTHON, "-m", "venv", "--without-pip", house.home / each], check=True)
    site = next((house.home / ours).glob("lib/*/site-packages")).relative_to(house.home)
    tool = f"#!{house.home}/{ours}/bin/python\nimport old, new"
    house.put({f"{site}/old.py": "print('old')", f"{ours}/bin/tool": tool})
    house.put({"src/my project/pyproject.toml": ""})
    script = f"""cd; echo "print('new')" >{site}/new.py; {ours}/bin/python {ours}/bin/tool
        head -1 {ours}/bin/tool | grep -qF "$HOME"; test -x {ours}/bin/tool"""
    assert house.run(PRIVATE, script=script).out == "old\nnew\n"
    assert not (house.home / site / "new.py").exists()
    assert readable(house, [f"{other}/pyvenv.cfg"]) == []


def test_settings_that_are_written_as_toml_read_back_the_same():
    dice = random.Random(24)

    def text():
        return "".join(dice.choices("a.\"'\\\n\t =[é😀\x01", k=dice.randrange(5)))

    def value(depth):
        plain = [text(), True, dice.randrange(99)]
        nested = [[value(depth - 1)], {text(): value(depth - 1)}] if depth else []
        return dice.choice(plain + nested)

    for _ in range(300):
        sections = {text(): {text(): value(2)}}
        assert tomllib.loads(as_toml(sections)) == sections


def test_a_link_in_another_projects_environment_lends_nothing(one_house):
    house = one_house
    private = [f"{top}/{part}" for top in ("a", "b", "c") for part in ("bin/x", "lib/secret")]
    needed = ["py/bin/python3.12", "py/lib/python3.12/os.py", "src/web/node_modules/t/t", "d/bin/x"]
    house.put(dict.fromkeys([*private, *needed], PROGRAM) | {"src/api/.venv/pyvenv.cfg": ""})
    links = {
        "src/api/.venv/bin/python": "py/bin/python3.12",
        "src/api/.venv/bin/a": "a/bin/x",
        "src/web/node_modules/.bin/t": "src/web/node_modules/t/t",
        "src/web/node_modules/.bin/b": "b/bin/x",
        "src/worked/tools/c": "c/bin/x",
        "src/untouched/tools/d": "d/bin/x",
    }
    house.put({link: f"-> {house.home / target}" for link, target in links.items()})
    house.run(PRIVATE, script="true", cwd=house.home / "src/worked")
    house.env["PATH"] += "".join(f":{(house.home / link).parent}" for link in links)
    assert readable(house, [*private, *needed]) == needed
