#!/bin/sh
# Install the checkout, pystemd and the test tools in /opt/sandbox, on a Linux machine.
set -eu
checkout=$(cd "$(dirname "$0")/../.." && pwd)
umask 022

ln -sf "$checkout/vagrant/guest/in-shape" /usr/local/bin/in-shape

# The box made of the QEMU guest has all this from Debian's packages, and no network.
if python3 -I -c 'import pystemd, pytest, sandbox' 2>/dev/null; then
    exit 0
fi

python=$(command -v python3.11 || command -v python3)
"$python" -m venv /opt/sandbox
/opt/sandbox/bin/pip install --quiet --editable "${checkout}[systemd,dev]"
