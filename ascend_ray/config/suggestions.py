"""Finds the option that a misspelt name was meant for. One that merely looks alike would do harm if it were tried."""

import difflib
from collections.abc import Collection

_WORD_LIKENESS = 0.65


def suggest(name: str, known: Collection[str]) -> str | None:
    close = difflib.get_close_matches(name, known, n=8, cutoff=0.7)
    if typo := next((each for each in close if _is_typo(name, each)), None):
        return typo
    completions = [each for each in known if each.startswith(name)]  # vLLM takes an abbreviation
    return completions[0] if len(completions) == 1 else None


def _is_typo(name: str, of: str) -> bool:
    words, others = name.lower().split("_"), of.split("_")
    return "".join(words) == "".join(others) or (len(words) == len(others) and all(map(_is_same_word, words, others)))


def _is_same_word(word: str, other: str) -> bool:
    shorter, longer = sorted((word, other), key=len)
    is_alike = difflib.SequenceMatcher(None, word, other).ratio() >= _WORD_LIKENESS
    return word[:1] == other[:1] and (is_alike or (len(shorter) > 2 and longer.startswith(shorter)))
