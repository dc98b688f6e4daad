"""The gateway: the only way out of a run whose network is confined. It is the same on every OS.

    `program`        the process: loads its code, takes its sockets, and says that it is ready
    a front end      learns where a connection is meant to go: `proxy` from an HTTP request, or
                     one of the platform's from the stand-in address that `dns` gave out
    `core.Gateway`   checks that against the allowed hosts, and counts it in the `traffic`
    `dial`           resolves, applies the `rules` on addresses, connects (or asks an `upstream`)
    `pump`           copies both ways, once `sni` has checked the name in a TLS handshake
    `inspection`     takes its place for the hosts of `--secret` and `--allow-request`
    `tokens`         counts what models' replies have used, where TLS is ended here
    `backlog`        knows what is still on its way when the run is over

It has a thread for each connection. Of this package its keeper needs only `protocol`.
"""
