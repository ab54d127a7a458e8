"""A person's photograph is packed once, however many sources have it."""

from collections import Counter
from collections.abc import Sequence

from f2c.data.identities.naming import spelling
from f2c.data.packing.sources import Source
from f2c.data.store.writer import Marked


class Repeats:
    """Knows an image by its stored bytes, and by those of the file that it was made from."""

    def __init__(self, sources: Sequence[Source]) -> None:
        # `--different-people` puts a folder before a name. Only those who are in several sources need watching.
        casts = [source.names for source in sources] if len(sources) > 1 else []
        person = {name: spelling(name.rpartition("/")[2]) for names in casts for name in names}
        appearances = Counter(each for names in casts for each in {person[name] for name in names})
        self._watched = {name: each for name, each in person.items() if appearances[each] > 1}
        self._earlier, self._current = set[int](), set[int]()

    def next_source(self) -> None:
        self._earlier |= self._current
        self._current = set()

    def new(self, records: list[Marked]) -> list[Marked]:
        """Those that no earlier source has."""
        return [record for record in records if record[1] not in self._watched or self._is_new(record)]

    def _is_new(self, record: Marked) -> bool:
        keys = [hash((self._watched[record[1]], mark)) for mark in record[4:]]
        self._current.update(keys)
        return self._earlier.isdisjoint(keys)
