"""The built-in metrics. Each scores as OSWorld's of the same name does."""

import ast
from collections.abc import Callable
from difflib import SequenceMatcher
from pathlib import Path

from perdure.core.types import Json


def exact_match(result: str, rules: Json) -> float:
    return float(result == rules["expected"])


def match_in_list(result: str, rules: Json) -> float:
    return float(result in rules["expected"])


def is_in_list(result: str, rules: Json) -> float:
    return float(rules["expected"] in result)


def check_include_exclude(result: str, rules: Json) -> float:
    wanted = all(text in result for text in rules.get("include", ()))
    return float(wanted and not any(text in result for text in rules.get("exclude", ())))


def check_gnome_favorite_apps(result: str, rules: Json) -> float:
    """Compare the lists without `eval`, which OSWorld's version calls on the guest's answer."""
    wanted = sorted(rules["expected"])
    try:
        return float(sorted(ast.literal_eval(result.strip())) == wanted)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        return 0


def diff_text_file(result: str, expected: str) -> float:
    return SequenceMatcher(None, _text(result).splitlines(), _text(expected).splitlines()).ratio()


def compare_text_file(result: str, expected: str, **options: bool) -> float:
    texts = [_text(result), _text(expected)]
    if options.get("ignore_blanks"):
        texts = [" ".join(text.split()) for text in texts]
    if options.get("ignore_case"):
        texts = [text.lower() for text in texts]
    return float(texts[0] == texts[1])


def _text(path: str) -> str:
    return Path(path).read_text("utf-8", "surrogateescape")


METRICS: dict[str, Callable[..., float]] = {
    metric.__name__: metric
    for metric in (
        exact_match,
        match_in_list,
        is_in_list,
        check_include_exclude,
        check_gnome_favorite_apps,
        diff_text_file,
        compare_text_file,
    )
}
