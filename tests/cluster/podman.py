"""A podman of the suite's own, which pulls nothing and leaves the user's images alone."""

import ast
import json
import os
import sys
import tempfile
from pathlib import Path

import platformdirs
import pytest

from tests.cluster.tools import ROOT, from_debian, run

# No systemd, and limits that a nested container is allowed to set.
_ENGINE = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "{folder}/tmp"
[network]
network_config_dir = "{folder}/networks"
"""
_STORAGE = """
[storage]
driver = "overlay"
graphroot = "{folder}/graph"
runroot = "{folder}/run"
"""
BASE = "localhost/base"


class Podman:
    def __enter__(self):
        from_debian("podman", "runc")
        # Not pytest's folder, whose path can be too long for the sockets in it.
        self._folder = tempfile.TemporaryDirectory(prefix="podman-")
        self.folder, self.env = Path(self._folder.name), dict(os.environ)
        for name, text in {"CONTAINERS_CONF": _ENGINE, "CONTAINERS_STORAGE_CONF": _STORAGE}.items():
            (self.folder / name).write_text(text.format(folder=self.folder))
            self.env[name] = str(self.folder / name)
        self("import", _debian_with_python(), BASE)
        return self

    def __exit__(self, *_):
        self.clear()
        self("rmi", "--all", "--force")
        self._folder.cleanup()

    def __call__(self, *arguments):
        return run("podman", *arguments, env=self.env).strip()

    def clear(self):
        self("rm", "--all", "--force", "--time=0", "--volumes")

    def inspect(self, name):
        return json.loads(self("inspect", name))[0]

    def logs(self, name):
        return run("sh", "-c", 'podman logs "$0" 2>&1', name, env=self.env)

    def build(self, tag, *arguments):
        self("build", "--pull-never", "--network=host", f"--tag={tag}", *arguments)
        return tag

    def build_perdure(self):
        flags = f"--file={ROOT}/deploy/Dockerfile", f"--build-arg=BASE={BASE}"
        return self.build("localhost/perdure:0.1.0", *flags, *self._pip_secrets(), ROOT)

    def _pip_secrets(self):
        """Lead the build's pip to the index that this machine's pip uses."""
        listed = run(sys.executable, "-m", "pip", "config", "list").splitlines()
        ours = {}
        for line in sorted(listed, key=lambda line: line.startswith(":env:")):
            key, _, value = line.partition("=")
            ours[key.rpartition(".")[2]] = ast.literal_eval(value)
        theirs = {key: ours[key] for key in ("index-url", "proxy", "trusted-host") if key in ours}
        if "cert" in ours:
            theirs["cert"] = "/run/secrets/ca.pem"
            yield f"--secret=id=ca.pem,src={ours['cert']}"
        settings = self.folder / "pip.conf"
        settings.write_text("[global]\n" + "".join(f"{k} = {v}\n" for k, v in theirs.items()))
        yield f"--secret=id=pip.conf,src={settings}"


def _debian_with_python():
    """An archive that stands in for the official Python image."""
    archive = platformdirs.user_cache_path("perdure", ensure_exists=True) / "bookworm-python.tar"
    if not archive.exists():
        if os.geteuid() != 0:
            pytest.fail(f"debootstrap needs root to make {archive}.")
        from_debian("debootstrap")
        with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
            root, draft = Path(folder, "root"), Path(folder, "draft.tar")
            packages = "--include=python3,python3-venv,ca-certificates,curl"
            run("debootstrap", "--variant=minbase", packages, "bookworm", root)
            run("tar", "-C", root, "--exclude=*.deb", "-cf", draft, ".")
            draft.rename(archive)
    return archive
