#!/bin/sh
# Turn a fresh Debian tree into the QEMU guest. Runs in its chroot, from a copy of the recipe files.
set -eu
cd "$(dirname "$0")"

sh ../provision/accounts.sh

echo guest >/etc/hostname
printf '127.0.0.1 localhost guest\n::1 localhost\n' >/etc/hosts
: >/etc/resolv.conf
echo '/dev/vda / ext4 noatime 0 0' >/etc/fstab
echo 'LANG=C.UTF-8' >/etc/default/locale

# The checkout arrives at /srv/checkout with each job. A .pth file reaches `python3 -I` too.
printf '/srv/checkout\n/srv/checkout/platform\n' >/usr/lib/python3/dist-packages/sandbox-checkout.pth
cat >/usr/local/bin/sandbox <<'END'
#!/usr/bin/python3
import sys

from sandbox.__main__ import main

sys.exit(main())
END
chmod 755 /usr/local/bin/sandbox
ln -s /srv/checkout/vagrant/guest/in-shape /usr/local/bin/in-shape
install -d -m 1777 /results

install -m 755 await-job.sh /usr/local/sbin/await-job
install -m 644 job.service /etc/systemd/system/job.service
systemctl enable job.service

# Linux rewrites its scheduler's code when the first CPU quota is set and when the last is lifted.
# QEMU before 8.1 can go on emulating the half-written code, and the guest panics with "int3".
# So one quota is always there, on a slice that holds nothing.
printf '[Slice]\nCPUQuota=100%%\n[Install]\nWantedBy=slices.target\n' >/etc/systemd/system/quota.slice
systemctl enable quota.slice

# Setting the clock would fire every timer in the middle of a test.
for timer in /usr/lib/systemd/system/*.timer; do
    systemctl mask "$(basename "$timer")"
done
# tmp.mount would charge files in /tmp to a run's memory limit.
systemctl mask tmp.mount apparmor.service e2scrub_reap.service getty.target getty-static.service \
    serial-getty@.service ldconfig.service systemd-binfmt.service systemd-firstboot.service \
    systemd-hwdb-update.service systemd-journal-catalog-update.service systemd-pstore.service
systemctl disable ssh.service podman.service podman.socket podman-auto-update.service \
    podman-restart.service podman-clean-transient.service
systemctl set-default multi-user.target

echo 'MODULES=list' >/etc/initramfs-tools/conf.d/guest
printf '%s\n' virtio_pci virtio_blk virtio_console ext4 >/etc/initramfs-tools/modules
for modules in /usr/lib/modules/*; do
    version=$(basename "$modules")
    mkinitramfs -o /boot/initrd "$version"
    cp "/boot/vmlinuz-$version" /boot/kernel
done
