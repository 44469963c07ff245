"""The kinds of cache group. A group is the layers that share one page table, or all those with recurrent state."""

from msgspec import Struct


class FullSpec(Struct, frozen=True, tag=True):
    """Attention over the whole context."""

    def first_page(self, position: int, page_size: int) -> int:
        """The first page that the token at `position`, or any after it, reads."""
        return 0

    def most_pages(self, length: int, page_size: int, step_tokens: int) -> int:
        """That a sequence holds at once on its way to `length` tokens."""
        return -(-length // page_size)


class WindowSpec(FullSpec, frozen=True, tag=True):
    """Attention over the latest `window` tokens."""

    window: int

    def first_page(self, position: int, page_size: int) -> int:
        return max(0, position - self.window + 1) // page_size

    def most_pages(self, length: int, page_size: int, step_tokens: int) -> int:
        in_reach = self.window - 1 + step_tokens + page_size  # a window may begin at the end of a page
        return -(-min(length, in_reach) // page_size)


class RecurrentSpec(Struct, frozen=True, tag=True):
    """A state of fixed size for each sequence."""

    snapshots: int


PagedSpec = FullSpec | WindowSpec
CacheSpec = PagedSpec | RecurrentSpec
