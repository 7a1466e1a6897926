"""A run's large files, stored under their digests: task folders, artifacts and logs."""

import asyncio
import hashlib
from dataclasses import dataclass

from perdure.core.errors import DamagedJournal
from perdure.journal.store import Store


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@dataclass(frozen=True)
class Files:
    store: Store
    run: str

    async def put(self, data: bytes) -> str:
        digest = await asyncio.to_thread(digest_of, data)
        await self.store.create(f"{self.run}/files/{digest}", data)
        return digest

    async def get(self, digest: str) -> bytes:
        data = await self.store.get(key := f"{self.run}/files/{digest}")
        if data is None or await asyncio.to_thread(digest_of, data) != digest:
            name = f"{self.store.url}/{key}"
            raise DamagedJournal(f"{name} is missing or damaged. Restore it from a backup.")
        return data

    async def remember(self, name: str, data: bytes) -> bytes:
        """Store a step's result by name for its later attempts, and give the first one stored."""
        won = await self.store.create(f"{self.run}/names/{name}", (await self.put(data)).encode())
        return data if won else await self.recall(name) or b""

    async def recall(self, name: str) -> bytes | None:
        digest = await self.store.get(f"{self.run}/names/{name}")
        return None if digest is None else await self.get(digest.decode())
