"""Serve a small model on this machine until Ctrl-C, and print its base URL."""

import argparse
import signal
import sys

from deploy.local_model.server import DEFAULT, serve
from perdure.core.errors import PerdureError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m deploy.local_model", description=__doc__)
    parser.add_argument("--model", default=DEFAULT, help=f"a SmolLM2 model (default: {DEFAULT})")
    parser.add_argument("--port", type=int, help="a port on 127.0.0.1 (default: a free one)")
    options = parser.parse_args()
    try:
        with serve(options.model, options.port) as url:
            print(url, flush=True)
            while True:
                signal.pause()
    except PerdureError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
