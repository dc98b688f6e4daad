"""launcher.py FOLDER: become the `sandbox` command that FOLDER/order.json describes."""

import json
import os
import sys
from pathlib import Path

folder = Path(sys.argv[1])
order = json.loads((folder / "order.json").read_text())
(folder / "order.json").unlink()

(folder / "pid.new").write_text(str(os.getpid()))
(folder / "pid.new").chmod(0o644)
(folder / "pid.new").rename(folder / "pid")

os.umask(order["umask"])
if sys.platform != "linux":
    os.dup2(1, 2)  # `sandbox` cannot tell there that both lead to the log, and needs them as one
python = str(folder / "venv/bin/python")
os.execve(python, [python, "-IB", "-m", "sandbox", *order["arguments"]], order["environment"])
