"""The demo's model behind the real Ollama."""

from tests.servers.real import ollama
from tests.support.manual import ROOT
from tests.support.processes import lines, write_rows


def test_the_demo_is_scored_and_an_episode_that_outgrows_a_small_context_says_so(alone):
    with ollama(alone.folder, 4096) as url:
        alone.run("run", "demo", "--model-url", url, "--output", "whole")
        alone.run(
            "run", "demo", "--model-url", url, "--output", "first", "--set", "agent.max_turns=1"
        )
    rows = lines(alone.folder / "whole/rollouts.jsonl")
    print("Ollama:", sum(row["reward"] for row in rows), "of", len(rows))
    assert len(rows) == 12 and any(row["reward"] for row in rows)
    assert "context_overflow" not in {row["perdure"]["termination"] for row in rows}

    # The first turn just fits. Ollama then drops so little that its count of tokens hardly moves.
    first = next(
        r
        for r in lines(alone.folder / "first/rollouts.jsonl")
        if r["perdure"]["termination"] == "max_turns"
    )
    task = lines(ROOT / "configs/demo.jsonl")[first["_ng_task_index"]]
    write_rows(alone.folder / "one.jsonl", [task])
    with ollama(alone.folder, first["response"]["usage"]["total_tokens"] + 8) as url:
        alone.run("run", "demo", "--model-url", url, "--output", "small", "--dataset", "one.jsonl")
    [row] = lines(alone.folder / "small/rollouts.jsonl")
    assert (row["perdure"]["termination"], row["perdure"]["turns"]) == ("context_overflow", 1)


def test_a_context_too_small_for_the_tasks_halts_the_run_until_it_is_raised(alone):
    with ollama(alone.folder, 256) as url:
        said = alone.run("run", "demo", "--model-url", url, "--output", "out", status=1)
    assert "OLLAMA_CONTEXT_LENGTH" in said.partition("Halted")[2]
    assert alone.status()["scored"] == 0 < alone.status()["pending"]

    with ollama(alone.folder, 4096) as url:
        alone.run("run", "demo", "--model-url", url, "--output", "out")
    assert alone.status()["scored"] == 12
