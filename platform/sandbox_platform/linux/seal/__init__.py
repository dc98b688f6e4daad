"""The two seals, which also enforce the file rules.

    namespace_seal   view, hardening, descriptors, sshconfig, placeholders; all through mountapi
                     lapses, which notices a mount that has gone
    landlock_seal    grants, through landlock
    both             account, capabilities, filters, waysout, temporary

Each decides in the keeper, where the host's files are in sight, and acts in init or in the
command's process, where nothing may be imported any more.
"""
