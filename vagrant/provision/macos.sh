#!/bin/sh
# Install Python, the checkout and the test tools in ~/venv, on a Mac that has Homebrew.
set -eu
checkout=$(cd "$(dirname "$0")/../.." && pwd)
PATH=/opt/homebrew/bin:$PATH

brew install python@3.13 node tmux
python3.13 -m venv "$HOME/venv"
"$HOME/venv/bin/pip" install --quiet --editable "${checkout}[dev]"
