"""The host's account of the KV cache: which pages hold which prefix.

A full page never changes, so any sequence that starts with the same tokens shares it. That one rule gives a
group one prefill of its prompt, and makes dropping documents a rewind.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from srr1_jax.model.kernels import PAGE

# A prefix of whole pages is known by a number that is never reused, unlike a page's.
Key = tuple[int, tuple[int, ...]]  # the prefix before a page, and the page's tokens


@dataclass
class Lease:
    """The pages of one sequence, in order."""

    pages: list[int] = field(default_factory=list)
    shared: int = 0  # how many of them others can find
    prefix: int = 0  # the number of the prefix that those hold

    @property
    def length(self) -> int:
        return len(self.pages) * PAGE


class PagePool:
    def __init__(self, pages: int) -> None:
        self._users = [0] * pages
        self._idle = OrderedDict.fromkeys(range(pages))  # in the order in which they are reused
        self._known: dict[Key, tuple[int, int]] = {}  # to the page and its prefix's number
        self._keys: dict[int, Key] = {}
        self._numbers = itertools.count(1)

    def lease(self, tokens: list[int]) -> Lease:
        """The pages of the longest cached prefix of `tokens`."""
        lease = Lease()
        while known := self._known.get(self._next_key(lease, tokens)):
            page, lease.prefix = known
            self._take(lease, page)
            lease.shared += 1
        return lease

    def grow(self, lease: Lease, tokens: int, spare: int = 0) -> bool:
        """Make room for `tokens` in all, if that leaves `spare` pages."""
        needed = -(-tokens // PAGE) - len(lease.pages)
        if needed > 0 and needed + spare > len(self._idle):
            return False
        for _ in range(needed):
            page = next(iter(self._idle))
            if page in self._keys:
                del self._known[self._keys.pop(page)]
            self._take(lease, page)
        return True

    def share(self, lease: Lease, tokens: list[int]) -> None:
        """Let others find the full pages of `tokens`, which are written, or will be before any is read."""
        while lease.shared < len(tokens) // PAGE:
            key, page = self._next_key(lease, tokens), lease.pages[lease.shared]
            if key not in self._known:
                self._known[key], self._keys[page] = (page, next(self._numbers)), key
            lease.prefix = self._known[key][1]
            lease.shared += 1

    def release(self, lease: Lease) -> None:
        # Later pages are reused first, since they are useless without the earlier ones.
        for page in reversed(lease.pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._keys)

    def _take(self, lease: Lease, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] += 1
        lease.pages.append(page)

    @staticmethod
    def _next_key(lease: Lease, tokens: list[int]) -> Key:
        return lease.prefix, tuple(tokens[lease.shared * PAGE : (lease.shared + 1) * PAGE])
