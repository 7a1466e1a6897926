"""An episode as its verifier, its caller and NeMo Gym's files see it."""

import sys
from collections import Counter
from copy import deepcopy

from perdure.core.items import tool_fields
from perdure.core.tokens import with_tokens
from perdure.core.types import Failed, Failure, Json, Outcome, Response, Scored, Task
from perdure.journal.episode import Episode
from perdure.journal.inputs import indices
from perdure.journal.plan import Plan, Row
from perdure.journal.record import Branch
from perdure.journal.run import Result
from perdure.recipe.rows import PARAMS, params_of, prompt_of
from perdure.recipe.sampling import sampling

SERVER = "perdure"
NO_ANSWER = {
    "incomplete_reasoning": "The model reasoned, but gave no answer and called no tool.",
    "empty_output": "The model's reply held nothing.",
}
_NO_LAST_REPLY = (
    None,
    "agent_time_limit",
    "context_overflow",
    "history_rejected",
    "unparseable_reply",
    "sandbox_wrecked",
    "agent_error",
)
_STAGES = {"seed": "seed", "verify": "verification", "close_resources": "cleanup"}
_TOKENS = ("input_tokens", "output_tokens", "total_tokens")
_OUTCOME_KEYS = ("response", "reward", "mask_sample", "failure_kind", "failure_reason", "perdure")


def response_of(plan: Plan, row: Json, episode: Episode) -> Json:
    """The last model response, with every new item as its output and the usage summed."""
    params, model = params_of(row), plan.recipe.model
    response: Json = {
        "id": f"resp_{episode.id}",
        "object": "response",
        "created_at": 0,
        "status": "incomplete",
        "incomplete_details": None,
        **episode.details,
        "model": episode.details.get("model") or model.name or "",
        "output": with_tokens(episode.items, episode.tokens, sending=False),
        "usage": episode.usage,
        **tool_fields(params, episode.tools or ()),
        **sampling(model, params),
    }
    if episode.detached and "response" in episode.agent:
        return dict(response | episode.agent["response"])
    if why := NO_ANSWER.get(episode.termination or ""):
        response["status"] = "incomplete"
        response["metadata"] = {
            "ng_termination_reason": episode.termination,
            "ng_termination_message": why,
        }
    elif episode.termination in _NO_LAST_REPLY:
        response["status"] = "incomplete"
    return response


def outcome_of(plan: Plan, row: Row, episode: Episode) -> Outcome:
    response = response_of(plan, row.fields, episode)
    line = dict(row.fields)
    if episode.observation:
        prompt = list(episode.prompt) or [*prompt_of(row.fields), *episode.observation]
        line[PARAMS] = params_of(row.fields) | {"input": prompt}
    if episode.failure:
        own = _failure_fields(episode.failure, response)
    else:
        verdict = episode.verdict
        own = (verdict.info if verdict else {}) | {
            "response": response,
            "reward": verdict.reward if verdict else None,
            "mask_sample": bool(verdict and verdict.mask_sample),
        }
    if episode.detached and "observations" in episode.agent:
        own["ng_agent_observations"] = episode.agent["observations"]
    # A dataset made from earlier rollouts must not pass their outcomes off as this one's.
    taken = {*own, "perdure", *(_OUTCOME_KEYS if episode.failure else ())}
    line = {k: v for k, v in line.items() if k not in taken and not k.startswith("_ng_failure")}
    moved = {k: v for k, v in row.fields.items() if k in taken and not k.startswith("_ng_")}
    line |= own | indices(plan, row, episode.id.repeat)
    line |= {
        "_ng_environment_server": SERVER,
        "_ng_result_type": SERVER,
        "perdure": _about(plan, episode) | ({"task_fields": moved} if moved else {}),
    }
    ended = (
        str(episode.id),
        _termination(episode),
        Task(row.fields),
        Response(response),
        deepcopy(line),
    )
    if failure := episode.failure:
        return Failed(*ended, failure.step, failure.kind, failure.cause)
    return Scored(*ended, line["reward"], line["mask_sample"])


