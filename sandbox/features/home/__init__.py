"""`--private-home`: a home of the run's own, in place of the user's.

planning     in the client: from the options and the profiles to a `Home`, and to file rules
system       the folders of each system that are lent, and what is private in them
toolchains   the programs and the fetched dependencies that are lent
toolsettings what those tools need beside their programs
resolver     following their many paths quickly
feature      in the keeper: filling the home, and giving it back
store        where homes are kept, and their locks
pruning      removing those that are no longer used
folder       changing a home that a run can write, without following its links
servers      the local MCP servers that an agent's settings name
tables       looking into an agent's settings while a run is planned
answers      keeping an agent from asking the same questions at each start
settings     fitting an agent's settings to one project
leftovers    removing the logins that older releases copied into a home
gitsettings  git's identity and harmless settings
needed       which fetched dependencies are the project's
consent      the names that count where a tool records no digests
caches       making those usable
precommit    likewise for pre-commit's hooks
"""

import os
from collections.abc import Mapping


def homes_folder(home: str, environ: Mapping[str, str]) -> str:
    """Not in the state folder, which no run may write."""
    if not os.path.isabs(data := environ.get("XDG_DATA_HOME", "")):
        data = os.path.join(home, ".local", "share")
    return os.path.join(data, "sandbox", "homes")
