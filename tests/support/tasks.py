"""Rows for the counter, and the command that runs them."""


def task(*adds, label="", start=0, **params):
    text = f"#{label} add " + " and ".join(map(str, adds))
    return {
        "responses_create_params": {"input": [{"role": "user", "content": text}], **params},
        "initial_count": start,
        "expected_count": start + sum(adds),
    }


def tasks(number, *adds):
    return [task(*(adds or (1, 2)), label=n, start=n) for n in range(number)]


def run_command(model, *flags, recipe="counter", dataset="tasks.jsonl"):
    return "run", recipe, "--dataset", dataset, "--model-url", model.url, "--output", "out", *flags
