"""A stored login stays outside, and its refresh goes through the gateway."""

import json
import os
import signal
import threading
import time
from urllib.parse import parse_qsl

import psutil
import pytest

from support import LINUX, wait_for
from support.disks import small_disk
from support.grids import any_of, each_of, whole_grid
from support.keyed_server import Mirror, on_loopback

pytestmark = any_of("house")

LOGIN = ".acme/auth.json"
PROFILE = """
allow-host = ["{address}"]
home.settings = ["~/.acme/auth.json"]
[[oauth]]
name = "ACME_LOGIN"
file = "~/.acme/auth.json"
access = "tokens.access"
refresh = "tokens.refresh"
expires = "tokens.expires"
refresh-url = "http://{address}/oauth/token"
url = "http://{address}/v1"
api = "openai"
"""
AGENT = """import http.client, json, os, sys, time, urllib.parse
path = os.path.expanduser("~/.acme/auth.json")
def tokens():
    return json.load(open(path))["tokens"]
def post(path, body="{}", token=None):
    line = http.client.HTTPConnection(sys.argv[1])
    line.request("POST", path, body, {"Authorization": f"Bearer {token}"} if token else {})
    reply = line.getresponse()
    print(path, reply.status, text := reply.read().decode())
    return reply.status, text
def refresh(encode=json.dumps, **more):
    fields = {"grant_type": "refresh_token", "refresh_token": tokens()["refresh"]}
    return post("/oauth/token", encode(fields | more))
def ask():
    return post("/v1/responses", token=tokens()["access"])[0]
def meet(count):
    open(f"here-{os.urandom(8).hex()}", "w").close()
    while sum(name.startswith("here-") for name in os.listdir()) < count:
        time.sleep(0.05)
print(tokens())
exec(sys.argv[2])
"""


class Provider:
    """Its refresh tokens work once, and a second use revokes the login."""

    def __init__(self):
        self.turn, self.is_revoked, self.refusal = 0, False, None
        self.may_answer = threading.Event()
        self.may_answer.set()
        self._lock = threading.Lock()

    @property
    def tokens(self):
        return {"access": f"real-access-{self.turn}", "refresh": f"real-refresh-{self.turn}"}

    def answer(self, request):
        if request.target != "/oauth/token":
            is_known = request.headers.get("authorization") == f"Bearer {self.tokens['access']}"
            usage = {"usage": {"input_tokens": 7, "output_tokens": 3}, "echo": self.tokens}
            return (200, usage) if is_known and not self.is_revoked else (401, {})
        text = request.body.decode()
        fields = json.loads(text) if text.startswith("{") else dict(parse_qsl(text))
        if self.refusal:
            return self.refusal
        with self._lock:
            self.is_revoked |= fields["refresh_token"] != self.tokens["refresh"]
            if self.is_revoked:
                return 401, {"error": "refresh_token_reused"}
            self.turn += 1
        self.may_answer.wait(30)
        fresh = {f"{role}_token": token for role, token in self.tokens.items()}
        return 200, fresh | {"expires_in": 3600, "other_token": "real-other"}


class Account:
    def __init__(self, house, provider, address, seen):
        self.house, self.provider, self.address, self.seen = house, provider, address, seen
        self.file = house.home / LOGIN
        login = {"tokens": provider.tokens | {"expires": 1}, "mine": "kept"}
        profile = PROFILE.format(address=address)
        house.put({LOGIN: json.dumps(login), ".config/sandbox/profiles/acme.toml": profile})
        house.put({"src/my project/agent.py": AGENT, "bin/acme": '#!/bin/sh\nexec "$@"\n'})

    def start(self, code, *options):
        house = self.house
        command = [house.home / "bin/acme", "python3", "agent.py", self.address, code]
        keywords = {"subcommand": "agent", "cwd": house.project, "env": house.env}
        options = ("--seal", house.seal, "--timeout", 50, *options)
        return house.cli.start(*options, command=command, **keywords)

    def finish(self, run):
        done = run.finish(timeout=55)
        assert done.returncode == 0, done.out + done.err
        assert "real-" not in done.out + done.err + done.report_path.read_text()
        return done

    def is_in_step(self):
        login = json.loads(self.file.read_text())
        is_whole = login["mine"] == "kept" and not self.provider.is_revoked
        return is_whole and self.provider.tokens.items() <= login["tokens"].items()


@pytest.fixture
def account(house):
    provider = Provider()

    class Handler(Mirror):
        def answer(self, request):
            status, body = provider.answer(request)
            self.reply(status, json.dumps(body).encode(), Content_Type="application/json")

    with on_loopback(Handler) as (address, seen):
        yield Account(house, provider, address, seen)
        provider.may_answer.set()


