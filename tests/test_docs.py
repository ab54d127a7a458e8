import re
import shutil
import sys
from pathlib import Path
from unittest import mock

from support import f2c

from f2c.heads import HEADS
from f2c.training.config import Config, load_config
from f2c.training.run.folder import flatten

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_python_examples(trained, faces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := mock.MagicMock())
    shutil.copytree(trained, "runs/demo/run")
    shutil.copytree(faces / "folders", "photos")
    for i, name in enumerate(("a.jpg", "b.jpg")):
        shutil.copy(f"photos/s1-00000000/000{i}.jpg", name)
    f2c("embed", trained, "photos", "people", "--templates")
    f2c("index", "people", "index")
    training, _, elsewhere, own_net, naming, staff, own_loop, loss = scopes = [{} for _ in range(8)]
    for code, scope in zip(blocks("python.md", "python"), scopes, strict=True):
        exec(code, scope)
    assert training["pixels"].shape == (32, 32, 3) and training["metrics"]["identities"] == 10
    assert mlflow.log_metrics.call_args.kwargs == {"step": 512} and "loss/total" in mlflow.log_metrics.call_args.args[0]
    assert elsewhere["metrics"]["rank1"] > 0.8
    assert own_net["model"].dim == 64
    assert naming["a"] @ naming["b"] > 0.4 and list(naming["rejected"]) == [1]
    assert naming["face"]["identity"] == naming["nearest"][0].identity == "s1-00000000"
    assert staff["name"] == "Ann" and staff["same"]
    assert own_loop["metrics"]["train/accuracy"] > 0.9
    assert loss["weights"].grad.abs().sum() > 0


def test_yaml_example(tmp_path):
    (tmp_path / "example.yaml").write_text(*blocks("evaluation.md", "yaml"))
    assert [str(test.data) for test in load_config(str(tmp_path / "example.yaml")).data.val][2:] == ["lfw", "probes"]


def test_every_key_is_documented():
    text = "".join((DOCS / f"{page}.md").read_text() for page in ("training", "methods", "backbones"))
    keys = {key for head in HEADS for key in flatten(Config(head={"name": head}))}
    assert [key for key in sorted(keys) if f"`{key}`" not in text] == []


def test_links_lead_somewhere():
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                anchor
            )
