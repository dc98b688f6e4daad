#!/bin/bash
# In the guest: build the Dockerfile recipe with a container engine as Debian ships it, and run the
# recipe and check.py under the engine's default profile. Usage: in-engine.sh docker|podman SEAL...
set -euo pipefail
engine=$1
shift

if [ "$engine" = docker ] && [ "$EUID" != 0 ]; then
    export DOCKER_HOST=unix://$XDG_RUNTIME_DIR/docker.sock
    systemd-run --user --quiet --unit docker --property Type=notify --property NotifyAccess=all \
        --property Delegate=yes --property TimeoutStartSec=600 --setenv "PATH=$PATH" \
        /usr/share/docker.io/contrib/dockerd-rootless.sh
fi

# Rootless Podman's network copies the host's routes, and the guest has none.
network=()
[ "$engine" = docker ] || [ "$EUID" = 0 ] || network=(--network none)

$engine import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' \
    /srv/base/python.tar docker.io/library/python:3.13-slim
$engine build "${network[@]}" --file examples/ci/Dockerfile --tag agent .

# The recipe's entry point, as pid 1. `docker stop` must end a daemon, and be told as a cancellation.
$engine run "${network[@]}" --detach --name job agent sh -c '(setsid sleep 55 &); echo up; sleep 55'
until $engine logs job 2>&1 | grep -qx up; do
    [ "$($engine inspect --format '{{.State.Running}}' job)" = true ]
done
$engine stop --time 100 job
$engine logs job 2>&1 | grep 'verified gone'
[ "$($engine inspect --format '{{.State.ExitCode}}' job)" = 143 ]

$engine run "${network[@]}" --rm --env SANDBOX_TEST_SLOWDOWN --entrypoint python3 agent \
    /opt/sandbox/tests/hosts/check.py subreaper "$@"
