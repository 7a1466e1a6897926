"""Finding the prompt that a recipe names. The client does this once, and the run stores it."""

import hashlib
import json

from perdure.integrations.harbor import mini_prompts
from perdure.integrations.osworld import prompts
from perdure.journal.plan import Prompt
from perdure.recipe.agent import AgentSpec

_LOADERS = {"mini-swe": mini_prompts.load, "computer-use": prompts.load}


def load(spec: AgentSpec) -> Prompt | None:
    if spec.type not in _LOADERS:
        return None
    name, fields = _LOADERS[spec.type](spec)
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:12]
    return Prompt(name=name, digest=digest, fields=fields)
