from support.network_runs import lasting_world, net, world  # noqa: F401
