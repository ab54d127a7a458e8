import argparse
import json
from pathlib import Path

from tools.reproduce import (
    arithmetic,
    audit,
    augmentation,
    backbones,
    center,
    deepid,
    dirty,
    faces,
    glyphs,
    int8,
    methods,
    poor_images,
    reid,
    search,
    teacher,
    time_to_accuracy,
    up,
)
from tools.reproduce.bench import Bench

MODULES = (
    arithmetic,
    dirty,
    teacher,
    int8,
    reid,
    methods,
    faces,
    time_to_accuracy,
    augmentation,
    backbones,
    up,
    deepid,
    center,
    glyphs,
    audit,
    search,
    poor_images,
)
CLAIMS = {claim.__name__: claim for module in MODULES for claim in module.CLAIMS}


def main() -> None:
    claims = "\n".join(f"  {name:18}{claim.__doc__}" for name, claim in CLAIMS.items())
    parser = argparse.ArgumentParser(epilog=f"claims:\n{claims}", formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("claims", nargs="+", choices=CLAIMS, metavar="CLAIM")
    parser.add_argument("--data", type=Path, required=True, help="the raw data, laid out as docs/results.md describes")
    parser.add_argument("--work", type=Path, default=Path("runs/reproduce"), help="finished runs here are not repeated")
    options = parser.parse_args()
    for name in options.claims:
        results = json.dumps(CLAIMS[name](Bench(options.data, options.work)), indent=1)
        (options.work / f"{name}.json").write_text(results)
        print(name, results)


if __name__ == "__main__":
    main()
