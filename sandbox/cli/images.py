"""`sandbox image`."""

from __future__ import annotations

import os
import warnings
from typing import Any

import click

from sandbox.cli.app import given_options, run_options
from sandbox.cli.display import complain, json_option, print_json, print_lines, print_table
from sandbox.features.images import references, upkeep
from sandbox.features.images.store import Store
from sandbox.units import format_size

_STEP_OPTIONS = ("net", "allow_host", "timeout", "memory", "cpus", "pids")
_tag_option = click.option("--tag", "-t", metavar="NAME", help="Give the image this name.")


@click.group(no_args_is_help=False)
def image() -> None:
    """Pull, build, list and remove images."""


def _print_id(image_id: str, as_json: bool) -> None:
    if as_json:
        print_json({"id": image_id})
    else:
        print_lines([image_id])


@image.command()
@click.argument("ref")
@_tag_option
@json_option
def pull(ref: str, tag: str | None, as_json: bool) -> None:
    """Fetch an image, or its newest version, and print its id.

    \b
    Examples:
      sandbox image pull python:3.12-slim
      sandbox image pull --tag base docker-archive:base.tar
    """
    name = references.own_name(tag) if tag else None
    pulled = references.resolve(ref, complain, store := Store(), refresh=True)
    if name:
        store.name(pulled, name)
    _print_id(pulled.id, as_json)


@image.command(params=[each for each in run_options() if each.name in _STEP_OPTIONS])
@click.argument("context", type=click.Path(), default=".")
@click.option("--file", "-f", type=click.Path(), help="Default: Dockerfile in CONTEXT.")
@_tag_option
@click.option("--build-arg", metavar="NAME[=VALUE]", multiple=True, help="Set an ARG.")
@click.option("--target", metavar="STAGE", help="Build this stage. Default: the last.")
@click.option("--no-cache", is_flag=True, help="Take every step again.")
@json_option
def build(
    context: str,
    file: str | None,
    tag: str | None,
    build_arg: tuple[str, ...],
    target: str | None,
    no_cache: bool,
    as_json: bool,
    **values: object,
) -> None:
    """Build an image from a Dockerfile, and print its id.

    Each RUN is a run of its own, with the network rules and limits that are given here. Without
    network rules it reaches public names on ports 80 and 443.

    \b
    Examples:
      sandbox image build --tag task .
      sandbox image build --allow-host deb.debian.org:80 --timeout 10m .
    """
    from sandbox.library import images

    warnings.showwarning = lambda message, *_: complain(f"notice: {message}")
    arguments = {name: os.environ[name] for name in build_arg if name in os.environ}
    arguments |= dict(each.split("=", 1) for each in build_arg if "=" in each)
    options: dict[str, Any] = given_options(values)
    built = images.build(
        context, file, tag, arguments, target, cache=not no_cache, progress=complain, **options
    )
    _print_id(built, as_json)


@image.command()
@click.option("--all", "-a", "everything", is_flag=True, help="Also those that have no name.")
@json_option
def ls(everything: bool, as_json: bool) -> None:
    """List the images. A layer that several share counts in the size of each."""
    listed = upkeep.listing(Store(), everything)
    if as_json:
        print_json(listed)
        return
    rows = [
        (name, each["id"][7:19], format_size(each["size"]), each["used_at"][:10])
        for each in listed
        for name in each["names"] or ["-"]
    ]
    print_table([("NAME", "ID", "SIZE", "USED"), *rows])


@image.command()
@click.argument("refs", nargs=-1, metavar="[REF...]")
@click.option("--unnamed", is_flag=True, help="Remove all snapshots and cached steps not in use.")
@json_option
def rm(refs: tuple[str, ...], unnamed: bool, as_json: bool) -> None:
    """Remove images, and the layers that no other needs. One that a run is using stays."""
    if not (refs or unnamed):
        raise click.UsageError("Give REF or --unnamed.", click.get_current_context())
    store, removed = Store(), []
    try:
        for ref in refs:
            removed.append(upkeep.remove(store, ref))
            print_lines([] if as_json else [f"removed {ref}"])
        for image_id in upkeep.remove_unnamed(store, 0) if unnamed else ():
            removed.append(image_id)
            print_lines([] if as_json else [f"removed {image_id}"])
    finally:
        if not upkeep.sweep(store):
            complain("an image is being added just now, so unused layers stay until `sandbox gc`")
    if as_json:
        print_json({"removed": removed})
