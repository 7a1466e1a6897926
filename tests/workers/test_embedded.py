import shutil

import psutil
import pytest

from perdure.workers.embedded import Embedded
from tests.support.processes import until

pytestmark = pytest.mark.slow


def temporal_of(process):
    return next((p for p in process.family() if p.name() == "temporal"), None)


def test_the_server_is_on_loopback_is_restarted_and_stops_after_its_last_user(alone):
    embedded = Embedded(alone.folder / ".perdure")
    first, settings = alone.up()
    second, joined = alone.up()
    server = temporal_of(first)
    listening = [c.laddr.ip for c in server.net_connections() if c.status == psutil.CONN_LISTEN]
    assert set(listening) == {"127.0.0.1"}
    assert (joined, temporal_of(second)) == (settings, None)

    first.kill()
    server.kill()
    until(lambda: temporal_of(second))
    assert embedded.running().address == settings["TEMPORAL_ADDRESS"]

    second.kill()
    until(lambda: embedded.running() is None)


async def test_a_home_keeps_its_ports_and_a_copy_of_it_takes_others(tmp_path):
    async def ports(home):
        async with Embedded(tmp_path / home).use() as used:
            return used

    first = await ports("original")
    shutil.copytree(tmp_path / "original", tmp_path / "copy")

    assert await ports("original") == first != await ports("copy")
