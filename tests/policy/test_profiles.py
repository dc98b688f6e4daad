"""The shipped profiles, and --dry-run. Real agents are in tests/agents."""

import os
import pwd
import socket
import sys
import tempfile

import pytest

from sandbox.errors import PolicyError
from sandbox.plan import merge
from sandbox.policy import Policy, command_rules, profiles
from sandbox.policy.user import RunUser
from support import PYTHON
from support.grids import any_of, each_of

SEALS = ["namespaces", "landlock"] if sys.platform == "linux" else ["seatbelt"]


@pytest.fixture
def home(folder):
    for name in (".ssh", ".codex", ".claude", "project"):
        (folder / "home" / name).mkdir(parents=True)
    (folder / "home/.ssh/key").write_text("planted")
    return folder / "home"


@pytest.fixture
def plan(home):
    def planned(*names, cwd=home / "project", variables=(), **options):
        environ = {"HOME": str(home), **dict(variables)}
        return merge.plan(Policy(profile=names, **options), str(cwd), environ)[0]

    return planned


@pytest.fixture(params=SEALS)
def seal(request, cli):
    if reason := cli.why_not("--seal", request.param, "--write", ".", "--net", "none"):
        pytest.skip(f"no {request.param} seal: {reason}")
    cli.options += ["--seal", request.param]
    return request.param


def contents(folder):
    return {path: path.is_dir() or path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("name", profiles.names())
def test_every_profile_confines(plan, home, name):
    policy = plan(name)
    assert (policy.net, policy.clean_env, policy.write[0]) == ("none", True, f"{home}/project")
    assert {"/", str(home)} <= set(policy.hide)
    assert all(path.startswith(f"{home}/") for path in policy.write)
    assert not any("*" in host for host in policy.allow_host)
    assert "SSH_AUTH_SOCK" not in policy.env


@pytest.mark.parametrize("name", profiles.agents())
def test_an_agents_profile_alone_confines_as_sandbox_agent_does(plan, name):
    alone, unattended = (plan(*names).given for names in ([name], [name, "unattended"]))
    assert alone | {"profile": (), "ask": True} == unattended | {"profile": ()}
    assert (alone["checkpoint"], alone["keys"]) == (True, "outside")


def test_the_private_home_of_a_shipped_profile_cannot_be_turned_off(plan):
    with pytest.raises(PolicyError, match="cannot be turned off"):
        plan("npm", private_home=False)


def test_profiles_stack_in_any_order_and_open_no_real_folder(plan, home):
    for policy in (plan("codex", "npm", "workspace"), plan("NPM", " codex", "codex")):
        assert {"api.openai.com", "registry.npmjs.org"} <= set(policy.allow_host)
        assert {f"{home}/.codex", f"{home}/.claude"}.isdisjoint((*policy.write, *policy.read))


def test_each_project_has_its_own_home(plan, home):
    one, other = (plan("pypi", cwd=home / name / "project").write[1] for name in "ab")
    assert one != other and one.startswith(f"{home}/.local/share/sandbox/homes/project-")


def test_an_agents_folder_is_in_the_private_home_whatever_its_variable_says(plan):
    inherited = plan("codex", variables={"CODEX_HOME": "/elsewhere/"})
    for policy in (inherited, plan("codex", env="CODEX_HOME=/elsewhere")):
        assert policy.env[-1] == f"CODEX_HOME={policy.write[1]}/.codex"
        assert "/elsewhere" not in policy.write


def test_a_user_without_a_home_gets_a_temporary_one(as_root, cli, seal, folder):
    (project := folder / "project").mkdir(mode=0o755)
    options = ("--profile", "workspace", "--user", "nobody")
    done = cli.run(*options, command=["sh", "-ec", "mktemp; touch ~/a; echo ~"], cwd=project)
    assert done.returncode == 0, done.err
    assert not os.path.exists(os.path.dirname(done.out.split()[-1]))


def test_a_flag_opens_a_path_but_not_through_a_link(plan, home):
    (home / "project/out").symlink_to(home / ".ssh")
    assert f"{home}/.ssh" in plan("workspace", read="~/.ssh").read
    with pytest.raises(PolicyError, match="by a link in the project"):
        plan("workspace", write="out")


def test_the_home_folder_is_no_workspace_unless_named(plan, home):
    for folder in (home, home.parent, "/"):
        with pytest.raises(PolicyError, match="holds your home folder"):
            plan("workspace", cwd=folder)
    assert plan("workspace", cwd=home, write=".").write[-1] == str(home)


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("codx", "did you mean 'codex'"),
        ("../x", "cannot read .*/x: No such file"),
        ("npm,pypi", "each profile by itself"),
    ],
)
def test_an_unknown_profile_is_explained(plan, name, told):
    with pytest.raises(PolicyError, match=told):
        plan(name)


CODEX_RULES = profiles.command_rules(profiles.stack(Policy(profile="codex").profile))


def adapted(line):
    return b" ".join(command_rules.adapt_command(CODEX_RULES, line.encode().split())).decode()


def test_only_the_agent_itself_has_its_own_sandbox_turned_off():
    alone = "-c check_for_update_on_startup=false"  # keeps it from its shared server
    assert adapted("/bin/codex exec x") == f"/bin/codex --sandbox danger-full-access {alone} exec x"
    assert adapted("codex exec --yolo") == f"codex {alone} exec --yolo"
    assert "danger" in adapted("codex exec -- --full-auto")
    for line in ("codex --no-daemon exec -s danger-full-access", "ls codex", "mycodex"):
        assert adapted(line) == line
    for line in ("codex exec --full-auto", "codex -s read-only", "codex --sandbox=workspace-write"):
        with pytest.raises(PolicyError, match="own sandbox"):
            adapted(line)


