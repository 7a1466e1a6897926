"""The agent for an episode."""

from perdure.agents.agent import StepAgent
from perdure.agents.command import CommandAgent
from perdure.agents.external import DetachedAgent, ExternalAgent
from perdure.agents.simple import SimpleAgent
from perdure.agents.stepwise import StepwiseAgent
from perdure.environments.backend import Session
from perdure.environments.catalog import Catalog
from perdure.integrations.harbor.mini_swe import MiniSweAgent
from perdure.integrations.harbor.oracle import OracleAgent
from perdure.integrations.harbor.trial import Trial
from perdure.integrations.nemo_gym.agent import GymAgent
from perdure.integrations.osworld.computer_use import ComputerUseAgent
from perdure.journal.episode import Episode
from perdure.journal.plan import Plan


def agent_for(plan: Plan, episode: Episode) -> StepAgent:
    spec = plan.recipe.agent
    match spec.type:
        case "simple":
            return (StepwiseAgent if episode.stepwise else SimpleAgent)(spec, plan.recipe.model)
        case "mini-swe":
            assert plan.prompt
            return MiniSweAgent(spec, plan.prompt.fields)
        case "computer-use":
            assert plan.prompt
            return ComputerUseAgent(spec, plan.prompt.fields, plan.recipe.desktop.password)
        case "oracle":
            return OracleAgent()
        case "command" | "gym":
            return DetachedAgent()


def harness_for(plan: Plan, episode: Episode, session: Session, catalog: Catalog) -> ExternalAgent:
    if not (url := plan.recipe.agent.url):
        return CommandAgent(plan, episode, session, catalog.providers)
    lends = plan.recipe.agent.sandbox_provider
    trial = Trial(plan.recipe, plan.salt, catalog.providers, session) if lends else None
    return GymAgent(plan, episode, session, catalog.servers[url], trial)
