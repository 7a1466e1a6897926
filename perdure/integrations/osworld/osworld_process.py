"""A program that runs OSWorld's steps, getters and metrics, with one JSON line in and out each.

It is a process of its own, perhaps under another Python, so it imports nothing of Perdure's.
"""

import inspect
import json
import os
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

_ALIASES = {"Speechify — Text to Speech", "Speechify — Voice AI Assistant"}
"""An extension that one task asks for has been renamed since. Gym takes either name too."""


def osworld(name: str) -> Any:
    return import_module(f"desktop_env.{name}")


def describe() -> Any:
    """Map each step, getter and metric to whether it needs the browser's or VLC's port."""
    steps = vars(osworld("controllers.setup").SetupController)
    getters = vars(osworld("evaluators.getters"))
    offered = {f"step {n[1:-6]}": f for n, f in steps.items() if n.endswith("_setup")}
    offered |= {f"getter {n[4:]}": f for n, f in getters.items() if n.startswith("get_")}
    offered |= {f"metric {n}": f for n, f in vars(osworld("evaluators.metrics")).items()}
    sources = {name: inspect.getsource(f) for name, f in offered.items() if inspect.isfunction(f)}
    return {name: "chromium_port" in text or "vlc_port" in text for name, text in sources.items()}


class Desktop:
    """What OSWorld's getters expect of its DesktopEnv."""

    vm_ip, vm_platform, current_use_proxy = "127.0.0.1", "Linux", False

    def __init__(self, ports: list[int], password: str, screen: list[int]) -> None:
        self.server_port, self.chromium_port, self.vlc_port = ports
        self.cache_dir, self.missing = str(Path.cwd()), False
        self.vm_screen_size = {"width": screen[0], "height": screen[1]}
        self.controller = osworld("controllers.python").PythonController(self.vm_ip, ports[0])
        self.setup_controller = osworld("controllers.setup").SetupController(
            self.vm_ip, *ports, self.cache_dir, password, *screen
        )
        self.controller.retry_times, self.controller.retry_interval = 1, 0
        self._get_file, self.controller.get_file = self.controller.get_file, self._noting_absence

    def step(self, type: str, parameters: Any) -> None:
        getattr(self.setup_controller, f"_{type}_setup")(**parameters)

    def score(self, func: str, result: Any, expected: Any, options: Any) -> float:
        self.missing, absent = False, None
        try:
            values = [self._get(result)]
            absent = self.missing
            values += [self._get(expected)] if expected else []
        except Exception as error:
            if absent is None and (self.missing or isinstance(error, FileNotFoundError)):
                return 0
            raise
        if func == "is_expected_installed_extensions":
            values[0] = [*values[0], *_ALIASES] if _ALIASES & set(values[0] or ()) else values[0]
        try:
            return float(getattr(osworld("evaluators.metrics"), func)(*values, **options))
        except Exception as error:
            # compare_pdf_images has decided on 0 by the time that it removes this folder twice.
            if absent or str(getattr(error, "filename", "")).endswith("temp_pdf_comparison"):
                return 0
            raise

    def _get(self, config: Any) -> Any:
        return getattr(osworld("evaluators.getters"), f"get_{config['type']}")(self, config)

    def _noting_absence(self, path: str) -> Any:
        data = self._get_file(path)
        self.missing |= data is None
        return data


def main() -> None:
    # OSWorld prints as it works.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for order in map(json.loads, sys.stdin):
        try:
            if order["what"] == "describe":
                answer = {"value": describe()}
            else:
                work = getattr(Desktop(**order["desktop"]), order["what"])
                answer = {"value": work(**order["fields"])}
        except Exception:
            answer = {"error": traceback.format_exc(limit=-2)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
