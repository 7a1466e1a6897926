"""The agent for an episode."""

from perdure.agents.agent import Agent
from perdure.agents.command import CommandHarness
from perdure.agents.computer_use import ComputerUseAgent
from perdure.agents.detached import DetachedAgent, Harness
from perdure.agents.gym_server import GymHarness
from perdure.agents.mini_swe import MiniSweAgent
from perdure.agents.oracle import OracleAgent
from perdure.agents.simple import SimpleAgent
from perdure.agents.stepwise import StepwiseAgent
from perdure.environments.catalog import Catalog
from perdure.environments.harbor.trial import Trial
from perdure.environments.resources import Session
from perdure.journal.episode import Episode
from perdure.journal.plan import Plan


def agent_for(plan: Plan, episode: Episode) -> Agent:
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


def harness_for(plan: Plan, episode: Episode, session: Session, catalog: Catalog) -> Harness:
    if not (url := plan.recipe.agent.url):
        return CommandHarness(plan, episode, session, catalog.providers)
    lends = plan.recipe.agent.sandbox_provider
    trial = Trial(plan.recipe, plan.salt, catalog.providers, session) if lends else None
    return GymHarness(plan, episode, session, catalog.servers[url], trial)
