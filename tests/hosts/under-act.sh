#!/bin/bash
# In the guest's runner shape: run the `action` job of our own workflow with act, on this machine.
set -euo pipefail
cp -R /srv/checkout ~/work
cd ~/work
git init --quiet
git add --all
git -c user.name=test -c user.email=test@example.invalid commit --quiet --message all
PATH=$PATH:/srv/act/bin act push --workflows .github/workflows/ci.yml --job action --action-offline-mode \
    --platform ubuntu-24.04=-self-hosted --no-cache-server --container-daemon-socket - \
    --artifact-server-addr 127.0.0.1 --cache-server-addr 127.0.0.1 | tee ~/act.log
grep -o 'chose [a-z]* [a-z]*$' ~/act.log | tail -1
