#!/bin/sh
# Run a command with the mounts of a hybrid host that has no service manager: v1 hierarchies under
# /sys/fs/cgroup, and beside them a cgroup v2 without controllers. Each stage starts the next.
set -eu

stage=$1
shift
case $stage in
start)
    # `hybrid` passes no controller on, so its children have none.
    root=/sys/fs/cgroup/hybrid/$$
    mkdir -p "$root"
    status=0
    unshare --mount sh "$0" mount-v1 "$root" "$@" || status=$?
    # What the command leaked keeps its cgroup, as on a real host.
    rmdir "$root/caller" "$root" 2>/dev/null || true
    exit "$status"
    ;;
mount-v1)
    echo 0 >"$1/cgroup.procs"
    shift
    umount --lazy /sys/fs/cgroup
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    mkdir /sys/fs/cgroup/unified /sys/fs/cgroup/freezer /sys/fs/cgroup/systemd
    # Only the first cgroup namespace may create a v1 hierarchy. A controller can be in just one
    # hierarchy, and the guest's own v2 tree holds the others.
    mount -t cgroup -o freezer cgroup /sys/fs/cgroup/freezer
    mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
    exec unshare --cgroup sh "$0" mount-v2 "$@"
    ;;
mount-v2)
    mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified
    mount -o remount,ro /sys/fs/cgroup
    mount -t tmpfs -o mode=755 tmpfs /run
    mkdir /sys/fs/cgroup/unified/caller
    echo 0 >/sys/fs/cgroup/unified/caller/cgroup.procs
    exec "$@"
    ;;
esac
