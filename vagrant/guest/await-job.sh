#!/bin/sh
# Finish booting, tell the host, and hand over to the agent on the job's disk.
# The host saves the machine's state while this script waits in `read`.
set -eu

fallocate --length 512M /swap
chmod 600 /swap
mkswap --quiet /swap
swapon /swap
modprobe --all fuse veth tun overlay

systemctl is-system-running --wait >/dev/null || systemctl --failed
systemctl start "user@$(id -u tester).service" "user@$(id -u runner).service" polkit.service
udevadm settle
python3 -c 'import click, psutil, pytest'
sync

exec 3<>/dev/virtio-ports/job
echo ready >&3
read -r _ <&3

# What was read from this disk before the state was saved belongs to another job.
blockdev --flushbufs /dev/vdb
mount -t ext4 -o noatime /dev/vdb /srv
exec python3 /srv/agent.py
