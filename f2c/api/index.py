"""An index as Python programs have it: in memory, or in a folder that other processes may change too."""

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from f2c.api.arguments import PathLike, as_path
from f2c.api.search import embedded, model_or_none
from f2c.progress import say
from f2c.search.changes import FPIR, Change
from f2c.search.index import Index, Match
from f2c.search.index_folder import MANIFEST, change_index, read_index, write_index
from f2c.search.screen import ENOUGH
from f2c.storage import stamp

if TYPE_CHECKING:  # opening an index needs no torch
    from f2c.api.arguments import Data, Model
    from f2c.data.store.views import Item


class OpenIndex:
    """It takes embeddings, as float arrays, wherever it takes images. For another program's, `model` is None.

    With a folder, a change is stored at once. Each call sees the folder as it is by then, so a person who has been
    removed is never named.
    """

    def __init__(self, source: Path | Index) -> None:
        self._folder, self._changing = source.absolute() if isinstance(source, Path) else None, threading.Lock()
        # One value, so that a thread sees both parts or neither.
        self._loaded = (stamp(source, MANIFEST), read_index(source)) if isinstance(source, Path) else (None, source)

    def current(self) -> Index:
        """The index as it is now. Later changes leave what this returns alone."""
        loaded = self._loaded
        if self._folder and ((now := stamp(self._folder, MANIFEST)) is None or now != loaded[0]):
            self._loaded = loaded = now, read_index(self._folder)
        return loaded[1]

    def _change(self, change: Change) -> None:
        if self._folder:
            change_index(self._folder, change)
            return
        with self._changing:
            index = self.current().copy()
            for note in change.apply(index, change.templates_among(index.items)):
                say(note)
            self._loaded = None, index

    def enrol(self, model: "Model | None", people: "Data", landmarks: PathLike | None = None) -> list[dict[str, str]]:
        """Add people, or update their templates. Returns each `image` that is left out, with its `reason`."""
        index, loaded = self.current(), model_or_none(model)
        screen = index.screens.get(loaded.fingerprint)
        templates, settled = not any(path for path, _ in index.items), screen and screen.images >= ENOUGH
        new = embedded(loaded, people, templates, landmarks, screen if settled else None)
        self._change(Change(add=new))
        return list(new.left_out)

    def remove(self, *names: str) -> None:
        self._change(Change(remove=list(map(str, names))))

    def calibrate(
        self, model: "Model | None", strangers: "Data", fpir: float = FPIR, landmarks: PathLike | None = None
    ) -> dict[str, Any]:
        """Set the threshold at which `model` names a share `fpir` of strangers' images, and return its figures."""
        others = embedded(model_or_none(model), strangers, False, landmarks)
        self._change(Change(strangers=others, fpir=fpir))
        return self.current().calibrations[others.fingerprint]._asdict()

    def search(self, queries: np.ndarray, top: int = 1) -> list[list[Match]]:
        """For each unit embedding, its `top` nearest identities, each at its nearest entry."""
        return self.current().search(queries, top)

    def identify(
        self,
        model: "Model | None",
        images: "Item | Iterable[Item]",
        threshold: float | None = None,
        top: int = 1,
        landmarks: PathLike | None = None,
    ) -> list[dict[str, Any]]:
        """One result for each face in the images, as `f2c search --json` lists them."""
        from f2c.search.identify import identify

        return identify(self.current(), model_or_none(model), images, threshold, top, landmarks)

    def verify(
        self,
        model: "Model | None",
        first: "Item",
        second: "Item",
        threshold: float | None = None,
        landmarks: PathLike | None = None,
    ) -> dict[str, Any]:
        """Whether two images show the `same` person, with their `score`, or else why the pair is `rejected`."""
        from f2c.search.identify import verify

        return verify(self.current(), model_or_none(model), [first, second], threshold, landmarks)

    def save(self, out: PathLike, overwrite: bool = False) -> None:
        """Write a copy, which `f2c.open_index` and the commands take."""
        write_index(self.current, as_path(out), overwrite)

    def __getattr__(self, name: str) -> Any:
        """Its `items`, `fingerprint` and `calibrations` are the current ones too."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.current(), name)
