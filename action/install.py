"""A private installation of the action's own `sandbox`, which the run will be unable to change."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]


def install(folder: Path) -> Path:
    """Returns its interpreter. What the system already has is not downloaded again."""
    venv.create(folder, system_site_packages=True, symlinks=True)
    python = folder / "bin/python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    if not any(Path(entry, "pip").is_dir() for entry in sys.path):
        _quietly(python, "-Im", "ensurepip")
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text())
    needed = project["project"]["dependencies"]
    _quietly(python, "-Im", "pip", "install", "--quiet", "--disable-pip-version-check", *needed)
    # Copied, not built: a build would write to the action's folder, and download a builder.
    for name, source in project["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(SOURCE / source, packages / name)
    return python


def _quietly(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
