"""Each paper's claim, tried on small real data: `python -m tools.reproduce --help`."""

from f2c.data.batching.degrade import DEGRADATIONS

# Methods are compared without the recipes' degradations, which a peer's own recipe does not have.
UNSPOILT = [f"augment.{degradation.__name__}=0" for degradation in DEGRADATIONS]
