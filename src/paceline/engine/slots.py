"""Numbered places in a cache. One that has a key outlives its users, until its room is needed."""

from collections import Counter, OrderedDict


class Slots:
    def __init__(self, size: int, idle_limit: int) -> None:
        """At most `idle_limit` unused ones are kept: untouched memory costs nothing."""
        self.size, self.idle_limit = size, idle_limit
        self.free = list(range(size - 1, -1, -1))
        self.users: Counter[int] = Counter()
        self.idle: OrderedDict[int, None] = OrderedDict()  # unused but kept, oldest first
        self.expendable: OrderedDict[int, None] = OrderedDict()  # those of them to forget first
        self.by_key: dict[bytes, int] = {}
        self.keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def take(self) -> int:
        """One to write in. There must be one `available`."""
        if not self.free:
            self._discard_oldest()
        slot = self.free.pop()
        self.users[slot] += 1
        return slot

    def share(self, key: bytes) -> int:
        slot = self.by_key[key]
        self.idle.pop(slot, None)
        self.expendable.pop(slot, None)
        self.users[slot] += 1
        return slot

    def name(self, slot: int, key: bytes) -> None:
        """Offers the slot to others, unless one that is in use holds the same."""
        if self.by_key.get(key) in self.idle:  # that one would be forgotten sooner
            self.discard(self.by_key[key])
        if self.by_key.setdefault(key, slot) == slot:
            self.keys[slot] = key

    def give_back(self, slot: int, expendable: bool = False) -> None:
        self.users[slot] -= 1
        if self.users[slot]:
            return
        if slot not in self.keys:
            self.free.append(slot)
            return
        self.idle[slot] = None
        if expendable:
            self.expendable[slot] = None
        if len(self.idle) > self.idle_limit:
            self._discard_oldest()

    def discard(self, slot: int) -> None:
        """Forgets what an idle slot holds."""
        del self.idle[slot], self.by_key[self.keys.pop(slot)]
        self.expendable.pop(slot, None)
        self.free.append(slot)

    def clear(self) -> None:
        for slot in list(self.idle):
            self.discard(slot)

    def _discard_oldest(self) -> None:
        self.discard(next(iter(self.expendable or self.idle)))
