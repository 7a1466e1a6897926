"""The example plug-ins, installed as a user would install them."""

import shutil
import subprocess
import sys

from tests.support.manual import ROOT

EXAMPLE = ROOT / "examples/plugins"


def installed(folder):
    """Give the variables with which a command finds the package."""
    source = shutil.copytree(EXAMPLE, folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", "--target", folder / "site", source], check=True)
    shutil.rmtree(source)
    return {"PYTHONPATH": str(folder / "site")}
