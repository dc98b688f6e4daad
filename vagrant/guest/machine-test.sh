#!/bin/sh
# Run the tests on a Vagrant machine, passing the arguments to pytest. For each account it prints
# "machine-result ACCOUNT BACKEND RESULT", which the host collects.
set -eu
cd "$(dirname "$0")/../.."

# test_as ACCOUNT PYTEST_ARGUMENT..., where $enter runs a command as that account.
test_as() {
    account=$1
    shift
    report=/tmp/report-$account.json
    $enter sandbox run --quiet --report "$report" -- true || true
    backend=$(sed -n 's/.*"backend": *"\([a-z]*\)".*/\1/p' "$report") || backend=
    result=passed
    # shellcheck disable=SC2086
    $enter python3 -m pytest -o "cache_dir=/tmp/pytest-cache-$account" -m "$markers" $files "$@" ||
        result=FAILED
    echo "machine-result $account ${backend:-none} $result"
}

files=
if [ "$(uname)" = Darwin ]; then
    PATH=$HOME/venv/bin:/opt/homebrew/bin:$PATH
    enter=
    markers="not rough and not agents"
    test_as "$(id -un)" "$@"
    exit
fi

export SANDBOX_TEST_GUEST=1
markers="not agents"
if [ "$SANDBOX_TEST_SLOWDOWN" != 1 ]; then
    # The whole suite takes an emulated machine hours, so it runs what needs a machine.
    markers="(rough or smoke) and not long and not agents"
    files=$(grep -rlwE 'rough|smoke' tests --include='test_*.py' --exclude-dir=harnesses)
fi
chown -R tester: .
if [ -z "$(swapon --show)" ]; then # the tests of --memory show that a run cannot swap past it
    fallocate --length 512M /swap && chmod 600 /swap && mkswap /swap >/dev/null && swapon /swap
fi
# PAM opens no session for a process that is in one already, so leave ssh's.
enter="systemd-run --quiet --scope vagrant/guest/in-shape root"
test_as root "$@"
[ "$SANDBOX_TEST_SLOWDOWN" = 1 ] || markers="smoke and $markers"
enter="systemd-run --quiet --scope vagrant/guest/in-shape user"
test_as tester "$@"
