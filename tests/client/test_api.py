import asyncio

import pytest

import perdure
from tests.support.history import eventually
from tests.support.model import follows_the_prompt, stall_after
from tests.support.tasks import task, tasks


async def test_an_id_joins_the_episode_instead_of_sampling_again(client, model, home):
    first, second = await asyncio.gather(
        *(client.episode("counter", task(1), id="once") for _ in "ab")
    )
    async with perdure.connect(home=home, model_url=model.url) as other:
        third = await other.episode("counter", task(1), id="once")

    assert first.episode_id == "once.0.0"
    assert first.row == second.row == third.row
    assert len(model.requests) == 3


async def test_episodes_share_one_set_of_workers_that_attaching_leaves_alone(client):
    for seed in range(3):
        recipe = {"environment": "counter", "model": {"extra_body": {"seed": seed}}}
        outcome = await client.episode(recipe, task(1), id=f"seed-{seed}")
        run = await client.attach(f"seed-{seed}")
        assert [again.row async for again in run] == [outcome.row]
        assert len(client._runtime.workers._running) == 2


async def test_an_id_is_refused_for_another_task(client):
    await client.episode("counter", task(1), id="taken")
    with pytest.raises(perdure.BadInput, match="Task 0: responses_create_params.input is not as"):
        await client.episode("counter", task(2), id="taken")


@pytest.mark.parametrize("id", ["", "../up", "a.b", "x" * 101, "a' OR 1"])
async def test_an_id_that_could_be_a_path_is_refused(client, id):
    with pytest.raises(perdure.BadInput, match="cannot be an id"):
        await client.run("counter", id=id)


async def test_a_run_can_be_reattached_and_gives_every_outcome_again(client, model, home):
    run = await client.run({"extends": "counter", "repeats": 2}, tasks(3))
    first = [outcome.episode_id async for outcome in run]
    async with perdure.connect(home=home) as other:
        again = await other.attach(run.id)
        assert [outcome.episode_id async for outcome in again] == first
        assert (await again.summary())["pass_at_k"] == {"1": 1, "2": 1}

    assert sorted(first) == [f"{run.id}.{t}.{r}" for t in range(3) for r in range(2)]
    assert len(model.requests) == 6 * 4


async def test_the_window_slides_past_a_slow_episode_and_never_overfills(client, model):
    release, live, most = asyncio.Event(), set(), 0

    async def script(request):
        nonlocal most
        live.add(request.prompt)
        most = max(most, len(live))
        while "#0 " in request.prompt and not release.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if len(request.results) == 3:
            live.remove(request.prompt)
        return follows_the_prompt(request)

    model.script = script
    order = []
    async for outcome in await client.run({"extends": "counter", "concurrency": 3}, tasks(8)):
        order.append(outcome.task["initial_count"])
        if len(order) == 7:
            release.set()

    assert (order[-1], most) == (0, 3)


async def test_a_run_goes_on_in_the_next_client_with_its_id(home, model):
    model.script = stall_after(1)
    async with perdure.connect(home=home, model_url=model.url) as client:
        await client.run("counter", tasks(2), id="handed-on")
        await eventually(lambda: len(model.requests) == 4)
    model.script = follows_the_prompt
    async with perdure.connect(home=home, model_url=model.url) as client:
        run = await client.run("counter", tasks(2), id="handed-on")
        assert [outcome.reward async for outcome in run] == [1, 1]

    assert sum(request.answered for request in model.requests) == 8


async def test_a_server_with_several_models_needs_a_name(client, model):
    model.models = ["small", "large"]
    with pytest.raises(perdure.BadInput, match="has 2 models, such as small, large. Name one"):
        await client.episode("counter", task(1))


def test_every_public_name_loads():
    assert [getattr(perdure, name).__name__ for name in perdure.__all__ if name != "Outcome"] == [
        name for name in perdure.__all__ if name != "Outcome"
    ]
    assert perdure.Outcome == perdure.Scored | perdure.Failed
