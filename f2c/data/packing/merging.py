"""Several sources as one dataset, in which one name is one person. A mere count is no name, so it is asked about."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import count

from f2c.data.identities.naming import NOBODY, ambiguous, shared_folders
from f2c.data.identities.people import counts_from_zero
from f2c.data.identities.register import Register
from f2c.data.packing.holdout import split_of
from f2c.data.packing.sources.base import Source, image_counts
from f2c.progress import say


class _Cast:
    """The people of one source, or of both sides of a holdout."""

    def __init__(self, sources: Sequence[Source], literal: bool) -> None:
        self.sources, self.images = sources, image_counts(sources)
        self.title, self.is_dataset, self.homes = sources[0].title, bool(sources[0].dataset), _homes(sources[0])
        self.names = sorted(self.images)
        self.above = "" if literal else shared_folders(self.names)
        self.plain = {name: name.removeprefix(self.above) for name in self.names}
        self.counted = any(source.counted for source in sources) or counts_from_zero(list(self.plain.values()))

    def counts_as(self, names: dict[str, str]) -> Counter[str]:
        return Counter({names[name]: images for name, images in self.images.items()})

    def apart(self, wrapper: str, taken: Counter[str]) -> dict[str, str]:
        """Its names, in a folder that is named after it."""
        folders = (f"{wrapper}{self.title}{f'-{number}' if number > 1 else ''}/" for number in count(1))
        choices = ({name: folder + plain for name, plain in self.plain.items()} for folder in folders)
        return next(names for names in choices if not any(name in taken for name in names.values()))


def _homes(source: Source) -> dict[str, str]:
    """The folders on disk that hold one person each."""
    if source.root is None:
        return {}
    owners: dict[str, str] = {}
    for folder, label in set(zip(map(os.path.dirname, source.paths), source.labels.tolist(), strict=True)):
        if source.names[label]:
            owners[folder] = NOBODY if folder in owners else source.names[label]
    return {os.path.realpath(source.root / folder): name for folder, name in owners.items() if name}


def _unify_names(casts: Sequence[_Cast], same_people: bool | None) -> None:
    """A dataset's names stay, since its holdout and its models know people by them."""
    register = Register(casts[0].above if casts[0].is_dataset else "")
    images, homes, counted = Counter[str](), dict[str, str](), False
    for cast in casts:
        known, counted = register.find(cast.names, cast.above) if images else {}, counted or cast.counted
        own = {name: name if cast.is_dataset else register.wrapper + plain for name, plain in cast.plain.items()}
        names = own | known
        at_home = {name for folder, name in cast.homes.items() if homes.get(folder) == names[name]}
        numbers = counted and (cast.counted or all(map(str.isdecimal, cast.plain.values())))
        doubtful = [name for name in known if numbers and name not in at_home]
        if doubtful and same_people is None:
            cause = f"an earlier source has a '{doubtful[0]}' too, who may be someone else"
            readings = {"--same-people": names, "--different-people": cast.apart(register.wrapper, images)}
            raise ambiguous(cast.title, cause, {key: images + cast.counts_as(new) for key, new in readings.items()})
        if known and same_people is False:
            names = cast.apart(register.wrapper, images)
        elif images:
            say(f"{len(known):,} of the {len(names):,} people in {cast.title} are known already.")
        register.add(names.values())
        images.update(cast.counts_as(names))
        homes |= {folder: names[name] for folder, name in cast.homes.items()}
        for source in cast.sources:
            source.rename(names)
            source.counted = cast.counted


def _separate_paths(sources: Sequence[Source]) -> None:
    """A path that an earlier source has too gets its own source's title before it."""
    taken = set(sources[0].paths)
    for source in sources[1:]:
        folder = f"{source.title}/"
        for path in taken.intersection(source.paths):
            source.new_paths[path] = next(new for n in count(1) if (new := folder * n + path) not in taken)
        taken.update(source.stored_paths())


def merge(sources: Sequence[Source], literal: bool, same_people: bool | None) -> None:
    """Give each person one name, and each image its own path. Names are `literal` if an option gave them."""
    groups: dict[object, list[Source]] = {}
    for source in sorted(sources, key=lambda source: not source.dataset):
        groups.setdefault((source.dataset and split_of(source.dataset)) or id(source), []).append(source)
    casts = [_Cast(group, literal) for group in groups.values()]
    _unify_names(casts, True if literal and same_people is None else same_people)
    _separate_paths(sources)