def test_codex_is_kept_from_its_server_by_a_setting_that_every_release_takes():
    for line in ("codex", "codex resume --last", "codex -c features.worktrees=true"):
        assert " -c check_for_update_on_startup=false" in adapted(line)
        assert "--no-daemon" not in adapted(line)
    for line in ("codex --yolo --no-daemon", "codex --yolo --remote ws://127.0.0.1:1"):
        assert adapted(line) == line


def test_an_agent_behind_a_wrapper_gets_a_notice():
    for argv in ([b"npx", b"@openai/codex@1", b"exec"], [b"sh", b"-c", b"codex exec x"]):
        assert "own sandbox is still on" in command_rules.notices(CODEX_RULES, argv)[0]
    for argv in ([b"codex"], [b"make"], [b"sh", b"-c", b"codex exec --yolo"]):
        assert command_rules.notices(CODEX_RULES, argv) == []


def test_placeholders_are_private_and_replace_nothing(home):
    (home / ".codex/config.toml").write_text("mine")
    paths = ("config.toml", ".env", "rules/")
    text = "".join(f'"~/.codex/{path}" = ""\n' for path in paths)
    (file := home / "own.toml").write_text(f"[placeholders]\n{text}")
    merge.resolve(Policy(profile=str(file)), f"{home}/project", {"HOME": str(home)})
    assert (home / ".codex/config.toml").read_text() == "mine"
    assert (home / ".codex/.env").stat().st_mode & 0o777 == 0o600
    assert (home / ".codex/rules").stat().st_mode & 0o777 == 0o700


def test_root_makes_files_only_in_the_other_users_own_folders(as_root, home, folder):
    user = pwd.getpwnam("daemon")
    os.chown(home, user.pw_uid, user.pw_gid)
    (home / "link").symlink_to(folder)
    RunUser("daemon", {}).create(f"{home}/new/deeper/file", "text")
    assert {path.stat().st_uid for path in (home / "new").rglob("*")} == {user.pw_uid}
    with pytest.raises(PolicyError, match="does not belong to daemon"):
        RunUser("daemon", {}).create(f"{home}/link/planted/", "")
    assert not (folder / "planted").exists()


def test_a_workspace_can_be_written_and_holds_no_credentials(cli, seal, home, in_project):
    script = "touch here ../there; cat ../.ssh/key /proc/[0-9]*/environ; env"
    in_project["env"]["TOKEN"] = "planted"
    done = cli.run("--profile", "workspace", command=["sh", "-c", script], **in_project)
    assert "HOME=" in done.out and "planted" not in done.out
    assert (home / "project/here").exists() and not (home / "there").exists()


@each_of("seal")
@pytest.mark.parametrize("service", ["ssh-agent", "gpg-agent", "codex's server"])
def test_an_agents_socket_is_out_of_reach(cli, seal, home, in_project, request, service):
    if service == "ssh-agent":
        path = in_project["env"]["SSH_AUTH_SOCK"] = str(home / "agent")
    elif service == "gpg-agent":
        in_project["env"]["XDG_RUNTIME_DIR"] = str(home / "run")
        (home / "run" / "gnupg").mkdir(parents=True)
        path = str(home / "run" / "gnupg" / "S.gpg-agent")
    else:
        place = tempfile.TemporaryDirectory(prefix="codex-daemon-", dir="/tmp")
        request.addfinalizer(place.cleanup)
        path = f"{place.name}/socket"
    connect = [PYTHON, "-c", f"import socket; socket.socket(socket.AF_UNIX).connect({path!r})"]
    with socket.socket(socket.AF_UNIX) as agent:
        agent.bind(path)
        agent.listen()
        assert cli.run("--profile", "workspace", command=connect, **in_project).returncode == 1
        allowed = ["--profile", "workspace", "--allow-socket", path]
        assert cli.run(*allowed, command=connect, **in_project).returncode == 0


def test_an_agents_settings_stay_as_they_were(cli, seal, home, in_project):
    script = "mkdir -p ~/.claude; echo x >> ~/.claude/settings.json && echo x > .mcp.json"
    done = cli.run("--profile", "claude", command=["sh", "-c", script], **in_project)
    assert done.returncode == 0
    assert done.report["changes"]["waiting"] == [{"path": ".mcp.json", "why": "held"}]
    assert os.listdir(home / ".claude") == [] and not (home / "project/.mcp.json").exists()


@any_of("seal")
def test_a_dry_run_shows_all_but_values_and_changes_nothing(cli, seal, home, in_project):
    before = contents(home)
    options = ["--profile", "gemini", "--profile", "npm", "--timeout", "90", "--log", "log"]
    options += ["--env", "MINE=hunter2-hunter2", "--dry-run"]
    done = cli.run(*options, command=["touch", "hunter2-hunter2"], **in_project)
    assert (done.returncode, done.err) == (0, "")
    shown = " ".join(done.out.split())
    for part in ("touch '$MINE'", "timeout 1m30s", f"seal {seal}", "registry.npmjs.org"):
        assert part in shown
    assert f"Made at the start {home}/.local/share/sandbox/homes/" in shown
    assert "hunter2" not in shown
    assert contents(home) == before and not done.report_path.exists()


def test_a_dry_run_refuses_what_a_run_would(cli):
    done = cli("run", "--dry-run", "--write", "missing\x1b[2J")
    assert done.returncode == 125 and "would be refused" in done.err
    assert "missing" in done.out and "\x1b" not in done.out + done.err
