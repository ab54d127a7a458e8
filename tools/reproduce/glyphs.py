"""F2C on glyphs."""

from tools.reproduce.arithmetic import peer
from tools.reproduce.bench import Bench, tar


def glyphs(bench: Bench) -> dict:
    """`glyphs` on unseen characters, after 240,000 probe images."""
    run = bench.train("glyphs-f2c", "glyphs", bench.glyphs("train"))
    return {"tar": tar(bench.test(run, bench.glyphs("test")), "1e-4")}


def glyphs_resnet(bench: Bench) -> dict:
    """`faces_resnet` and arcface_torch's method on glyphs, with the settings that they have for faces."""
    rows = {"f2c": ["train.images=100000"], "peer": [*peer(0.05, 0.01), "train.images=220000"]}
    results = {}
    for name, own in rows.items():
        run = bench.train(f"glyphs-resnet-{name}", "faces_resnet", bench.glyphs("train"), "augment.mirror=false", *own)
        test = bench.test(run, bench.glyphs("test"))
        results[name] = {"tflop": test["summary"]["tflop"], "tar": tar(test, "1e-4")}
    return results


CLAIMS = [glyphs, glyphs_resnet]
