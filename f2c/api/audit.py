"""Auditing a dataset."""

import os
from typing import TYPE_CHECKING, Any

from f2c.api.arguments import PathLike, as_images, as_path
from f2c.api.models import check_model_options, tested_model

if TYPE_CHECKING:
    from f2c.api.arguments import Data, Model


def audit_dataset(
    model: "Model",
    data: "Data",
    out: PathLike,
    *,
    test: "Data | None" = None,
    threshold: float | None = None,
    landmarks: PathLike | None = None,
    identity_depth: int | None = None,
    identity_pattern: str | None = None,
    overwrite: bool = False,
    **model_options: Any,
) -> dict[str, Any]:
    """Write the page and the lists of `f2c audit` into `out`, and return the counts of what was found.

    If `model` is the folder of a run that trained on `data`, the audit uses what that run learnt about the labels.
    """
    from f2c.audit.job import run_audit
    from f2c.data.identities.naming import Naming
    from f2c.distributed import process_group

    check_model_options(model, model_options)
    naming = Naming(identity_depth, identity_pattern)
    with process_group() as device:
        loaded = tested_model(model, **{"device": device} | model_options)
        source = loaded.prepare(as_images(data, naming, "scoring"), landmarks)
        tested = None if test is None else loaded.prepare(as_images(test, naming, "scoring"), landmarks)
        run = as_path(model) if isinstance(model, str | os.PathLike) else None
        return run_audit(loaded, source, as_path(out), tested, threshold, overwrite, run)
