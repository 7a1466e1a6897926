"""mini-SWE-agent's behaviour, one step at a time: one bash tool, and a marker to submit with."""

import json
import re
import subprocess
from functools import lru_cache
from typing import Any, Self

from jinja2 import StrictUndefined, Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import ConfigDict, ValidationError

from perdure.agents.agent import AgentAction
from perdure.core.errors import BadInput, Permanent
from perdure.core.items import text_of, user_message
from perdure.core.reply import Reply
from perdure.core.types import Json, ToolCall, Value
from perdure.environments.backend import ToolResult
from perdure.integrations.harbor.backend import BASH
from perdure.journal.episode import Episode
from perdure.models.finish import CUT_OFF, FILTERED, OVERFLOW, REFUSAL, REPETITION
from perdure.models.request import SPARSE
from perdure.recipe.agent import AgentSpec
from perdure.recipe.rows import params_of
from perdure.recipe.section import Variable, Whole
from perdure.sandboxes.commands import gap

SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_UNAME = ("system", "node", "release", "version", "machine")


class Wording(Value):
    """`{}` stands for the detail."""

    no_call: str
    bad_json: str
    unknown_tool: str
    no_command: str
    failed: str


class MiniPrompt(Value):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    system_template: str
    instance_template: str
    observation_template: str
    format_error_template: str
    wording: Wording
    tool: Json = BASH
    env: dict[Variable, str] = {}
    step_limit: Whole = 0
    max_consecutive_format_errors: Whole = 3

    @classmethod
    def read(cls, fields: Json, name: str) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise BadInput(f"{name}: {'.'.join(map(str, error['loc']))}: {error['msg']}.") from None


class _Output(str):
    """Its length counts what was dropped in the sandbox, which a template reports as left out."""

    dropped = 0

    def __len__(self) -> int:
        return super().__len__() + self.dropped - len(gap(self.dropped))


class MiniSweAgent:
    """Its state is the number of replies in a row that broke the format."""

    def __init__(self, spec: AgentSpec, prompt: Json) -> None:
        self._prompt = MiniPrompt.model_validate(prompt)
        self._max_turns = spec.max_turns or self._prompt.step_limit

    async def open(self, episode: Episode) -> AgentAction:
        if episode.prompt:
            return AgentAction()
        prompt, known = self._prompt, _known(episode)
        system = user_message(_render(prompt.system_template, known)) | {"role": "system"}
        task = user_message(_render(prompt.instance_template, known))
        return AgentAction(prompt=(system, task), tools=(prompt.tool,), agent={"errors": 0})

    def request(self, row: Json, episode: Episode) -> Json:
        kept: list[Json] = []
        for item in episode.history():
            # Only a format error is answered by the user, and its reply is left out.
            while item.get("role") == "user" and kept and not _answers(kept[-1]):
                kept.pop()
            kept.append(item)
        own = {"input": [*episode.prompt, *kept], "tools": [self._prompt.tool], SPARSE: True}
        return params_of(row) | own

    def read(self, episode: Episode, items: tuple[Json, ...], reply: Reply) -> AgentAction:
        calls = tuple(ToolCall(**item) for item in items if item["type"] == "function_call")
        last = "max_turns" if episode.turns + 1 == self._max_turns else None
        if reply.ending in (FILTERED, REFUSAL, OVERFLOW):
            return AgentAction(items, termination=reply.ending)
        problems = list(map(self._problem, calls)) if calls else [self._prompt.wording.no_call]
        # What is left of a command that was cut off may do something else altogether.
        if reply.ending in (CUT_OFF, REPETITION):
            problems.append("The reply was cut off, so its command was not run.")
        if not (error := next(filter(None, problems), None)):
            return AgentAction(items, calls, last, {"errors": 0})
        known = {"error": error, "has_tool_calls": bool(calls), "finish_reason": _finish(reply)}
        told = user_message(_render(self._prompt.format_error_template, known | {"actions": []}))
        errors = episode.agent["errors"] + 1
        too_many = errors == self._prompt.max_consecutive_format_errors
        return AgentAction(
            (*items, told), (), "format_errors" if too_many else last, {"errors": errors}
        )

    def observe(self, episode: Episode, call: ToolCall, result: ToolResult) -> AgentAction:
        seen = json.loads(str(result.content))
        output = _Output(re.sub("\r\n?", "\n", seen.get("output", "")))
        output.dropped, status = seen.get("dropped_bytes", 0), seen.get("returncode", -1)
        trouble = seen.get("error")
        if seconds := seen.get("timed_out_after"):
            seconds = int(seconds) if seconds == int(seconds) else seconds
            trouble = subprocess.TimeoutExpired(json.loads(call.arguments)["command"], seconds)
        info = self._prompt.wording.failed.replace("{}", str(trouble)) if trouble else ""
        shown = {"output": {"output": output, "returncode": status, "exception_info": info}}
        text = _render(self._prompt.observation_template, _known(episode) | shown)
        submitted = status == 0 and [s.strip() for s in output.lstrip().splitlines()[:1]] == [
            SUBMIT
        ]
        ending = "completed" if submitted else result.ending
        return AgentAction(
            ToolResult(text, {}).items(call), termination=ending, drop_calls=bool(ending)
        )

    async def close(self, episode: Episode) -> None:
        """It holds nothing outside its state."""

    def _problem(self, call: ToolCall) -> str:
        wording, problem, arguments = self._prompt.wording, "", {}
        try:
            arguments = json.loads(call.arguments)
        except (ValueError, RecursionError) as error:
            problem = wording.bad_json.replace("{}", str(error))
        if call.name != "bash":
            problem += wording.unknown_tool.replace("{}", call.name)
        if not isinstance(arguments, dict) or "command" not in arguments:
            problem += wording.no_command
        return problem.strip()


def try_out(prompt: MiniPrompt) -> None:
    """Raises whatever a template would raise in an episode."""
    known = dict.fromkeys(("task", *_UNAME), "") | {"n_model_calls": 0}
    for template in (prompt.system_template, prompt.instance_template):
        _template(template).render(known)
    for text in ("", "long " * 10_000):
        output = {"output": text, "returncode": 0, "exception_info": text}
        _template(prompt.observation_template).render(known, output=output)
    for finish in ("stop", "length"):
        about = {"error": "", "has_tool_calls": False, "finish_reason": finish, "actions": []}
        _template(prompt.format_error_template).render(about)


def _known(episode: Episode) -> Json:
    uname = dict(zip(_UNAME, episode.environment["uname"], strict=True))
    task = text_of(episode.observation[0]["content"])
    return uname | {"task": task, "n_model_calls": episode.turns}


def _answers(item: Json) -> bool:
    return item.get("role") == "user" or item["type"] == "function_call_output"


def _finish(reply: Reply) -> Any:
    if reply.ending == CUT_OFF:
        return "length"
    return (reply.raw.get("choices") or [{}])[0].get("finish_reason") or "stop"


@lru_cache(64)
def _template(source: str) -> Template:
    return ImmutableSandboxedEnvironment(undefined=StrictUndefined).from_string(source)


def _render(source: str, known: Json) -> str:
    try:
        return _template(source).render(known)
    except TemplateError as error:
        raise Permanent(
            "bad_prompt", f"A template of the prompt does not render: {error}"
        ) from None
