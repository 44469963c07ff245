from ascend_ray.protocol.prefixes import prefix_key


class PrefixIndex:
    """The prefixes that a new sequence could skip, kept for the gateways."""

    def __init__(self) -> None:
        self.held: set[int] = set()
        self.changes: dict[int, bool] = {}

    def gain(self, page_hash: bytes) -> None:
        self.held.add(key := prefix_key(page_hash))
        self.changes[key] = True

    def lose(self, page_hash: bytes) -> None:
        if (key := prefix_key(page_hash)) in self.held:
            self.held.remove(key)
            self.changes[key] = False
