"""Reading which option a few words choose, whatever their Markdown or LaTeX formatting."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

UNDECIDED = "?"
"""The words offer two options, or one's letter with another's text. That voids earlier answers."""

DRESS = re.compile(
    r"\\(?:boxed|fbox|text(?!color)[a-z]*|math[a-z]+|boldsymbol|bm|mbox|emph|underline)\s*\{"
    r"|\\(?:text)?color\s*\{\w+\}|\\(?:left|right|displaystyle|bf|rm|[Ll]arge)(?![a-zA-Z])|\\[()\[\]!]"
    r"|<(?:b|i|u|em|strong)>|</\w+>|[{}$`]|(?<![^\W_])[*_]|[*_](?![^\W_])"
)
OTHER_SCRIPTS = dict(
    zip("\u0623\u0628\u062c\u062f\u0985\u09ac\u09a1\u09a2", "ABCD" * 2, strict=True)
)
_SPACE = re.compile(r"\\[,;: ]|\\q?quad|\\\\|~|(?<=\})(?=\{)")
_LEAD = re.compile(
    r"^(?:(?:[-+>]|#+) (?=\D))?"
    r"(?:(?:the \w+(?: \w+)?|it|answer) is\b:? ?|(?:(?:final|correct) )?answer ?: ?)?"
    r"(?:(?:option|choice|letter) )?",
    re.IGNORECASE,
)
_LABEL = re.compile(r"[(\[<\"'\u201c]{0,2} ?([^\W\d_])(?![^\W_])( ?[)\]>\"\u201d]{1,2}|'(?=\W*$))?")
_BREAK = re.compile(r"[:,;\u3002\u2013\u2014]| ?[.!](?: |$)| ?- | [:(\u2013\u2014]|[^\w+#%^=-]*$")
_REASON = re.compile(
    r"\b(?:because|since|as|not|unlike|rather than|is (?:the )?(?:correct|right|best))\b",
    re.IGNORECASE,
)
_SECOND_THOUGHT = re.compile(
    r"\b(?:no|wait|actually|sorry|instead|correct\w*|right|answer|choose|pick|guess|also|too|or"
    r"|maybe|perhaps|possibl\w+|could|might|may|either|mean)\b",
    re.IGNORECASE,
)
_QUANTITY = re.compile(r"(?<=\d) ?[A-Z]\b|\b[A-Z](?= ?=)")
_OR = r"(?i:\b(?:or|maybe|perhaps|possibly)\b(?: (?:maybe|perhaps|possibly|option))*)"
# As an article or a pronoun, A and I come before a word.
_WORD = r"[AaIi](?: (?!(?:or|and|is|which|here|given|with|for)\b)[a-z]|['\u2019][a-z])"
_LETTER = rf"(?<![A-Za-z0-9\\\u00b0])(?!{_WORD})([A-Za-z])(?![A-Za-z0-9]|\.[a-z])"

# The other letters are then the subject of a remark, as in "A and B rust".
_REMARK = (
    r"(?:,? (?:and |or )?[A-Z]\b|,)*"
    r"(?:\)? (?:is|are) (?!also|possible)| (?!(?:is|are|or|and|also|too|could|might|may)\b)[a-z])"
)
_DENIAL = re.compile(r" ?is(?: wrong| incorrect| not|n't)\b")
_MAX_CHOICE = 10_000


@lru_cache(maxsize=256)
def undressed(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)
    return " ".join(DRESS.sub("", _SPACE.sub(" ", text)).split())


@dataclass(frozen=True)
class Options:
    texts: dict[str, str]
    """This maps each capital letter to its text. If options share a text, the first is chosen."""

    def chosen(self, words: str, *, by_text: bool = True, loosely: bool = False) -> str | None:
        """Give the chosen letter, UNDECIDED or None. `loosely` lets any word follow it."""
        if len(words) > _MAX_CHOICE:
            return None
        led = _LEAD.sub("", undressed(words))
        lettered = self._lettered(led, loosely)
        named = self._named(words) or self._named(led)
        if not named and not lettered:
            claim, *reason = re.split(r",? (?:because|since) ", led)
            named = None if re.search(_OR, "".join(reason)) else self._named(claim)
        # A capital alone is a label, even where it is also an option's text. "A*" is not.
        if named and (led not in self.texts or self.texts[named] == words.strip() != led):
            return named if by_text or named == lettered else None
        return lettered

    def label(self, letter: str) -> str:
        if letter.upper() in self.texts:
            return letter.upper()
        return OTHER_SCRIPTS.get(letter) or unicodedata.normalize("NFKC", letter).upper()

    def hedged(self, letter: str, before: str, after: str) -> bool:
        """Say whether another letter is offered beside this one, as in "A or" and "/C"."""
        left = re.search(rf"{_LETTER}\W{{0,3}}(?:{_OR}|/)\W*(?i:final )?$", undressed(before[-80:]))
        right = re.match(
            rf"\W*?(?:{_OR}|/|(?:,|&|and)(?=\W*\w(?! \w)))\W*{_LETTER}",
            undressed(after[:80].partition("\n\n")[0]),
        )
        return any(self._is_rival(found[1], letter) for found in (left, right) if found)

    def _named(self, words: str) -> str | None:
        """Find the option with this text. Try exact case first, to tell "Co" from "CO"."""
        for form in (str.strip, _plain, _folded):
            fitting = [k for k, text in self.texts.items() if text and form(text) == form(words)]
            if fitting and form(words):
                return fitting[0] if len({self.texts[k] for k in fitting}) == 1 else None
        return None

    def _lettered(self, words: str, loosely: bool) -> str | None:
        if not (found := _LABEL.match(words)) or (letter := self.label(found[1])) not in self.texts:
            return None
        rest, own = words[found.end() :], _plain(self.texts[letter])
        text = re.sub(r"^ ?[-:.,\u2013\u2014]? ?", "", rest)
        named = self._named(text) or self._named(
            text.removeprefix("(").rstrip(".").removesuffix(")")
        )
        if named and self.texts[named] == self.texts[letter]:
            return letter
        set_off = found[2] or _BREAK.match(rest)
        if named and set_off:
            return UNDECIDED
        if own:
            rest = re.sub(rf"(?<!\w){re.escape(own)}(?!\w)", "", rest, count=1, flags=re.IGNORECASE)
        if not set_off and re.match(_WORD, words) and not _REASON.match(rest.lstrip()):
            return None
        if self._offers_another(letter, rest):
            return UNDECIDED
        if rest[:1] in ("+", "#", "^") or _DENIAL.match(rest):
            return None
        return letter if set_off or loosely or _REASON.match(rest.lstrip()) else None

    def _offers_another(self, letter: str, rest: str) -> bool:
        # A reason may well name the wrong options, and so may the option's own text.
        claim, own = _REASON.split(rest)[0], re.findall(r"\w+", self.texts[letter])
        sentences = re.split(r"\. ", _QUANTITY.sub("", claim))
        # A later sentence explains the choice, unless it takes it back or lists bare letters.
        explains = [re.search("[a-z]{3}", s) and not _SECOND_THOUGHT.search(s) for s in sentences]
        stated = [s for n, s in enumerate(sentences) if not (n and explains[n])]
        mentioned = re.findall(rf"{_LETTER}(?!{_REMARK})", ". ".join(stated))
        if re.search(r"\b(?:all|both) of the above\b", self.texts[letter], re.IGNORECASE):
            mentioned = []
        beside = [k for k in mentioned if k.isupper() and k not in own]
        offered = re.findall(rf"(?:(?<!\b[A-Z] ){_OR}|^\W*?(?:[/,&]|and))\W*{_LETTER}", rest)
        if any(self._is_rival(other, letter) for other in beside + offered):
            return True
        alternatives = re.split(_OR, claim)[1:]
        return any(self._named(words.strip(" ()")) not in (None, letter) for words in alternatives)

    def _is_rival(self, other: str, letter: str) -> bool:
        return other.upper() != letter and other.upper() in self.texts


def _plain(text: str) -> str:
    return undressed(text).removesuffix(".").strip('" ')


def _folded(text: str) -> str:
    return _plain(text).casefold()
