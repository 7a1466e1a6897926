"""An episode in words, step by step, for a terminal or a page."""

from collections.abc import Iterator
from typing import NamedTuple

from perdure.core.items import reasoning_of, text_of, type_of
from perdure.core.text import count, ending_of
from perdure.core.types import EpisodeId, Json
from perdure.journal.episode import Episode
from perdure.journal.journal import Journal
from perdure.journal.record import Record
from perdure.recipe.rows import params_of, prompt_of
from perdure.sandboxes import archives

_SHOWN_LOGS = ("build.log", "agent/output.txt", "verifier/test-stdout.txt")


class Entry(NamedTuple):
    label: str | None
    """None for a step's heading."""
    text: str
    images: tuple[str, ...] = ()


class Transcript(NamedTuple):
    id: EpisodeId
    entries: list[Entry]
    closing: str


async def transcript(journal: Journal, id: EpisodeId) -> Transcript:
    row = (await journal.row(await journal.plan_of(id), id.task)).fields
    entries, turn = [Entry(None, "prompt")], 0
    if instructions := params_of(row).get("instructions"):
        entries.append(Entry("instructions", instructions))
    entries += map(_item, prompt_of(row))
    for record in await journal.records(id):
        turn = 0 if record.restarted else turn + (record.reply is not None)
        entries += _step(record, turn)
    episode = await journal.as_judged(id)
    last = episode.failure.logs if episode.failure else episode.logs
    for logs in filter(None, (episode.agent_logs, last)):
        entries.append(Entry(None, "logs"))
        for info, content in archives.members(await journal.files(id.run).get(logs)):
            shown = f"\n{ending_of(content.decode(errors='replace'), 4000)}"
            entries.append(Entry("file", info.name + shown * (info.name in _SHOWN_LOGS)))
    return Transcript(id, entries, _closing(episode))


def _closing(episode: Episode) -> str:
    if not episode.ended:
        return f"Not finished. Its next step is {episode.due}."
    if episode.failure:
        return f"Failed at {episode.failure.step}: {episode.failure.cause}"
    reward = f"Reward {episode.verdict.reward:g}" if episode.verdict else "Not verified"
    return f"{reward}, after {count(episode.turns, 'turn')}: {episode.termination}."


def _step(record: Record, turn: int) -> Iterator[Entry]:
    name = f"model · turn {turn}" if record.reply else record.step.replace("_", " ")
    name += ", from the record" * record.replayed
    retried = f", attempt {record.retries + 1}" if record.retries else ""
    if record.failure and record.step == "outcome":
        yield Entry(None, f"failed · {record.failure.step} · {record.failure.kind}")
        yield Entry("cause", record.failure.cause)
    elif record.step != "outcome":
        yield Entry(None, f"{name} ({record.seconds:.2f} s{retried})")
    if record.lost:
        yield Entry("state lost", record.lost.cause)
    if record.rebuilt or record.restarted:
        yield Entry("recovery", "rebuilt by replay" if record.rebuilt else "begun again")
    yield from map(_item, record.observation + record.prompt + record.items)
    if record.tool_error:
        cause = f": {record.trouble.cause}" if record.trouble else ""
        yield Entry("tool error", record.tool_error + cause)
    if record.termination:
        yield Entry("ending", record.termination)
    if verdict := record.verdict:
        yield Entry("reward", f"{verdict.reward:g}{' (masked)' * verdict.mask_sample}")
    if record.left_open:
        yield Entry("left open", record.left_open)


def _item(item: Json) -> Entry:
    match kind := type_of(item):
        case "message":
            return _content(item["role"], item["content"])
        case "reasoning":
            return Entry("reasoning", reasoning_of(item))
        case "function_call":
            return Entry("call", f"{item['name']}({item['arguments']})")
        case "function_call_output":
            return _content("result", item["output"])
    return Entry("item", kind)


def _content(label: str, content: str | list[Json]) -> Entry:
    if isinstance(content, str):
        return Entry(label, content)
    text = "\n".join(text_of([part]) or f"[{part.get('type')}]" for part in content)
    return Entry(label, text, tuple(str(p["image_url"]) for p in content if "image_url" in p))
