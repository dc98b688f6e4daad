"""The two seals, which also enforce the file rules.

    namespace_seal   `view` and `placeholders` make its mounts; `lapses` notices one that has gone
    landlock_seal    makes grants, and says which sockets the broker is to shut
    both             `account`, `filters`, `hardening` and `host_services`

Each decides in the keeper, where the host's files are in sight, and acts in init or in the
command's process, where nothing may be imported any more.
"""
