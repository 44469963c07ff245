"""The parts of a checkpoint's tensors that a rank holds."""

from typing import NamedTuple

from ascend_ray.errors import UserError


class Rows(NamedTuple):
    """Some rows of the projection `name`, which has `total` in the checkpoint."""

    name: str
    total: int
    taken: range

    @classmethod
    def all(cls, name: str, total: int) -> "Rows":
        return cls(name, total, range(total))


class Share(NamedTuple):
    """A rank's own among `total` heads, or columns, or tokens of the vocabulary."""

    total: int
    own: range

    @classmethod
    def all(cls, total: int) -> "Share":
        return cls(total, range(total))

    @property
    def size(self) -> int:
        return len(self.own)

    @property
    def span(self) -> slice:
        return slice(self.own.start, self.own.stop)

    def times(self, unit: int) -> "Share":
        return Share(self.total * unit, range(self.own.start * unit, self.own.stop * unit))

    def rows(self, name: str) -> Rows:
        return Rows(name, self.total, self.own)

    def rows_of_each(self, name: str, unit: int, *within: range) -> list[Rows]:
        """The same rows of each head, head after head, where a head has `unit` rows."""
        return [
            Rows(name, self.total * unit, range(head * unit + part.start, head * unit + part.stop, part.step))
            for head in self.own
            for part in within
        ]


class TooManyRanksError(UserError):
    """A tensor group would leave some rank with nothing."""

    def __init__(self, most: int, what: str) -> None:
        super().__init__(f"the model has only {most} {what}")
        self.most = most
