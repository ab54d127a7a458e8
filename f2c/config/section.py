"""The base of every config section."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from f2c.errors import UserError, suggestion

_TYPE_NAME = re.compile(r"\[|^constrained-")  # pydantic puts these among the keys that lead to an error


class Settings(BaseModel):
    """An immutable group of keys that rejects any it does not know."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in values if isinstance(values, dict) else ():
            if key not in known:
                raise ValueError(f"unknown key '{key}'. {suggestion(key, known)}")
        return values

    @classmethod
    def checked(cls, keys: Any, title: str) -> Self:
        """From a user's keys, with every fault in them named under `title`."""
        try:
            return cls.model_validate(keys)
        except ValidationError as error:
            raise UserError("\n  ".join([title, *map(_explain, error.errors())])) from None


def _explain(error: Any) -> str:
    key = ".".join(str(part) for part in error["loc"] if not _TYPE_NAME.search(str(part))) or "top level"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}"
    expected = "Input should be a section of keys" if error["type"] == "model_type" else error["msg"]
    return f"{key}: {expected.replace('Input should', 'should')}, not {str(error['input'])[:80]!r}."


def _scientific(value: Any) -> Any:
    return float(value) if isinstance(value, str) and "e" in value.lower() and value[0].isdigit() else value


def _sides(value: Any) -> Any:
    sides = str(value).lower().split("x") if isinstance(value, str | int) else value
    return sides * 2 if isinstance(sides, list) and len(sides) == 1 else sides


def as_list(value: Any) -> Any:
    """Let one value stand for a list of one."""
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


Count = Annotated[int, Field(gt=0, le=2**53), BeforeValidator(_scientific)]  # 1e6 is a count too
Share = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=8, le=1024)]
ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_sides)]  # 112, "112x96" or [112, 96]: height first
Location = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]