def result_of(row: Row, episode: Episode, round: int) -> Result:
    verdict, usage = episode.verdict, episode.usage or {}
    tokens = {key: usage[key] for key in _TOKENS if key in usage}
    numbers = (verdict.info if verdict else {}) | episode.agent.get("counts", {}) | tokens
    return Result(
        slot=(episode.id.task, episode.id.repeat),
        round=round,
        index=row.index,
        copy_number=row.copy_number,
        termination=_termination(episode),
        reward=verdict.reward if verdict else None,
        masked=bool(verdict and verdict.mask_sample),
        failure=episode.failure,
        left_open=bool(episode.left_open),
        rebuilds=episode.rebuilds,
        restarts=episode.restarts,
        tool_errors=dict(Counter(episode.tool_errors)),
        tools_worked=episode.tools_worked,
        troubles=episode.troubles,
        numbers=numbers_in(numbers | {"turns": episode.turns}),
    )


def numbers_in(fields: Json) -> dict[str, float]:
    """The fields that a float can hold, which leaves out NaN and very long integers."""
    own = ((k, v) for k, v in fields.items() if not k.startswith("_ng_") and k != "mask_sample")
    return {
        k: float(v) for k, v in own if isinstance(v, int | float) and abs(v) <= sys.float_info.max
    }


def _termination(episode: Episode) -> str:
    return episode.failure.kind if episode.failure else str(episode.termination)


def _failure_fields(failure: Failure, response: Json) -> Json:
    judge = failure.kind == "judge_failed"
    return {
        **({"mask_sample": True, "failure_kind": failure.kind} if judge else {}),
        "_ng_failure_class": failure.kind if judge else "environment_server_failed",
        "_ng_failure_terminal": failure.permanent,
        "_ng_failure_message": failure.cause,
        "_ng_failure_stage": _STAGES.get(failure.step, "agent"),
        "_ng_failure_partial_response": response,
    }


def _about(plan: Plan, episode: Episode) -> Json:
    recorded = episode.agent.get("recorded", 0)
    where_true = {
        "policy_versions": any(v is not None for v in episode.policy_versions)
        and list(episode.policy_versions),
        "first_difference": episode.difference and episode.difference.model_dump(),
        "caught_up": episode.detached
        and episode.restarts
        and {"matched": episode.replayed, "recorded": recorded},
        "exit_status": episode.agent.get("exit_status"),
        "agent_logs": episode.agent_logs,
        "failure": episode.failure and _brief(episode.failure),
        "earlier_failures": [_brief(failure) for failure in episode.earlier_failures],
        "prompt": plan.prompt and f"{plan.prompt.name} ({plan.prompt.digest})",
        "logs": episode.failure.logs if episode.failure else episode.logs,
        "tool_errors": dict(Counter(episode.tool_errors)),
        "token_breaks": list(episode.token_breaks),
        "left_open": list(episode.left_open),
        "amended": list(episode.last.amended if episode.last else ()),
    }
    return {
        "episode_id": str(episode.id),
        "termination": _termination(episode),
        "turns": episode.turns,
        **episode.agent.get("counts", {}),
        **(_lineage(episode.branch) if episode.branch else {}),
        "retries": episode.retries,
        "rebuilds": episode.rebuilds,
        "restarts": episode.restarts,
        "seconds": round(episode.seconds, 3),
        **{key: value for key, value in where_true.items() if value},
    }


def _lineage(branch: Branch) -> Json:
    own = {"parent_reward": branch.reward} if branch.turn is None else {"parent_turn": branch.turn}
    return {"parent": branch.parent} | own


def _brief(failure: Failure) -> Json:
    return {"step": failure.step, "kind": failure.kind, "cause": failure.cause}
