#!/bin/sh
# with-libvirt.sh FOLDER COMMAND...: run a command beside a session libvirt daemon of its own.
# Both keep their files in FOLDER and have only loopback, and all ends when the command does.
set -eu

if [ "$$" != 1 ]; then
    exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh "$0" "$@"
fi

export HOME="$1" VAGRANT_HOME="$1/vagrant" VAGRANT_DOTFILE_PATH="$1/machines"
export XDG_RUNTIME_DIR="$1" XDG_CONFIG_HOME="$1" XDG_CACHE_HOME="$1" XDG_DATA_HOME="$1"
export PATH="$PATH:/usr/sbin" VAGRANT_DEFAULT_PROVIDER=libvirt
shift

ip link set lo up
# The box is emulated, and libvirt would try /dev/kvm all the same.
[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm
mkdir -p "$HOME/libvirt"
echo 'stdio_handler = "file"' >"$HOME/libvirt/qemu.conf"

# As uid 0 libvirt would be the system's daemon. Its client starts a session daemon when needed.
unshare --map-user=65534 --map-group=65534 "$@"
exit
