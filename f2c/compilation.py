"""`torch.compile` for functions with static shapes."""

from collections.abc import Callable

import torch

# Each micro-batch of `train.accumulate`, and each run in a process, is another specialization of the same functions.
_RECOMPILE_LIMIT = 64


def compile_function[**P, T](function: Callable[P, T], mode: str | None) -> Callable[P, T]:
    """Return `function` compiled in this `torch.compile` mode, or unchanged if `mode` is None."""
    if mode is None:
        return function
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as functorch_config
    from torch._inductor import config as inductor_config

    compiled = torch.compile(function, mode=mode, dynamic=False)

    def call_compiled(*args: P.args, **kwargs: P.kwargs) -> T:
        # By default the backward pass is traced under autocast too, which would lower a float32 layer's precision.
        with (
            functorch_config.patch(backward_pass_autocast="off"),  # type: ignore[attr-defined]
            dynamo_config.patch(recompile_limit=_RECOMPILE_LIMIT),  # type: ignore[attr-defined]
            inductor_config.patch(fallback_random=True),  # the same random numbers as in eager mode
        ):
            return compiled(*args, **kwargs)

    return call_compiled
