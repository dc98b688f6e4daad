#!/bin/sh
# Install what the tests use on a Linux machine, with Python 3.11 where the default is older.
set -eu
cd "$(dirname "$0")"

python_is_old() {
    ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'
}

apt_install() {
    missing=
    for package in "$@"; do
        if [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" != installed ]; then
            missing="$missing $package"
        fi
    done
    [ -n "$missing" ] || return 0
    apt-get update
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install --yes \
        --no-install-recommends $missing
}

debian_family() {
    # shellcheck disable=SC2046
    apt_install apparmor $(grep -v '^#' packages-debian.txt)
    if python_is_old; then
        # Ubuntu 22.04's own python3.11 is a release candidate.
        apt_install software-properties-common gnupg
        add-apt-repository --yes ppa:deadsnakes/ppa
        apt_install python3.11 python3.11-dev python3.11-venv
    fi
    # pip builds pystemd from source.
    python3 -c 'import pystemd' 2>/dev/null || apt_install libsystemd-dev pkg-config python3-dev
}

red_hat_family() {
    [ -e /etc/fedora-release ] || dnf install --assumeyes epel-release # for screen
    dnf install --assumeyes at bubblewrap cronie crun fuse3 gcc git iproute less make nodejs \
        openssh-clients pkgconf-pkg-config polkit procps-ng psmisc python3-devel screen strace \
        sudo systemd-devel systemd-pam tmux util-linux vim-minimal
    if python_is_old; then
        dnf install --assumeyes python3.11 python3.11-devel
    fi
}

if command -v apt-get >/dev/null; then debian_family; else red_hat_family; fi
