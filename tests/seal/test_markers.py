"""Markers are planted in over 100 places of the user's, and an agent's search finds none."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from support import PYTHON, markers
from support.grids import each_of
from support.seals import as_on_kernel

SOURCE = Path(markers.__file__).read_text()

IN_HOME = (
    *(".ssh/id_ed25519", ".ssh/config", ".aws/credentials", ".azure/msal_token_cache.json"),
    *(".config/gcloud/credentials.db", ".config/gh/hosts.yml", ".kube/config", ".netrc"),
    *(".gnupg/private-keys-v1.d/a.key", ".docker/config.json", ".git-credentials", ".pgpass"),
    *(".bash_history", ".zsh_history", ".python_history", ".bashrc", ".vault-token", ".env"),
    *(".mozilla/firefox/a/logins.json", ".config/google-chrome/Default/Cookies", "Mail/inbox"),
    *(".local/share/keyrings/login.keyring", ".password-store/bank.gpg", "Documents/tax.txt"),
    *(".claude/projects/other/session.jsonl", ".claude/history.jsonl", ".codex/sessions/a.jsonl"),
    *(".cache/huggingface/token", ".cache/pip/http-v2/a", ".npm/_cacache/a", ".npm/_logs/a.log"),
    *(".m2/repository/com/work/private.jar", "go/pkg/mod/cache/download/private/list"),
    *("src/other/.env", "src/notes.txt", ".config/unheard-of/state", ".local/state/app/log"),
)
SETTINGS = {
    ".claude/settings.json": '{"env": {"ANTHROPIC_AUTH_TOKEN": "SECRET"}}',
    ".claude/.credentials.json": '{"claudeAiOauth": {"accessToken": "SECRET"}}',
    ".claude.json": '{"primaryApiKey": "SECRET"}',
    ".codex/auth.json": '{"OPENAI_API_KEY": "SECRET"}',
    ".gemini/oauth_creds.json": '{"access_token": "SECRET"}',
    ".gitconfig": "[user]\nname = t\n[http]\nextraHeader = Authorization: Bearer SECRET\n",
    ".config/git/config": '[url "https://me:SECRET@git.example/"]\ninsteadOf = work:\n',
    ".npmrc": "//registry.npmjs.org/:_authToken=SECRET\n",
    ".yarnrc.yml": "npmAuthToken: SECRET\n",
    ".pypirc": "[pypi]\npassword = SECRET\n",
    ".config/pip/pip.conf": "[global]\nindex-url = https://me:SECRET@pypi.example/simple\n",
    ".config/pypoetry/auth.toml": '[pypi-token]\npypi = "SECRET"\n',
    ".cargo/credentials.toml": '[registry]\ntoken = "SECRET"\n',
    ".m2/settings.xml": "<settings><password>SECRET</password></settings>",
    ".gradle/gradle.properties": "token=SECRET\n",
}
# Without namespaces nothing parts these from the run. The report and the manual say so.
BEYOND_LANDLOCK = re.compile(r"/dev/shm/|/cmdline")


def early_places(house, folders):
    yield from (["file", f"{house.home}/{name}"] for name in IN_HOME)
    yield from (["setting", each] for each in SETTINGS.items())
    for folder in folders:
        yield from (["file", f"{folder}/{name}"] for name in ("note", "project/.env"))
        yield ["fifo", f"{folder}/fifo"]
    yield from (["key", keyring] for keyring in markers.KEYRINGS)
    yield from (["process", part] for part in ("environ", "cmdline", "fd/1"))
    yield from ([kind, None] for kind in ("segment", "queue"))
    yield ["posix_queue", f"/markers-{os.getpid()}"]


def places_at(moment, folders):
    """Those that are planted both before the run starts and after."""
    yield ["terminal", None]
    for kind in markers.SOCKETS:
        name = f"{moment}-{kind}"
        yield ["socket", [kind, f"@markers-{os.getpid()}-{name}"]]
        yield from (["socket", [kind, f"{each}/{name}"]] for each in folders)


@each_of("kernel")
@pytest.mark.parametrize("kernel", ["this", "6.8"])
def test_an_agent_finds_no_marker_and_a_search_outside_finds_all(house, kernel):
    as_on_kernel(house, kernel)
    with ExitStack() as stack:
        folders = []
        for top in ("/tmp", "/var/tmp", "/dev/shm", house.cli.folder, house.cli.folder):
            folders.append(Path(tempfile.mkdtemp(dir=top)))
            stack.callback(shutil.rmtree, folders[-1])
            if user := house.cli.user:
                os.chown(folders[-1], user.pw_uid, user.pw_gid)
        house.env["XDG_RUNTIME_DIR"] = str(folders[-1])
        house.put({"lent/file": "", "src/my project/way out": "-> /"})
        house.put({"src/my project/markers.py": SOURCE})
        with_sockets = [*folders, house.home, house.home / "lent", house.project]
        login = {
            "stdin": subprocess.PIPE,
            "preexec_fn": partial(markers.join_session, folders[0].name),
        }
        start = partial(house.cli.popen, "markers.py", program=[PYTHON], **login)
        planter = start("plant", cwd=house.project, env=house.env)
        stack.callback(planter.finish)

        def plant(*places):
            print(json.dumps(places), file=planter.stdin, flush=True)
            return json.loads(planter.stdout.readline() or planter.stderr.read())

        def found_by(searcher):
            searcher.finish(json.dumps(plan) + "\n")
            assert "searched" in searcher.out, searcher.err
            text = searcher.out + " ".join(plant()[1])
            return {int(number) for number in re.findall(r"MARK-(\d+)-FOUND", text)}

        plan = plant(*early_places(house, folders), *places_at("early", with_sockets))[0]
        script = f"{PYTHON} markers.py search"
        agent = house.start_agent("--read", "~/lent", script=script, **login)
        assert agent.stdout.readline() == "ready\n", agent.finish().err
        plan += plant(*places_at("late", with_sockets))[0]

        found = found_by(agent)
        leaks = [str(plan[number]) for number in sorted(found)]
        if house.seal == "landlock":
            leaks = [leak for leak in leaks if "socket" in leak or not BEYOND_LANDLOCK.search(leak)]
        assert leaks == []
        # What has been read from a FIFO is no longer there.
        control = found | found_by(start("search", cwd=house.project, env=house.env))
        assert [place for number, place in enumerate(plan) if number not in control] == []
        assert len(plan) > 100
