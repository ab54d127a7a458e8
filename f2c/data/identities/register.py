"""Finding the people of one set of images in another: one name is one person."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from f2c.data import tables
from f2c.data.identities.naming import shared_folders, spelling
from f2c.errors import UserError


class Register:
    """Known names. Their `spelling` makes no difference, unless it is all that tells two people of one set apart."""

    def __init__(self, wrapper: str = "") -> None:
        self.wrapper = wrapper  # the folders that the known names are in
        self._by_spelling: dict[str, list[str]] = {}

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            alike = self._by_spelling.setdefault(spelling(name.removeprefix(self.wrapper)), [])
            if name not in alike:
                alike.append(name)

    def find(self, names: Sequence[str], above: str = "") -> dict[str, str]:
        """The known name of each of `names` that has one. They may be known without the folders `above` them."""
        found = {name: known for name in names if (known := self._look_up(name) or self._look_up(name[len(above) :]))}
        claims = Counter(found.values())
        exact = {known: name for name, known in found.items() if known in (name, self.wrapper + name[len(above) :])}
        for name, known in found.items():
            if claims[known] > 1 and known not in exact:
                raise _either(known, [rival for rival in found if found[rival] == found[name]])
        return {name: known for name, known in found.items() if exact.get(known, name) == name}

    def _look_up(self, name: str) -> str | None:
        name = name.removeprefix(self.wrapper)
        alike = self._by_spelling.get(spelling(name), [])
        exact = [known for known in alike if known.removeprefix(self.wrapper) == name]
        if len(alike) > 1 and not exact:
            raise _either(name, alike)
        return next(iter(exact or alike), None)


def _either(name: str, rivals: Sequence[str]) -> UserError:
    return UserError(
        f"'{name}' could be '{rivals[0]}' or '{rivals[1]}', which are two people in their own set. Spell it exactly as "
        "the one that is meant, or rename it."
    )


def loosely(name: str) -> str:
    """One spelling for all the ways in which a user may type a name or a path."""
    return spelling(tables.tidy_name(name))


def meanings(cells: set[str], known: Callable[[], Iterable[str]]) -> dict[str, set[str]]:
    """What each cell names: the `known` name or path that is spelt just so, or else all that are nearly."""
    exact = cells.intersection(known()) if cells else set()
    alike: dict[str, set[str]] = {loosely(cell): set() for cell in cells - exact}
    for name in known() if alike else ():
        if (loose := loosely(name)) in alike:
            alike[loose].add(name)
    return {cell: {cell} if cell in exact else alike[loosely(cell)] for cell in cells}


def spelt_as_in(known: Iterable[str], names: Iterable[str]) -> list[str]:
    """`names`, with each person who is `known` under the name that they are known by."""
    known, names = list(known), list(names)
    register = Register(shared_folders(known))
    register.add(known)
    found = register.find(names, shared_folders(names))
    return [found.get(name, name) for name in names]
