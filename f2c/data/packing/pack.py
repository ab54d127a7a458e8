"""From sources of labelled images to a packed dataset."""

import re
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from f2c import disk
from f2c.data.alignment import read_landmarks
from f2c.data.identities.naming import Naming
from f2c.data.identities.people import counts_from_zero
from f2c.data.packing import holdout
from f2c.data.packing.chunks import carried, job_chunks
from f2c.data.packing.conform import Conformed, Conformer
from f2c.data.packing.merging import merge
from f2c.data.packing.repairs import repair
from f2c.data.packing.repeats import Repeats
from f2c.data.packing.selection import DeepEnough, exclude
from f2c.data.packing.sources import Source, gather_shards, open_source
from f2c.data.packing.sources.base import image_counts
from f2c.data.parallel import parallel_map
from f2c.data.prepared import ALREADY_ALIGNED
from f2c.data.store import writer
from f2c.data.store.dataset import ImageSet
from f2c.errors import UserError
from f2c.images import yunet
from f2c.images.align import SIDE
from f2c.images.decode import Size
from f2c.progress import Progress, say


@dataclass(frozen=True)
class Packing:
    """The options of `f2c pack`."""

    size: Size | None = None
    landmarks: Path | None = None
    detect: bool = False
    root: Path | None = None
    naming: Naming = field(default_factory=Naming)
    same_people: bool | None = None  # whether a name in two sources is one person; None asks if in doubt
    exclude: Path | None = None
    repairs: Path | None = None
    min_images: int = 1
    holdout: float = 0
    seed: int = 0
    overwrite: bool = False
    workers: int | None = None

    @property
    def listed(self) -> bool:
        return self.landmarks not in (None, ALREADY_ALIGNED)


def parse_size(size: int | str | Sequence[int] | None) -> Size | None:
    if size is None:
        return None
    text = str(size) if isinstance(size, int | str) else "x".join(map(str, size))
    match = re.fullmatch(r"(\d{1,4})(?:x(\d{1,4}))?", text.lower())
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 8 <= min(height, width) <= max(height, width) <= 1024:
        raise UserError(f"--size {text} is not a size. Give pixels from 8 to 1024, as 112 or as 112x96 (height first).")
    return height, width


def pack(inputs: Sequence[Path | ImageSet], out: Path, options: Packing) -> None:
    """Images are stored as they are, unless they are aligned or must be fitted to a size."""
    outs = [out, holdout.validation_path(out)] if options.holdout else [out]
    with ExitStack() as stack:
        datasets = stack.enter_context(writer.create_together(outs, options.overwrite))  # first, as OUT may be a source
        sources = _open(inputs, out, options)
        numbers = [name for source in sources for name in source.names if name.isdecimal()]
        if options.exclude:
            exclude(sources, options.exclude)
        former_names = repair(sources, options.repairs) if options.repairs else {}
        deep_enough = DeepEnough(sources, options.min_images)
        held = _held_out(sources, former_names, outs, options)
        datasets[0].rejected += [unread for source in sources for unread in source.unread]
        unaligned, resized = False, any(source.dataset.resized for source in sources if source.dataset)
        for done in stack.enter_context(closing(_conformed(sources, options))):
            passed = deep_enough.passed(done.records)
            for is_held, dataset in enumerate(datasets):
                dataset.add_marked([record for record in passed if (record[1] in held) == is_held] if held else passed)
            datasets[0].rejected += done.rejected
            unaligned, resized = unaligned or done.unaligned, resized or done.resized
            if unaligned and any(source.aligned for source in sources):
                raise UserError("One source is aligned faces, and another is not. Add --detect, or --landmarks FILE.")
        names = {name for dataset in datasets for name in dataset.names}.union(numbers)
        facts = {
            "aligned": not unaligned,
            "resized": unaligned and resized,
            "counted": any(source.counted for source in sources) or counts_from_zero(list(names)),
            "holdout": _holdout_of(sources, out, options),
        }
        for dataset in datasets:
            dataset.facts = facts


def _open(inputs: Sequence[Path | ImageSet], out: Path, options: Packing) -> list[Source]:
    paths = [path for path in inputs if isinstance(path, Path) and disk.exists(path)]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("A source is given twice. Give each once.")
    if options.detect and options.landmarks:
        raise UserError("--detect and --landmarks are two ways to align faces. Give one.")
    if options.holdout:
        holdout.check_sources(paths, out)
    sources = [open_source(each, options.root, options.naming, options.same_people) for each in gather_shards(inputs)]
    for source in sources:
        say(f"Reading {source.path}: {source.reading}.")
        # Aligned faces need no landmarks, so they may stand beside a source that does.
        if source.dataset and options.listed and (not source.aligned or all(other.aligned for other in sources)):
            source.dataset.check_takes_landmarks()
    if options.detect:
        yunet.weights()  # fetched here, once, and not by every worker
    if len(sources) > 1:
        merge(sources, options.naming.given, options.same_people)
    return sources


def _held_out(sources: list[Source], former_names: dict[str, str], outs: list[Path], options: Packing) -> set[str]:
    """Someone who is renamed stays on their side."""
    if not (options.holdout or options.repairs):
        return set()
    people = {former_names.get(name, name): name for name in image_counts(sources)}
    datasets = [source.dataset for source in sources if source.dataset]
    if options.repairs:
        holdout.check_other_sides(people.values(), datasets, outs)
    if not options.holdout:
        return set()
    splits = [outs[0], *filter(None, map(holdout.split_of, datasets))]
    return {people[name] for name in holdout.held_out(people, options.holdout, options.seed, splits)}


def _holdout_of(sources: list[Source], out: Path, options: Packing) -> list[float]:
    """One side of a holdout that is changed in place is still that side."""
    own, data = [options.holdout, options.seed], sources[0].dataset
    in_place = len(sources) == 1 and not options.holdout and sources[0].path.resolve() == out.resolve()
    return data.manifest.get("holdout", own) if data and in_place else own


def _size(sources: list[Source], options: Packing) -> Size | None:
    """Faces that join an aligned dataset take its size."""
    if options.size or not (options.detect or options.listed):
        return options.size
    sizes = (source.dataset.size for source in sources if source.dataset and source.aligned)
    return next(filter(None, sizes), (SIDE, SIDE))


def _conformed(sources: list[Source], options: Packing) -> Generator[Conformed, None, None]:
    landmarks = read_landmarks(options.landmarks) if options.landmarks and options.listed else None
    size, repeats, notes = _size(sources, options), Repeats(sources), []
    with Progress("pack", sum(int(source.wanted.sum()) for source in sources)) as progress:
        for source in sources:
            aligned = options.landmarks == ALREADY_ALIGNED or source.aligned
            needs_faces = not aligned and (options.detect or options.listed)
            if source.dataset and size in (None, source.dataset.size) and not needs_faces:
                chunks = carried(source, source.dataset, bool(aligned))
            else:
                conformer = Conformer(size, aligned, options.listed and not aligned, options.detect)
                chunks = parallel_map(conformer, job_chunks(source, landmarks, options.root), options.workers)
            usable, added = 0, 0
            for done in chunks:
                progress.advance(len(done.records) + len(done.rejected))
                usable += len(done.records)
                done.records = repeats.new(done.records)
                added += len(done.records)
                yield done
            repeats.next_source()
            if added < usable:
                adds = f"{added:,} images" if added else "nothing"
                notes.append(f"{source.path} adds {adds}: {usable - added:,} of its images are there already.")
    for note in notes:
        say(note)