def test_five_runs_at_once_survive_a_rotating_refresh(account):
    code = "meet(5); assert refresh({})[0] == 200; meet(10); assert ask() == 200"
    ways = [("", []), ("urllib.parse.urlencode", []), ("", []), *[("", ["--temporary-home"])] * 2]
    for run in [account.start(code.format(encode), *options) for encode, options in ways]:
        assert account.finish(run).report["usage"]["tokens"]["input"] == 7
    assert account.is_in_step() and account.provider.turn == 1
    account.finish(account.start("assert refresh()[0] == refresh()[0] == ask() == 200"))
    assert account.is_in_step() and account.provider.turn == 3


@pytest.mark.slow
@whole_grid
def test_nothing_that_the_run_does_changes_the_login(account):
    code = """if True:
        assert post("/oauth/revoke", tokens()["refresh"], tokens()["access"])[0] == 403
        assert post("/v1/files", token=tokens()["access"])[0] == 403
        assert post("/v1/responses", token="another-account")[0] == 403
        assert refresh(refresh_token="another-account")[0] == 403
        assert refresh(grant_type="token-exchange")[0] == 403
        assert refresh(scope="less")[0] == 200
        json.dump({"tokens": {"access": "a", "refresh": "b", "expires": 9e15}}, open(path, "w"))"""
    account.finish(account.start(code))
    assert account.is_in_step()
    (request,) = account.seen
    assert b"less" not in request.body


@pytest.mark.slow
def test_a_failure_is_never_written(account):
    before = account.file.read_bytes()
    for refusal, status in [((400, {"bad": "real-refresh-0"}), 400), ((200, {"a": ""}), 502)]:
        account.provider.refusal = refusal
        account.finish(account.start(f"assert refresh()[0] == {status}"))
        assert account.file.read_bytes() == before


@pytest.mark.slow
def test_a_refresh_is_saved_though_the_run_has_ended(account):
    account.provider.may_answer.clear()
    code = """import threading; threading.Thread(target=refresh, daemon=True).start()
while not os.path.exists("go"): time.sleep(0.02)
open("gone", "w").close(); os._exit(0)"""
    run = account.start(code, "--in-place")  # or its last file would arrive only after the refresh
    wait_for(lambda: account.provider.turn, "the refresh")
    (account.house.project / "go").touch()
    wait_for((account.house.project / "gone").exists, "the run's end")
    account.provider.may_answer.set()
    account.finish(run)
    assert account.is_in_step()


@each_of("house")
@pytest.mark.skipif(not LINUX, reason="needs Linux")
@pytest.mark.parametrize("is_keeper_killed", [False, True])
def test_a_slow_refresh_is_saved_though_the_run_is_broken_off(account, is_keeper_killed):
    account.provider.may_answer.clear()
    run = account.start("refresh()")
    wait_for(lambda: account.provider.turn, "the refresh")
    (keeper,) = psutil.Process(run.pid).children()
    os.kill(*((keeper.pid, signal.SIGKILL) if is_keeper_killed else (run.pid, signal.SIGINT)))
    time.sleep(2.5)  # the provider takes longer than a helper is otherwise given
    account.provider.may_answer.set()
    assert run.finish().report["cleanup"]["verdict"] == "clean"
    wait_for(account.is_in_step, "the saving")


@pytest.mark.slow
@pytest.mark.skipif(not LINUX or os.geteuid() != 0, reason="needs root")
def test_a_disk_that_fills_up_during_a_refresh_does_not_lose_the_login(account):
    folder, login = account.file.parent, account.file.read_bytes()
    with small_disk(folder):
        folder.chmod(0o777)
        account.file.write_bytes(login)
        account.provider.may_answer.clear()
        run = account.start("assert refresh()[0] == 200")
        wait_for(lambda: account.provider.turn, "the refresh")
        with pytest.raises(OSError, match="No space"):
            (folder / "ballast").write_bytes(bytes(2 << 20))
        account.provider.may_answer.set()
        account.finish(run)
        assert account.is_in_step()


@pytest.mark.slow
def test_the_users_logout_holds_at_once(account):
    run = account.start("assert ask() == 200; meet(2); assert ask() == refresh()[0] == 403")
    wait_for(lambda: list(account.house.project.glob("here-*")), "the first request")
    account.file.unlink()
    (account.house.project / "here-user").touch()
    account.finish(run)
    assert not account.file.exists()
