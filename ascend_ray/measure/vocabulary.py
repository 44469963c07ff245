"""What random prompts are made of: token ids, or words that are one token each."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ascend_ray.errors import UserError

_COMMON_WORDS = """
about after again air all also and any are back because before best between big book both but call can car case change
child city come could day down each end even every face fact family few find first food for form from game get give good
great group hand have head help here high home house how into just keep kind know land large last left life light like
line little long look love made make man many may mean might more most move much must name need never new next night not
now number off old one only open other our out over own part people place play point power read real right room run same
say school see set show side small some state still story such system take than that the them then there thing think
this time turn two under use very want water way well what when where which while will with word work world year you
"""


class PromptVocabulary(NamedTuple):
    """The default needs no tokenizer: its ids lie past the control tokens and within any vocabulary of 32,000."""

    ids: Sequence[int] = range(1000, 30000)
    words: Sequence[str] = tuple(_COMMON_WORDS.split())


def load_tokenizer(name: str) -> Any:
    """A tokenizer.json, given as a file, a folder or a name on the Hugging Face hub."""
    from tokenizers import Tokenizer

    path = Path(name).expanduser()
    try:
        if path.exists():
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # tokenizers raises the base class
        raise UserError(f"cannot load a tokenizer.json from {name!r}: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def load_vocabulary(tokenizer_name: str) -> PromptVocabulary:
    """The tokenizer's whole words."""
    tokenizer = load_tokenizer(tokenizer_name)
    pieces = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    candidates = sorted({piece.strip() for piece in pieces if re.fullmatch(r" ?[a-z]+", piece)})
    # A word may be cut differently at the start of a text, so each is tried after another.
    lead = len(tokenizer.encode("a", add_special_tokens=False))
    encodings = tokenizer.encode_batch([f"a {word}" for word in candidates], add_special_tokens=False)
    words = {each.ids[-1]: word for word, each in zip(candidates, encodings, strict=True) if len(each) == lead + 1}
    if not words:
        raise UserError(f"the tokenizer {tokenizer_name!r} has no English word that is a single token")
    return PromptVocabulary(list(words), list(words.values()))
