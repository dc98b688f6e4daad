#!/bin/sh
# Find Python 3.11 or later, and hand over to main.py. The system's comes first: root will run it,
# and the job's user cannot alter it.
set -eu

for python in /usr/bin/python3 python3 "${RUNNER_TOOL_CACHE:-/nonexistent}"/Python/3.*/*/bin/python3; do
    if "$python" -IS -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        # Not -I, which would keep the script's own folder off the path.
        exec "$python" -EsB "$(dirname "$0")/main.py"
    fi
done
echo '::error title=sandbox::Python 3.11 or later was not found; add actions/setup-python first'
exit 125
