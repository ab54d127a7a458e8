"""The names of figures, as people read them. Apart from `result`, so that the commands start without torch."""

_WORDS = {"rank1": "rank-1", "map": "mAP"} | {
    word: word.upper() for word in ("tar", "far", "eer", "auc", "fnir", "fpir")
}


def title_of(name: str) -> str:
    return " ".join(_WORDS.get(word, word) for word in name.split("_"))


def is_error_rate(name: str) -> bool:
    return name.startswith(("eer", "fnir"))
