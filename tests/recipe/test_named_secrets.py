import pytest

from perdure.agents.agent import agent_of
from perdure.core import keys
from perdure.core.errors import BadInput
from perdure.core.text import redact
from perdure.recipe.resolve import Setting, resolve
from perdure.recipe.schema import Recipe
from perdure.recipe.secrets import same_setting

KEY = "k7Qp2-Zr9x4-Lm0w8"
AGENT = {"environment": "counter", "agent": {"type": "command", "command": ["a"]}}


@pytest.fixture(autouse=True)
def _own_names(monkeypatch):
    monkeypatch.setattr(keys, "_named", dict(keys._named))


def checked(*settings):
    on_a_desktop = any(setting.startswith("desktop.") for setting in settings)
    return resolve(
        {"environment": "desktop"} if on_a_desktop else AGENT, map(Setting.parse, settings)
    ).check()


@pytest.mark.parametrize(
    ("setting", "cure"),
    [
        (f"agent.env.HF_TOKEN={KEY}", "Write ${HF_TOKEN} in its place"),
        ("agent.env.PGPASSWORD=k7Qp", "Write ${PGPASSWORD}"),
        (f"model.headers.Authorization=Bearer {KEY}", "Write ${AUTHORIZATION}"),
        (f"model.headers.api-key={KEY}", "Write ${API_KEY}"),
        (f"model.headers.Cookie=a=${{A}}; b={KEY}", "Write ${COOKIE}"),
        (f"model.extra_body.api_key={KEY}", "model.key_variable"),
        (f"environment.fields.api_key={KEY}", "read the variable"),
        (f"agent.command=[a, --key, sk-proj-{KEY}]", "${NAME} in agent.env"),
        (f"agent.env.DB=postgres://a:{KEY}@db/x", "Write ${DB}"),
        ("agent.env={A: ${GATE}}", 'put "${NAME}" in quotes'),
        (f"agent.env=[{KEY}]", "should be a valid dictionary"),
    ],
)
def test_what_is_named_as_a_secret_is_refused_unrepeated(setting, cure):
    with pytest.raises(BadInput) as refusal:
        checked(setting)

    assert cure in str(refusal.value) and "k7Qp" not in str(refusal.value)


@pytest.mark.parametrize(
    "key", ["agent.env.A", "model.headers.a", "environment.fields.a", "desktop.password"]
)
def test_a_known_key_is_refused_under_any_name(monkeypatch, key):
    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    with pytest.raises(
        BadInput, match=f"--set: {key} holds the value of SEARCH_API_KEY"
    ) as refusal:
        checked(f"{key}=x{KEY}")

    assert KEY not in str(refusal.value)


@pytest.mark.parametrize(
    "setting",
    [
        "agent.env.ANTHROPIC_API_KEY=not-needed",
        "agent.env.MAX_TOKENS=4096",
        "agent.env.USE_AUTH=off",
        "agent.env.TOKEN_FILE=/run/token",
        "agent.env.EOS_TOKEN=<|endoftext|>",
        "model.headers.Authorization=Bearer ${GATE}",
        "model.headers.Authorization=Bearer EMPTY",
        "model.extra_body.prompt_cache_key=run-2026-01-02",
        f"environment.fields.secret={KEY}",
        "agent.env.DB=postgres://postgres:postgres@db/x",
        "agent.env.DB=postgres://a:${DB_PASSWORD}@db/x",
        "desktop.password=public-evaluation-1",
    ],
)
def test_placeholders_settings_and_variables_are_kept(setting):
    assert setting.partition("=")[2] in checked(setting).model_dump_json()


@pytest.mark.parametrize(
    "setting",
    [
        "model.key_variable=GATE",
        "model.headers.x-gate=${GATE}",
        "agent.env.A=x${GATE}",
        "sandboxes.cpu={provider: e2b, key_variable: GATE}",
    ],
)
def test_a_variable_that_a_recipe_names_holds_a_key(monkeypatch, setting):
    monkeypatch.setenv("GATE", KEY)
    assert redact(KEY) == KEY

    assert KEY not in checked(setting).model_dump_json()
    assert redact(f"bad key {KEY}.") == "bad key [key]."


def test_the_agent_gets_the_value_and_a_missing_variable_is_named(monkeypatch):
    recipe = checked("agent.env.A=Bearer ${GATE}")
    with pytest.raises(BadInput, match="agent.env.A needs the variable GATE"):
        agent_of(recipe).variables()
    monkeypatch.setenv("GATE", KEY)

    assert agent_of(recipe).variables() == {"A": f"Bearer {KEY}"}


def test_a_stored_secret_still_opens_and_may_move_into_a_variable(monkeypatch):
    monkeypatch.setenv("GATE", KEY)
    stored = checked("agent.env.HF_TOKEN=none").model_dump_json().replace("none", KEY)

    assert Recipe.model_validate_json(stored).agent.env == {"HF_TOKEN": KEY}
    assert same_setting("agent.env.HF_TOKEN", KEY, "${ELSEWHERE}")
    assert same_setting("agent.env.A", KEY, "${GATE}")
    assert not same_setting("agent.env.A", "other", "${GATE}")
    assert not same_setting("model.name", KEY, "${GATE}")
