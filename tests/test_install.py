"""What a user gets from a wheel, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support import refused

ROOT = Path(__file__).parents[1]


def test_the_demo_runs_from_a_wheel(tmp_path):
    shutil.copytree(ROOT / "f2c", tmp_path / "source/f2c", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path / "source", check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    shipped = {path.relative_to(tmp_path / "site") for path in (tmp_path / "site/f2c").rglob("*.*")}
    assert shipped == {path.relative_to(tmp_path / "source") for path in (tmp_path / "source/f2c").rglob("*.*")}

    config = tmp_path / "site/f2c/config/shipped/demo.yaml"  # a shorter run, which also shows whose config is read
    config.write_text(config.read_text().replace("100000", "20480"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-m", "f2c", "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "20,480 probe images" in done.stderr, done.stderr
    assert not re.search(r"\wWarning", done.stderr), done.stderr
    before, after = (float(line.split()[-1].rstrip("%")) for line in done.stdout.splitlines() if " training " in line)
    assert before < 2 and after > 10


def test_the_demo_leaves_other_folders_alone(tmp_path):
    (tmp_path / "photos").mkdir()
    assert "not an earlier demo" in refused("demo", "--out", tmp_path)
