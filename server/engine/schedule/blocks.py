"""The KV cache's blocks: who uses them, and which hold a prefix that can be reused."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence

from corelm.configs.engine import BLOCK_SIZE

# A full block's key is its tokens and the serial number of the prefix that comes before it.
# Keys are compared whole, so a hash collision cannot give one prompt another's KV cache.
# The first block's prefix is whatever else the blocks depend on, such as a cache salt.
Prefix = Hashable
Key = tuple[Prefix, tuple[int, ...]]


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.evicting: Callable[[int], object] = bool  # is told before a cached block is lost
        self.clear()

    def clear(self) -> None:
        self._users: dict[int, int] = {}
        self._untouched = 0  # blocks from here on have never taken up memory
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._cached: dict[Key, tuple[int, int]] = {}  # block and serial number
        self._keys: dict[int, Key] = {}
        self._serials = itertools.count(1)

    @property
    def free(self) -> int:
        return self.size - len(self._users)

    def users(self, block: int) -> int:
        return self._users.get(block, 0)

    def allocate(self, count: int) -> list[int]:
        """Takes free blocks. They are sorted, because attention reads adjacent blocks fastest."""
        return sorted(self._take() for _ in range(count))

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._untouched < self.size:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            self.evicting(block)
            del self._cached[self._keys.pop(block)]
        self._users[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1

    def release(self, blocks: Sequence[int]) -> None:
        # In reverse, so that a prefix is evicted after the blocks that continue it.
        for block in reversed(blocks):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def publish(self, block: int, prefix: Prefix, tokens: Sequence[int]) -> int:
        """Adds a full block to the prefix cache. Returns its prefix's serial number."""
        key = prefix, tuple(tokens)
        if key not in self._cached:
            self._cached[key] = block, next(self._serials)
            self._keys[block] = key
        return self._cached[key][1]

    def match(self, tokens: Sequence[int], prefix: Prefix) -> Iterator[tuple[int, int]]:
        """The cached blocks that `tokens` starts with, each with its serial number.

        The last token never matches: it must be computed to get the next token's logits.
        """
        for end in range(BLOCK_SIZE, len(tokens), BLOCK_SIZE):
            found = self._cached.get((prefix, tuple(tokens[end - BLOCK_SIZE : end])))
            if found is None:
                return
            yield found
            prefix = found[1]
