"""Reading format 1. Stored bytes never change: each object is upgraded as it is read.

All that is known of the old format is written out here as plain data, so that nothing else has to
keep it in mind, and no later change to a plug-in can alter how it is read.
"""

from collections.abc import Callable

from perdure.core.types import Json

_GATEWAY = ("gateway", "gateway_url")
_HOSTED = ("url", "key_variable", "images", "expiry")
_AGENT_OPTIONS = {
    "simple": ("max_invalid_turns", "execute_tools"),
    "mini-swe": ("prompt",),
    "oracle": (),
    "computer-use": ("prompt", "reply_format", "screenshots", "samples"),
    "command": (*_GATEWAY, "host", "command", "env"),
    "gym": (*_GATEWAY, "url", "grant", "sandbox_provider"),
}
_ENVIRONMENT_OPTIONS = {"gym": ("url", "routes"), "harbor": ("reward_key",), "desktop": ("url",)}
_POOL_OPTIONS = {
    "containers": ("engine",),
    "e2b": (*_HOSTED, "sandbox_url", "domain"),
    "opensandbox": _HOSTED,
}
_ENVIRONMENT_KEYS = ("type", "tools", "allowed_agents", "recovery", "max_restarts", "pass_env")


def _plan(plan: Json) -> Json:
    """Format 1 stored the options of every type, and decided by the type's name what to do."""
    recipe = dict(plan["recipe"])
    agent, environment = recipe["agent"], recipe["environment"]
    traits = {"agent": _agent_traits(agent), "environment": _environment_traits(environment)}
    options = _ENVIRONMENT_OPTIONS.get(environment["type"], ("fields",))
    recipe["environment"] = _only(environment, *_ENVIRONMENT_KEYS, *options)
    recipe["environment"]["_digest"] = plan["code"]
    options = _AGENT_OPTIONS[agent["type"]]
    recipe["agent"] = _only(agent, "type", "max_turns", "stop_services", *options)
    recipe["sandboxes"] = {
        name: pool and _only(pool, "provider", "gpu_type", *_POOL_OPTIONS[pool["provider"]])
        for name, pool in recipe["sandboxes"].items()
    }
    if environment["type"] != "desktop":
        del recipe["desktop"]
    return plan | {"recipe": recipe, "traits": traits}


def _agent_traits(agent: Json) -> Json:
    shared_gateway = bool(agent["host"] and agent["gateway"])
    return {
        "oracle": {"calls_model": False},
        "command": {"external": True, "beside_environment": not shared_gateway},
        "gym": {"external": True, "needs_translation": True},
    }.get(agent["type"], {})


def _environment_traits(environment: Json) -> Json:
    """Those of a Python class are not on record. Whoever needs them has the class to ask."""
    sandboxed: Json = {"gives_prompt": True, "runs_commands": True}
    fixed = "fixed desktop" if environment["url"] else None
    known: dict[str, Json] = {
        "gym": {"state": "worker", "gives_prompt": True},
        "harbor": sandboxed | {"lends_sandbox": True},
        "desktop": sandboxed | {"fixed": fixed, "stores_images": True, "summarizes": True},
    }
    return known.get(environment["type"], {})


def _only(section: Json, *keys: str) -> Json:
    return {key: section[key] for key in keys}


FROM_FORMAT_1: dict[str, Callable[[Json], Json]] = {"Plan": _plan}
"""The upgrade of each kind of object whose form has changed, by the name of its class."""
