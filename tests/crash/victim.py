"""The perdure command, with tripwires: it tells the ledger of each write, and waits for a word.

Nothing else is changed. The word may be "lose", for a write that lands but seems to have failed.
"""

import json
import os
import socket
from pathlib import Path


def tell(**event):
    with socket.create_connection(("127.0.0.1", int(os.environ["LEDGER_PORT"]))) as line:
        line.sendall(json.dumps(event | {"pid": os.getpid()}).encode() + b"\n")
        return line.makefile().readline().strip()


def _about(path, data):
    if path.parent.name == "log":
        return {"kind": "log"}
    if path.parent.parent.name != "episodes":
        return {"kind": "plan"}
    kind = json.loads(data.partition(b"\n")[2])["step"]
    # Every turn but the last is a model call and one tool call, after the seed and the agent.
    step = f"{kind} {int(path.name) // 2}" if kind in ("model", "tool") else kind
    return {"kind": kind, "step": step, "task": int(path.parent.name.partition(".")[0])}


def main():
    from perdure.cli.app import main
    from perdure.journal import folder

    create, replace = folder._create, Path.replace

    def watched_create(path, data):
        about = _about(path, data)
        tell(what="writing", **about)
        won = create(path, data)
        if tell(what="recorded", **about) == "lose":
            raise OSError("the reply was lost")
        return won

    def watched_replace(draft, target):
        tell(what="writing", kind=target.name)
        return replace(draft, target)

    folder._create, Path.replace = watched_create, watched_replace
    # The model's ledger tells workers apart by their keys.
    os.environ["OPENAI_API_KEY"] = f"key-of-process-{os.getpid()}"
    main()


if __name__ == "__main__":
    main()
