import errno

import perdure
from perdure.journal.folder import FolderStore
from tests.support.history import eventually
from tests.support.tasks import task


async def test_a_reply_held_through_a_full_disk_outlives_its_attempt(home, model, monkeypatch):
    create, refused = FolderStore.create, []

    async def full(store, key, data):
        if b'"kind":"replied"' in data:
            refused.append(key)
            raise OSError(errno.ENOSPC, "No space left on device")
        return await create(store, key, data)

    monkeypatch.setattr(FolderStore, "create", full)
    async with perdure.connect(home=home, model_url=model.url) as client:
        await client.run("counter", [task(1)], id="held")
        await eventually(lambda: len(refused) > 1)
    monkeypatch.setattr(FolderStore, "create", create)
    async with perdure.connect(home=home, model_url=model.url) as client:
        assert [outcome.reward async for outcome in await client.attach("held")] == [1]

    assert len(model.requests) == 3
