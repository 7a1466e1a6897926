"""Programs that are not Python packages: taken from PATH, else fetched once from conda-forge."""

import asyncio
import fcntl
import shutil
import sys
from pathlib import Path

import platformdirs

from perdure.core.errors import BadInput


async def find_program(name: str, package: str) -> Path:
    """The path of the program `name`. `package` is the conda-forge match spec that provides it."""
    if found := shutil.which(name):
        return Path(found)
    prefix = platformdirs.user_cache_path("perdure") / name
    complete = prefix / ".complete"
    if not complete.exists():
        try:
            prefix.mkdir(parents=True, exist_ok=True)
            with prefix.with_suffix(".lock").open("w") as lock:
                await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
                if not complete.exists():
                    print(f"Fetching {name} from conda-forge into {prefix}", file=sys.stderr)
                    await _install(package, prefix)
                    complete.touch()
        except Exception as error:  # rattler's errors share no base class
            raise BadInput(
                f"Could not fetch {name} from conda-forge: {error}\n"
                f"Check the network, or put `{name}` on PATH."
            ) from error
    return prefix / "bin" / name


async def _install(package: str, prefix: Path) -> None:
    import rattler

    host = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=host)
    await rattler.install(records, target_prefix=prefix, show_progress=False)
