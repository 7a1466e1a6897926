"""Seeding and closing an episode's resources."""

from dataclasses import replace

from temporalio import activity

from perdure.activities.perform import Context, perform
from perdure.environments.catalog import Catalog
from perdure.environments.rebuild import rebuild
from perdure.environments.resources import Resources
from perdure.errors import Permanent
from perdure.gym.rows import params_of
from perdure.items import user_message
from perdure.journal.delta import diff
from perdure.journal.episode import Record
from perdure.journal.journal import Journal
from perdure.messages import Progress, Step
from perdure.types import Json

_EARLIER_SEED = "whatever an earlier attempt at the seed made: name it after self.episode_id"


class EnvironmentSteps:
    """The base of the activities that run an environment's code."""

    def __init__(self, journal: Journal, catalog: Catalog) -> None:
        self.journal, self._catalog = journal, catalog

    def resources(self, context: Context) -> Resources:
        return self._catalog.resources(context.plan.recipe.environment, context.plan.code)


class ResourceSteps(EnvironmentSteps):
    @activity.defn(name="seed")
    async def seed(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._seed)

    @activity.defn(name="close_resources")
    async def close(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._close)

    async def _seed(self, context: Context) -> Record:
        if context.episode.tools is not None:
            return await self._restore(context)
        resources = self.resources(context)
        seen = await resources.seed(context.session)
        await self._close_if_late(context, seen.state)
        return context.record(
            observation=[user_message(seen.content)] if seen.content else [],
            tools=params_of(context.row).get("tools") or resources.tools,
            environment=diff({}, seen.state),
            left_open=_EARLIER_SEED if seen.unlabelled and context.maybe_repeat else None,
        )

    async def _restore(self, context: Context) -> Record:
        """For a retry: the failure closed the resources, and may have taken state with them."""
        resources, episode = self.resources(context), context.episode
        if resources.survives_close:
            return context.record()
        if context.plan.recipe.environment.recovery == "fail":
            raise Permanent(
                "session_lost",
                "The environment was closed, and `environment.recovery: fail` forbids a replay.",
            )
        state = await rebuild(resources, context.session, await self.journal.records(episode.id))
        await self._close_if_late(context, state)
        return context.record(environment=diff(episode.environment, state), rebuilt=True)

    async def _close_if_late(self, context: Context, state: Json) -> None:
        """A worker that was frozen may finish a seed after others have closed the episode."""
        if self.resources(context).survives_close:
            return
        now = await self.journal.episode(context.episode.id)
        closed = now.ended or now.due in ("close_resources", "outcome")
        if closed and now.position > context.episode.position:
            await self.resources(context).close(replace(context.session, state=state))

    async def _close(self, context: Context) -> Record:
        await self.resources(context).close(context.session)
        return context.record()
