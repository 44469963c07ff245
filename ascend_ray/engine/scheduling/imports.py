"""The imports under way, and the sequences that wait for them, so that a prompt travels to a replica only once."""

from collections.abc import Iterator, KeysView

from ascend_ray.engine.sequence import Sequence


class Imports:
    """A follower is out of the queue, so it holds nobody up and costs a step nothing."""

    def __init__(self) -> None:
        self._followers: dict[Sequence, dict[str, Sequence]] = {}  # by importer
        self._importers: dict[str, Sequence] = {}  # by follower
        self.num_followers = 0

    @property
    def importers(self) -> KeysView[Sequence]:
        return self._followers.keys()

    def followers(self) -> Iterator[Sequence]:
        return (each for own in self._followers.values() for each in own.values())

    def begin(self, importer: Sequence) -> None:
        self._followers[importer] = {}

    def follow(self, importer: Sequence, sequence: Sequence) -> None:
        self._followers[importer][sequence.id], self._importers[sequence.id] = sequence, importer
        self.num_followers += 1

    def unfollow(self, sequence_id: str) -> Sequence | None:
        if importer := self._importers.pop(sequence_id, None):
            self.num_followers -= 1
            return self._followers[importer].pop(sequence_id)
        return None

    def end(self, importer: Sequence) -> list[Sequence]:
        """However it ended. Returns its followers."""
        followers = list(self._followers[importer].values())
        for each in followers:
            self.unfollow(each.id)
        del self._followers[importer]
        return followers
