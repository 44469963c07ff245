"""Who uses which cache page, and which pages can be found again by their tokens."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable

from ascend_ray.protocol.requests import Media


def hash_salt(salt: str) -> bytes:
    """What comes before a sequence's first page."""
    return hashlib.sha256(salt.encode()).digest()


def hash_page(previous: bytes, token_ids: list[int]) -> bytes:
    """Names a page by all tokens up to its end. Cryptographic, because a collision would be someone else's text."""
    return hashlib.sha256(previous + array("i", token_ids).tobytes()).digest()


def mark_media(media: list[Media], page_size: int) -> dict[int, bytes]:
    """What to put before a page's tokens, by its number, since all images are written with the same ones."""
    marks: dict[int, bytes] = {}
    for item in media:
        page, place = divmod(item.starts[0], page_size)
        marks[page] = marks.get(page, b"") + item.key + place.to_bytes(4)
    return marks


def prefix_key(page_hash: bytes) -> int:
    """Short, because only routing depends on it."""
    return int.from_bytes(page_hash[:7])


class Prefixes:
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


class PagePool:
    """Pages are numbered from 1. An unused page that has a hash keeps its contents until the space is needed."""

    def __init__(self, size: int, on_evict: Callable[[bytes], None] = lambda page_hash: None) -> None:
        self.size = size
        self._on_evict = on_evict
        self._users: dict[int, int] = {}
        self._blank: list[int] = []
        self._touched = 0  # higher pages were never used, and cost no memory yet
        self._idle: OrderedDict[int, None] = OrderedDict()  # hashed and unused, oldest first
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._users)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix. They may be evicted until `share` is called."""
        pages = []
        for page_hash in hashes:
            if (page := self._page_by_hash.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: list[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1

    def allocate(self, count: int) -> list[int]:
        pages = [self._take() for _ in range(count)]
        self.share(pages)
        return pages

    def publish(self, page: int, page_hash: bytes) -> None:
        older = self._page_by_hash.get(page_hash)
        if (
            older is not None and older in self._idle
        ):  # a recomputed page takes over, so that it ages along with those that follow it
            del self._idle[older], self._hash_by_page[older]
            self._blank.append(older)
        elif older is not None:
            return
        self._page_by_hash[page_hash] = page
        self._hash_by_page[page] = page_hash

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that a prefix is evicted from its end
            self._users[page] -= 1
            if self._users[page] == 0:
                del self._users[page]
                if page in self._hash_by_page:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self._touched < self.size:
            self._touched += 1
            return self._touched
        page, _ = self._idle.popitem(last=False)
        page_hash = self._hash_by_page.pop(page)
        del self._page_by_hash[page_hash]
        self._on_evict(page_hash)
        return page
