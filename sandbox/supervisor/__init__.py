"""The processes that stand between the caller and the command.

    caller
     └─ client           `sandbox run`, or the program that calls the library
         └─ keeper       own session; deadline, teardown, verification, record, report
             ├─ sides    whatever can block: snapshot, relay, gateway, watchers, scribe
             └─ init     own session; reaps; pid 1 of the run's namespace, if it has one
                 └─ command    new session, inside the container

Channels join client and keeper, keeper and init, client and init, keeper and each side, and,
until its exec, keeper and command. A channel's end is how each learns of another's death.

    who dies or stalls    who ends the tree       who writes the report
    client                keeper                  keeper
    init                  keeper                  keeper
    keeper                client, else init       client
    client and keeper     init                    `sandbox gc` (the record)
    all three             the kernel or systemd, else `sandbox gc`
"""
