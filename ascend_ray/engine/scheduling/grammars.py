"""Which grammars the ranks have compiled. A sequence waits here for a slow one, so that no step does."""

import secrets
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from ascend_ray.engine.sequence import Sequence
from ascend_ray.protocol.requests import Grammar, TokenTable
from ascend_ray.protocol.steps import UpdateGrammars

_KEPT = 64  # beyond those in use


@dataclass
class _Grammar:
    grammar_id: str
    awaited: int  # ranks


class GrammarTracker:
    def __init__(self, ranks: int = 1) -> None:
        self._ranks = ranks
        self._by_text: OrderedDict[str, _Grammar] = OrderedDict()  # least recently used first
        self._compiling: dict[str, _Grammar] = {}
        self._has_table = self._has_read_table = False
        self.held: dict[str, Sequence] = {}
        self.command: UpdateGrammars | None = None  # for the next step

    def admit(self, sequence: Sequence, given: Grammar, table: TokenTable | None, others: Iterable[Sequence]) -> bool:
        """Whether it can start at once. `others` are the scheduler's own."""
        if (grammar := self._by_text.get(text := given.text)) is None:
            command = self.command = self.command or UpdateGrammars()
            if not self._has_table:
                command.table, self._has_table = table, True
            command.forget += self._evict(others) if len(self._by_text) >= _KEPT else []
            grammar = self._by_text[text] = _Grammar(secrets.token_hex(8), self._ranks)
            self._compiling[grammar.grammar_id], command.compile[grammar.grammar_id] = grammar, text
        self._by_text.move_to_end(text)
        sequence.grammar_id = grammar.grammar_id
        if must_wait := grammar.awaited > 0 and not (given.is_quick and self._has_read_table):
            self.held[sequence.id] = sequence
        return not must_wait

    def release(self, grammar_id: str) -> list[Sequence]:
        """Count one rank's report, and return the sequences that waited for the last."""
        if grammar := self._compiling.get(grammar_id):
            grammar.awaited -= 1
            if not grammar.awaited:
                del self._compiling[grammar_id]
                self._has_read_table = True
                return [self.held.pop(key) for key, each in list(self.held.items()) if each.grammar_id == grammar_id]
        return []

    def _evict(self, others: Iterable[Sequence]) -> list[str]:
        used = {sequence.grammar_id for sequence in others} | self._compiling.keys()
        idle = [text for text, grammar in self._by_text.items() if grammar.grammar_id not in used]
        return [self._by_text.pop(text).grammar_id for text in idle[: 1 - _KEPT]]
