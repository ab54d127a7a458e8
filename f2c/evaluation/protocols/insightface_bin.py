"""InsightFace's `.bin` verification sets: a pickle of (2N encoded images, N booleans).

The pickle is parsed as data. Where it asks for a call, the request is only recorded, and then matched against
the few ways in which Python and numpy spell a string of bytes.
"""

import io
import pickletools
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from f2c.errors import UserError

MAX_BYTES = 2**31
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_ALLOWED = {"encode", "bytes", "_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar"}


@dataclass
class _Call:
    name: str
    arguments: list[Any]
    state: Any = None


def _global(name: str) -> str:
    if name not in _ALLOWED:
        raise ValueError(f"it refers to {name!r}, which is not data")
    return name


def _parse(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop_from(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    for opcode, argument, _ in pickletools.genops(io.BytesIO(data)):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_LIST":
                stack.append([])
            case "TUPLE" | "LIST":
                stack.append(pop_from(marks.pop()))
            case "APPEND" | "APPENDS":
                items = pop_from(marks.pop() if opcode.name == "APPENDS" else -1)
                stack[-1].extend(items)
            case "GLOBAL":
                stack.append(_global(str(argument).partition(" ")[2]))
            case "STACK_GLOBAL":
                stack.append(_global(pop_from(-2)[1]))
            case "REDUCE":
                stack.append(_Call(*pop_from(-2)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case name if name in _TUPLES:
                stack.append(pop_from(len(stack) - _TUPLES[name]))
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case name if (
                argument is not None and not opcode.stack_before and not name.startswith(("EXT", "PERS", "INST"))
            ):
                stack.append(argument.encode("latin-1") if name.endswith("STRING") else argument)  # type: ignore[attr-defined]
            case name:
                raise ValueError(f"it uses the pickle instruction {name}, which is not data")
    return stack.pop()


def _bytes(value: Any) -> bytes:
    match value:
        case bytes() | bytearray():
            return bytes(value)
        case _Call("bytes", []):
            return b""
        case _Call("encode", [str() as text, _]):
            return text.encode("latin-1")
        case _Call("_reconstruct", _, [*_, raw]) | _Call("_frombuffer", [raw, *_]) | _Call("scalar", [_, raw]):
            return _bytes(raw)
    raise ValueError("an entry is not a string of bytes")


def _numbers(value: Any) -> list[float]:
    """Those in a Python number, a list, or numpy's scalar or array."""
    match value:
        case int() | float():
            return [value]
        case list():
            return [number for item in value if not isinstance(item, list) for number in _numbers(item)]
        case (
            _Call("scalar", [kind, _])
            | _Call("_frombuffer", [_, kind, *_])
            | _Call("_reconstruct", _, [*_, kind, _, _])
        ):
            code, order = (
                text.decode() if isinstance(text, bytes) else text for text in (kind.arguments[0], kind.state[1])
            )
            if re.fullmatch("[biuf][1248]", code):
                return np.frombuffer(_bytes(value), (">" if order == ">" else "<") + code).tolist()
    raise ValueError("its flags are not numbers")


def read_bin(path: Path) -> tuple[list[bytes], np.ndarray]:
    """Images 2i and 2i + 1 are pair i; the array says which pairs are of one person."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over 2 GiB, too large for a verification set. Check the path.")
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of a damaged file's escapes
            entries, flags = _parse(path.read_bytes())
        unique = {key: _bytes(entry) for key, entry in {id(entry): entry for entry in entries}.items()}
        flags = _numbers(flags)
        if not (set(flags) <= {0, 1} or set(flags) <= {-1, 1}):
            raise ValueError("its flags are neither 1 and 0, nor 1 and -1")
        same = np.array(flags) > 0
        if not flags or len(entries) != 2 * len(same):
            raise ValueError(f"it has {len(entries)} images for {len(same)} pairs")
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise UserError(
            f"{path} is not an InsightFace verification set: {error}. Give a pickle of images and flags."
        ) from None
    return [unique[id(entry)] for entry in entries], same
