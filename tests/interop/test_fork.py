from tests.client.branching.test_fork import TWENTY_TURNS, check_eight_forks, outcomes, slipping
from tests.interop.real import examples
from tests.interop.test_kills import COUNTER
from tests.support.tasks import task


async def test_eight_forks_on_a_real_gym_server(real, client, model):
    server, tools = (
        real.resources(COUNTER),
        examples(COUNTER)[0]["responses_create_params"]["tools"],
    )
    parent = await client.episode(
        {"environment": {"type": "gym", "url": server.url}},
        task(*TWENTY_TURNS, start=5, tools=tools),
    )
    model.script, model.requests = slipping(2), []

    forks = await outcomes(await client.fork(parent.episode_id, 15, repeats=8))

    check_eight_forks(model, [fork.row for fork in forks], parent.row)
    server.kill()
