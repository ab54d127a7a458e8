import argparse
import json
import platform
import time
from importlib.metadata import version
from pathlib import Path

import torch

from f2c import distributed
from tools.benchmark import (
    arcface_torch,
    commands,
    datasets,
    embedding,
    index,
    inputs,
    int8,
    photos,
    scale,
    step_cost,
    steps,
    streaming,
    whole_steps,
)
from tools.benchmark.harness import DEVICE

ROWS = {
    row.__name__: row
    for module in (
        steps,
        whole_steps,
        step_cost,
        inputs,
        embedding,
        photos,
        commands,
        datasets,
        index,
        int8,
        scale,
        streaming,
    )
    for row in module.ROWS
}


def hardware() -> dict:
    names = [
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if "model name" in line
    ]
    machine = {"cpu": names[0] if names else platform.machine(), "cores": distributed.cores()}
    gpu = (
        {"gpu": torch.cuda.get_device_name(), "real_peer": bool(arcface_torch.CHECKOUT)}
        if DEVICE.type == "cuda"
        else {}
    )
    return (
        machine
        | gpu
        | {"python": platform.python_version()}
        | {name: version(name) for name in ("torch", "numpy", "lmdb")}
    )


def main() -> None:
    rows = "\n".join(f"  {name:18}{row.__doc__}" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(epilog=f"rows:\n{rows}", formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=ROWS, metavar="ROW")
    parser.add_argument(
        "--work", type=Path, default=Path("runs/benchmark"), help="for generated data and results.jsonl"
    )
    parser.add_argument("--results", type=Path, help="another file for the results")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.rows:
        began = time.monotonic()
        record = {"row": name, **ROWS[name](options.work), "took": round(time.monotonic() - began), "on": hardware()}
        print(json.dumps(record), flush=True)
        with open(options.results or options.work / "results.jsonl", "a") as file:
            print(json.dumps(record), file=file)


if __name__ == "__main__":
    main()
