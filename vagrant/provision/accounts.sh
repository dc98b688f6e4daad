#!/bin/sh
# Make the accounts that tests run as, and mark this Linux machine as one that rough tests may harm.
# It also works in a chroot, where no service manager answers.
set -eu

for account in tester cronjob runner; do
    id "$account" >/dev/null 2>&1 || useradd --create-home --shell /bin/bash "$account"
done

# tester and runner keep a user manager without logging in; cronjob never has one.
mkdir -p /var/lib/systemd/linger
touch /var/lib/systemd/linger/tester /var/lib/systemd/linger/runner
if [ -d /run/systemd/system ]; then
    loginctl enable-linger tester runner
fi

echo 'runner ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/runner
chmod 440 /etc/sudoers.d/runner

echo 'This machine is disposable: rough tests may run here.' >/etc/sandbox-test-guest
