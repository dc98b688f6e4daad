"""The systems that the guest can be."""

from dataclasses import dataclass

KERNEL_SUITES = {"6.12": "trixie", "6.1": "bookworm"}


@dataclass(frozen=True)
class System:
    suite: str = "trixie"
    kernel: str = "6.12"
    architecture: str = "amd64"
    python: str = "python3.13"
    more_packages: tuple[str, ...] = ()


DEFAULT = "debian-13"
SYSTEMS = {
    DEFAULT: System(),
    "debian-12": System(suite="bookworm", kernel="6.1", python="python3.11"),
    "arm64": System(architecture="arm64"),
    "engines": System(
        more_packages=(
            *("docker.io", "docker-cli", "rootlesskit", "slirp4netns", "uidmap"),
            *("buildah", "passt", "nftables", "runsc"),
        )
    ),
}
