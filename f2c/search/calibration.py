"""Thresholds for naming people, and the rates at which they name strangers and miss enrolled people."""

import math
from collections import Counter

import numpy as np

from f2c.data.folders import number_identities
from f2c.errors import UserError
from f2c.progress import say
from f2c.search import misses
from f2c.search.embeddings import Embeddings
from f2c.search.index import Calibration, Index, person
from f2c.search.vectors import spaced

_MOST_ORDINARY, _MOST_PAIRED = 4096, 1024  # strangers to fit a screen on, and to take pairs of


def _check(index: Index, strangers: Embeddings, fpir: float) -> None:
    index.check(source := strangers.source, strangers.fingerprint, strangers.space)
    if not 0 < fpir < 1:
        raise UserError(f"--fpir {fpir:g} is not a share. Give one between 0 and 1, such as 0.01.")
    if not all(path for path, _ in strangers.items):
        raise UserError(f"{source} holds templates, and a search is for single images. Embed it without --templates.")
    if not (index.vectors.ntotal and strangers.items):
        raise UserError("A calibration needs both enrolled people and strangers' images. Add some first.")
    if strangers.trained_on:
        raise UserError(
            f"{source} has {strangers.trained_on:,} people whom the model was trained on. It tells them apart better "
            "than it does strangers, so the stated rate would not hold. Give other people, such as those that "
            "`f2c pack --holdout` set aside. If they are only namesakes, rename them."
        )


def _best_with_others(index: Index, vectors: np.ndarray, people: list[str]) -> tuple[np.ndarray, float]:
    """Each image's best score with the entries that are not its own person's, so that enrolled people can serve too.

    Also the share of the enrolled people that an image has thus met, on average.
    """
    entries = Counter(person(name) for _, name in index.items if name)
    scores = [
        next((score for score, row in found if person(index.items[row][1]) != own), -1)
        for own, found in zip(people, index.nearest(vectors, 1 + max(entries[own] for own in people)), strict=True)
    ]
    return np.array(scores, np.float32), 1 - sum(own in entries for own in people) / len(people) / len(entries)


def _just_above(scores: np.ndarray, rank: int) -> float:
    """The `rank`-th highest, so that ties with it do not pass. A new score does with a chance of rank / (n + 1)."""
    return float(np.nextafter(np.partition(scores, -rank)[-rank], np.float32(2)))


def _lump(scores: np.ndarray, labels: np.ndarray, rank: int) -> float:
    """How many of the highest scores are one person's, on average over those scores."""
    highest = labels[np.argsort(-scores)[: max(10, 2 * rank)]]
    return float(np.bincount(highest)[highest].mean())


def _pair_threshold(vectors: np.ndarray, labels: np.ndarray, rate: float) -> float | None:
    some = spaced(len(vectors), _MOST_PAIRED)
    scores = (vectors[some] @ vectors[some].T)[labels[some, None] < labels[some]]
    return _just_above(scores, rank) if (rank := math.floor(rate * (len(scores) + 1))) else None


def calibrate(index: Index, strangers: Embeddings, fpir: float) -> None:
    """For the strangers' model: give the index their screen, and the threshold that a share `fpir` of them reach."""
    _check(index, strangers, fpir)
    model, source, vectors = strangers.fingerprint, strangers.source, index.fitting(strangers.vectors)
    if screen := strangers.screen or index.screens.get(model):
        index.use_screen(screen := screen.fitted(vectors[spaced(len(vectors), _MOST_ORDINARY)]), model)
    people = [person(name) for _, name in strangers.items]
    labels, (scores, met) = number_identities(people)[0], _best_with_others(index, vectors, people)
    if len(copies := np.flatnonzero(scores > 0.9999)):
        path, name = strangers.items[copies[0]]
        raise UserError(
            f"{source} has {len(copies):,} images that are in the index under another name, such as {name}'s {path}. "
            "Give each person the name that they were enrolled by, or leave those images out."
        )
    usable = np.delete(np.arange(len(vectors)), list(screen.faults(vectors)) if screen else [])  # as in a search
    scores = (screen.discounted(vectors, scores) if screen else scores)[usable]
    trials = met * (len(scores) + 1)  # an image that has met fewer people than a stranger will counts for less
    if not (rank := math.floor(fpir * trials)):
        raise UserError(
            f"{source} has {len(scores):,} usable images, too few to measure a rate of {fpir:g}. Give at least "
            f"{math.ceil(1 / fpir / (met or 1)):,}, and better ten times that, of several people. Or raise --fpir."
        )
    # Two enrolled people who look alike fill the top with their images, both ways, and fresh strangers then pass more.
    lump = _lump(scores, labels[usable], rank) if met < 1 else 1
    rank = max(1, math.floor(fpir * trials - (lump - 1)))
    threshold, rate = _just_above(scores, rank), min(1, (rank + lump - 1) / trials)
    if lump / trials > fpir:
        say(f"Warning: so few people support no lower rate than {rate:.2%}. For {fpir:.2%}, calibrate on more people.")
    error = _standard_error(scores >= threshold, labels[usable], rate, lump)
    pair_threshold = _pair_threshold(vectors, labels, fpir)
    calibration = Calibration(threshold, rate, error, len(scores), pair_threshold=pair_threshold)
    own = model == index.fingerprint  # else the misses would take a student's images of enrolled people
    index.calibrations[model] = _with_misses(calibration, index, vectors, labels) if own else calibration


def _with_misses(calibration: Calibration, index: Index, strangers: np.ndarray, labels: np.ndarray) -> Calibration:
    """People whom the model was trained on match their training images far better than they would a new one."""
    measured_on, (scores, people) = "enrolled", misses.NONE if index.trained_on else misses.of_enrolled(index)
    if not len(scores):
        measured_on, (scores, people) = "strangers", misses.of_stand_ins(index, strangers, labels)
    if not len(missed := scores < calibration.threshold):
        return calibration
    error = _standard_error(missed, people, (missed.sum() + 1) / (len(missed) + 2))  # none of two is no certainty
    return calibration._replace(
        fnir=float(missed.mean()), fnir_standard_error=error, probes=len(missed), fnir_measured_on=measured_on
    )


def _standard_error(named: np.ndarray, labels: np.ndarray, rate: float, lump: float = 1) -> float:
    """Over people, since one person's images pass or fail together; and no less than for independent lumps."""
    excess = np.bincount(labels, named - named.mean())
    return math.sqrt(max(float(excess @ excess), lump * len(named) * rate * (1 - rate))) / len(named)


def promise(calibration: Calibration) -> str:
    if calibration.since == "added":
        return "The index has grown, so its threshold no longer holds. Calibrate it again before searching."
    bound = "at most " if calibration.since == "removed" else ""
    rate = f"{bound}{100 * calibration.fpir:.3g}% ± {100 * calibration.standard_error:.2g}%"
    named = f"Threshold {calibration.threshold:.4f}: {rate} of strangers' images are given a name"
    if calibration.fnir is None:
        return f"{named}. How many enrolled people are missed was not measured: `f2c eval --gallery` does that."
    missed = f"{calibration.fnir:.1%} ± {calibration.fnir_standard_error:.1%}"
    source = "of their images" if calibration.fnir_measured_on == "enrolled" else "strangers who stood in for them"
    return f"{named}, and {missed} of enrolled people's are missed, going by {calibration.probes:,} {source}."
