"""One model call of an agent that owns its loop. Such an agent may have many in flight."""

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from perdure.workflows.messages import CALL_WORKFLOW, Call, Progress, Step
    from perdure.workflows.policies import POLICIES, budget
    from perdure.workflows.scheduler import Scheduler


@workflow.defn(name=CALL_WORKFLOW)
class CallWorkflow:
    @workflow.run
    async def run(self, call: Call) -> Progress:
        start = call.start
        step = Step(
            episode=start.episode,
            name="model",
            call=call.number,
            position=1,
            digest=call.digest,
            round=0,
            revision=start.revision,
            budget=budget("model", start.limits, start.progress),
            tries=POLICIES["model"].tries,
        )
        return await Scheduler(start).run(step, start.progress)
