import asyncio
import json

import pytest
from hypothesis import given
from pydantic import RootModel

from perdure.core.errors import BadInput, DamagedJournal
from perdure.core.types import EpisodeId, Failure, Verdict
from perdure.journal.delta import diff, patched
from perdure.journal.envelope import NewerFormat, seal
from perdure.journal.episode import EpisodeState
from perdure.journal.folder import FolderStore
from perdure.journal.journal import Journal
from perdure.journal.lifecycle import next_step
from perdure.journal.record import (
    AgentOpened,
    Ended,
    ResourcesClosed,
    Seeded,
    Verified,
)
from tests.support.values import json_values

ID = EpisodeId("run", 0, 0)


def seed(n=0):
    return Seeded(environment={"set": {"n": n}})


async def test_of_many_writers_one_wins_and_all_get_its_record(tmp_path):
    writers = (Journal(FolderStore(tmp_path)).append(EpisodeState(ID), seed(n)) for n in range(20))
    episodes = await asyncio.gather(*writers)

    assert len({episode.environment.state["n"] for episode in episodes}) == 1
    assert [path.name for path in (tmp_path / "run/episodes/0.0").iterdir()] == ["000000"]


async def test_a_record_is_synced_before_it_is_named_and_its_name_after(tmp_path, monkeypatch):
    named_at_sync = []
    monkeypatch.setattr("os.fsync", lambda _: named_at_sync.append((tmp_path / "key").exists()))
    await FolderStore(tmp_path).create("key", b"data")

    assert named_at_sync == [False, True]


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (lambda data: data.replace(b'"n":0', b'"n":1'), DamagedJournal),
        (lambda data: data[:-5], DamagedJournal),
        (lambda data: b"", DamagedJournal),
        (lambda data: data.replace(b'"format": 2', b'"format": 99'), NewerFormat),
    ],
)
async def test_a_changed_or_newer_record_is_refused_by_name(tmp_path, damage, error):
    await Journal(FolderStore(tmp_path)).append(EpisodeState(ID), seed())
    path = tmp_path / "run/episodes/0.0/000000"
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises(error, match="run/episodes/0.0/000000"):
        await Journal(FolderStore(tmp_path)).episode(ID)


@pytest.mark.parametrize("newer", [{"kind": "judged"}, {"kind": "seeded", "roles": []}])
async def test_a_whole_record_with_an_unknown_kind_or_field_is_called_newer(tmp_path, newer):
    data = seal(RootModel(newer)).data
    await FolderStore(tmp_path).create("run/episodes/0.0/000000", data)

    with pytest.raises(BadInput, match="000000 is whole, but a newer Perdure.*Upgrade"):
        await Journal(FolderStore(tmp_path)).episode(ID)


async def test_a_record_that_temporal_was_told_of_must_be_there(tmp_path):
    journal = Journal(FolderStore(tmp_path))
    episode = await journal.append(EpisodeState(ID), seed())

    journal.check_position(episode, 1, episode.digest)
    for position, digest in ((2, episode.digest), (1, "another")):
        with pytest.raises(DamagedJournal, match="missing or was replaced"):
            journal.check_position(episode, position, digest)


async def test_a_record_written_into_a_gap_does_not_join_the_later_ones_on(tmp_path):
    journal = Journal(FolderStore(tmp_path))
    await journal.append(await journal.append(EpisodeState(ID), seed()), AgentOpened())
    (tmp_path / "run/episodes/0.0/000000").unlink()
    await journal.append(EpisodeState(ID), seed(1))

    with pytest.raises(DamagedJournal, match="000000 is missing or was replaced"):
        await journal.episode(ID)


def test_a_failure_after_the_verdict_leaves_the_score():
    late = Failure(step="verify", kind="cancelled", cause="late")
    episode = EpisodeState(ID).after(Verified(verdict=Verdict(0.5)), "", 0)
    for closing in (ResourcesClosed, Ended):
        episode = episode.after(closing(failure=late), "", 0)

    assert (episode.verdict.reward, episode.failure, next_step(episode)) == (0.5, None, None)


@given(json_values, json_values)
def test_a_delta_gives_exactly_the_new_value_and_leaves_the_old(old, new):
    before = json.dumps(old)

    assert json.dumps(patched(old, diff(old, new))) == json.dumps(new)
    assert json.dumps(old) == before


def test_a_delta_holds_only_what_grew():
    old = {"log": ["a" * 1000], "text": "b" * 1000, "files": {"x": "c" * 1000}, "n": [1]}
    new = {"log": [*old["log"], "d"], "text": old["text"] + "e", "files": old["files"] | {"y": 1}}

    assert diff(old, new | {"n": [True]}) == {
        "keys": {
            "log": {"append": ["d"]},
            "text": {"append": "e"},
            "files": {"keys": {"y": {"set": 1}}},
            "n": {"set": [True]},
        }
    }
