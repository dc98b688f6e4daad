"""Choosing the layers that seal and confine a run."""

from __future__ import annotations

import os

from sandbox_platform.contract import Backend, Layer, Refused, Request, Seal, Unavailable


def create(seal: str, request: Request, backend: Backend) -> Seal:
    for path in request.hide:
        if os.path.realpath(path) in ("/proc", "/dev"):
            raise Refused(f"--hide {path}: a command cannot start without it; name paths in it")
    if seal == "namespaces":
        from sandbox_platform.linux.seal.namespace_seal import NamespaceSeal

        layers: list[Layer] = [NamespaceSeal(request, backend)]
        if request.confines_network:
            from sandbox_platform.linux.net import namespace_layer

            try:
                layers.append(namespace_layer(request))
            except BaseException:
                layers[0].release()
                raise
        return Seal(seal, _admit_remote_engines(layers, request), owns_pids=True)
    if seal == "landlock":
        from sandbox_platform.linux.seal.landlock_seal import layers_for

        return Seal(seal, _admit_remote_engines(layers_for(request), request))
    return Seal(seal, _unsealed(request))


def _admit_remote_engines(layers: list[Layer], request: Request) -> list[Layer]:
    """A container engine that is reached over the network has no socket to cover."""
    from sandbox_platform.linux.seal.host_services import ENGINE_VARIABLES

    for name in ENGINE_VARIABLES:
        is_remote = request.environ.get(name, "").startswith(("tcp://", "ssh://"))
        if is_remote and not request.confines_network:
            layers[0].open_ways.append(f"a container engine, through ${name}")
            layers[0].notices.append(f'"clean" does not cover work started through ${name}')
    return layers


def _unsealed(request: Request) -> list[Layer]:
    if request.confines_files or request.confines_network:
        raise Unavailable("file and network rules need a seal")
    layers: list[Layer] = []
    if request.user:
        from sandbox_platform.linux.seal.account import Account, AccountLayer

        layers.append(AccountLayer(Account(request)))
    if request.protect:
        from sandbox_platform.posix.pathrules import unprotected

        layers.append(Layer())
        layers[-1].notices.append(unprotected(request.protect, "without a seal"))
    return layers


def explain_refusal(error: OSError) -> Unavailable:
    from sandbox_platform.linux.seal.refusal import explain

    return explain(error)
