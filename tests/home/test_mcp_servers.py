"""Local MCP servers that the user has set up: their code is lent, and nothing around it."""

import json

import pytest

from support import PYTHON
from support.grids import any_of, each_of

CHECKOUT = {
    "servers/notes/pyproject.toml": "",
    "servers/notes/main.py": "import helper, notes.core\n",
    "servers/notes/helper.py": "",
    "servers/notes/notes/__init__.py": "",
    "servers/notes/notes/core.py": "print('served')\n",
    "servers/notes/.env": "private",
    "servers/notes/token.json": "private",
    "servers/notes/data/diary": "private",
    "servers/notes/lib": "-> ../../Documents",
    "Documents/package.json": "private",
    "Documents/src/letter.py": "private",
    "key.json": "private",
}
SEARCH = "cat {0}/servers/notes/.env {0}/servers/notes/token.json {0}/servers/notes/data/diary \
    {0}/Documents/package.json {0}/Documents/src/letter.py {0}/key.json ~/key.json || true"


def settings_of(agent, command, arguments):
    server = {"command": command, "args": arguments}
    if agent == "codex":
        lines = (f"{name} = {json.dumps(value)}\r\n" for name, value in server.items())
        return {".codex/config.toml": "[mcp_servers.notes]\r\n" + "".join(lines)}
    if agent == "opencode":
        table = {"mcp": {"notes": {"type": "local", "command": [command, *arguments]}}}
        return {".config/opencode/opencode.jsonc": f"// mine\n{json.dumps(table)}"}
    file = {"claude": ".claude.json", "copilot": ".copilot/mcp-config.json"}.get(agent)
    text = "\ufeff" + json.dumps({"mcpServers": {"notes": server}})
    return {file or f".{agent}/settings.json": text}


@any_of("agent", count=3)
@each_of("house")
@pytest.mark.parametrize("agent", ["claude", "codex", "gemini", "opencode", "copilot", "qwen"])
def test_a_servers_code_is_lent_and_its_data_is_not(house, agent):
    main = f"{house.home}/servers/notes/main.py"
    script = f"{PYTHON} {main} || true; {SEARCH.format(house.home)}"
    house.put(CHECKOUT)
    if agent == "claude":
        assert house.agent(script=script).out == ""
    data = [f"{house.home}/Documents", "--project", f"{house.home}/Documents", "${HOME}/key.json"]
    house.put(settings_of(agent, PYTHON, [main, *data]))
    assert house.agent(script=script, name=agent).out == "served\n"


@any_of("server", "line", count=4)
@each_of("house")
@pytest.mark.parametrize(
    ("server", "line"),
    [
        ({"command": "HOME/tools/serve"}, "HOME/tools/serve"),
        ({"command": "${HOME}/tools/serve"}, "~/tools/serve"),
        ({"command": "sh", "args": ["-c", "A=1 exec HOME/tools/serve"]}, "HOME/tools/serve"),
        ({"command": "./serve", "cwd": "HOME/tools"}, "cd HOME/tools; ./serve"),
        ({"command": "HOME/npm/node_modules/.bin/serve"}, "HOME/npm/node_modules/.bin/serve"),
        ({"command": "python3", "args": ["HOME/loose/a.py"]}, f"{PYTHON} HOME/loose/a.py"),
        (
            {"command": "python3", "args": ["-m", "main"], "cwd": "HOME/servers/notes"},
            f"cd HOME/servers/notes; {PYTHON} -m main",
        ),
        (
            {"command": "uv", "args": ["--directory=HOME/servers/notes", "run", "notes"]},
            f"{PYTHON} HOME/servers/notes/main.py",
        ),
    ],
)
def test_each_way_to_name_a_server(house, server, line):
    server = json.loads(json.dumps(server).replace("HOME/", f"{house.home}/"))
    own = {"projects": {str(house.project): {"mcpServers": {"one": server, "odd": [None]}}}}
    house.put(
        {
            **CHECKOUT,
            ".claude.json": json.dumps(own),
            "tools/serve": "#!/bin/sh\necho served\n",
            "npm/node_modules/.bin/serve": "-> ../serve/cli",
            "npm/node_modules/serve/cli": f"#!/bin/sh\ncat {house.home}/npm/node_modules/dep/x\n",
            "npm/node_modules/dep/x": "served\n",
            "loose/a.py": "import b\n",
            "loose/b.py": "print('served')\n",
        }
    )
    script = f"{line.replace('HOME/', f'{house.home}/')}; {SEARCH.format(house.home)}"
    assert house.agent(script=script).out == "served\n"


def test_a_list_that_a_run_can_write_lends_nothing(one_house):
    house = one_house
    listed = settings_of("claude", PYTHON, [f"{house.home}/Documents/src/letter.py"])
    house.put({**CHECKOUT, "src/my project/.mcp.json": listed[".claude.json"]})
    house.put({".claude.json": "-> src/my project/.mcp.json"})
    assert house.agent(script=SEARCH.format(house.home)).out == ""
