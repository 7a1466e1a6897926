"""Runs this suite where nothing but loopback can be reached, since its programs call home."""

import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.compare import isolation
from deploy.local_model.server import serve
from tests.support.processes import Shell

if __name__ == "__main__":
    if isolation.entered():
        isolation.raise_loopback()
        sys.exit(
            pytest.main(
                [
                    "-q",
                    "-o",
                    "timeout=900",
                    "-W",
                    "ignore::pytest.PytestAssertRewriteWarning",
                    *(sys.argv[1:] or [str(Path(__file__).parent)]),
                ]
            )
        )
    # The model, llama.cpp and Temporal are fetched while there still is a network.
    with serve(), tempfile.TemporaryDirectory() as folder, Shell(folder) as shell:
        shell.up()
    sys.exit(isolation.rerun())
