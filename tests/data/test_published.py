"""Sets as they are published: Parquet, folders with metadata, WebDataset's JSON, and TFace's records."""

import io
import json
import shutil
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import contents, f2c, people, picture, refused, tree
from tensorboard.summary.writer.record_writer import RecordWriter

import f2c as package
from f2c.data.packing.sources import base, open_source
from f2c.images.decode import decode, encode

IMAGES = [encode(np.asarray(picture(seed=seed)), lossy=False) for seed in range(6)]
NAMED = sorted((f"p{row % 3}", image) for row, image in enumerate(IMAGES))
CLASSES = {"info": {"features": {"label": {"names": ["p0", "p1", "p2"], "_type": "ClassLabel"}}}}


def packed(source, out, **options):
    package.pack(source, out, overwrite=True, **options)
    return sorted(record[1:] for record in contents(out))


def parquet(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(CLASSES)}), path, **options)
    return path


def hub_row(row, **others):
    return {"image": {"bytes": IMAGES[row], "path": "same.png" if row < 3 else None}} | others


def shard(path, notes, keys=range(6)):
    with tarfile.open(path, "w") as tar:
        for row, note in notes.items():
            for name, content in (
                (f"{keys[row]}.json", json.dumps(note).encode()),
                (f"{keys[row]}.rgb.png", IMAGES[row]),
            ):
                (entry := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(entry, io.BytesIO(content))
    return path


def test_parquet_shards_with_class_names(tmp_path):
    rows, out = [hub_row(row, label=row % 3) for row in range(6)], tmp_path / "out"
    rows += [hub_row(0, label=-1), hub_row(1, label=None), {"image": None, "label": 0}]
    first = parquet(tmp_path / "set/data/train-00000-of-00002.parquet", rows[:3])
    second = parquet(tmp_path / "set/data/train-00001-of-00002.parquet", rows[3:], row_group_size=2)
    (tmp_path / "set/banner.png").write_bytes(IMAGES[0])
    for source in (tmp_path / "set", first.parent, [first, second]):
        assert packed(source, out) == NAMED and package.open_dataset(out).manifest["rejected"] >= 3
        assert len({path for path, _, _ in contents(out)}) == 6
    assert len(packed(second, out)) == 3
    parquet(first.with_name("test-00000-of-00001.parquet"), rows[:1])
    assert "several splits" in refused("pack", first.parent, tmp_path / "other")
    first.write_bytes(first.read_bytes()[:-30])
    assert "cannot be read as Parquet" in refused("pack", first, tmp_path / "other")


def test_parquet_with_other_columns(tmp_path):
    rows = [{"png": IMAGES[row], "who": f"p{row % 3}", "path": f"p{row % 3}/{row}.png"} for row in range(6)]
    file, out = parquet(tmp_path / "faces.parquet", rows), tmp_path / "out"
    assert "'who'" in (message := refused("pack", file, out)) and "--label-column" in message
    assert packed(file, out, identity_depth=1) == NAMED
    f2c("pack", file, out, "--label-column", "Who", "--overwrite")
    assert people(out) == dict.fromkeys(["p0", "p1", "p2"], 2)
    assert "row 1" in refused("pack", parquet(file, [hub_row(0, label=[1, 2])]), tmp_path / "other")


@pytest.mark.parametrize(
    ("image", "rows", "options"),
    [(bytes(2**18), 8, {"use_dictionary": False}), (bytes(2**18), 40, {}), (b"x", 10**5, {})],
    ids=["compressed", "repeated", "rows"],
)
def test_parquet_that_expands_hugely_is_refused(tmp_path, monkeypatch, image, rows, options):
    monkeypatch.setattr(base, "MAX_BYTES", 2**20)
    table = pa.table({"image": pa.repeat(image, rows), "label": pa.repeat(1, rows)})
    pq.write_table(table, tmp_path / "small.parquet", compression="zstd", **options)
    assert "expands to over 100 times" in refused("pack", tmp_path / "small.parquet", tmp_path / "out")


def test_one_large_group_of_rows_is_read_a_little_at_a_time(tmp_path):
    noise = np.random.default_rng(0).bytes(2**25)
    rows = [{"image": noise[start : start + 2**12], "label": 0} for start in range(0, len(noise), 2**12)]
    file, before = parquet(tmp_path / "one.parquet", rows, write_batch_size=64), pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in open_source([file]).contents()) - before < len(noise) / 2


def image_folder(root, kind, label="label"):
    rows = [{"file_name": f"{'ab'[row // 3]}0/{row}.png", label: f"p{row % 3}", "text": "a, b"} for row in range(6)]
    for row, image in zip(rows, IMAGES, strict=True):
        (root / row["file_name"]).parent.mkdir(parents=True, exist_ok=True)
        (root / row["file_name"]).write_bytes(image)
    if kind == "parquet":
        return parquet(root / "metadata.parquet", rows)
    lines = map(json.dumps, rows) if kind == "jsonl" else ["\t".join(rows[0]), *("\t".join(x.values()) for x in rows)]
    (root / f"metadata.{kind}").write_text("\ufeff" + "\r\n\r\n".join(lines))
    return root / f"metadata.{kind}"


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_metadata_file_overrules_the_folders(tmp_path, kind):
    file, out = image_folder(tmp_path / "set/train", kind), tmp_path / "out"
    (file.parent / "a0/unlisted.png").write_bytes(IMAGES[0])
    for source in (file, file.parent, tmp_path / "set"):
        assert packed(source, out) == NAMED
    assert "unlisted.png,not listed" in (out / "rejected.csv").read_text()
    assert {name for name, _ in packed(file.parent, out, identity_depth=1)} == {"a0", "b0"}
    assert "unpack" in refused("pack", shutil.make_archive(tmp_path / "set", "zip", file.parent), tmp_path / "other")

    other = image_folder(tmp_path / "set/test", kind, label="who").parent
    assert "several splits" in refused("pack", tmp_path / "set", tmp_path / "other")
    assert "--label-column" in refused("pack", other, tmp_path / "other")
    assert packed(other, out, label_column="who") == NAMED


def test_tables_about_something_else_leave_the_folders_alone(tmp_path):
    source = tree(tmp_path / "in", "Ann/1.jpg", "Bo/1.jpg")
    (source / "metadata.csv").write_text("identity,age\nAnn,30\n")
    parquet(source / "ages.parquet", [{"identity": "Ann", "age": 30}])
    assert list(package.pack(source, tmp_path / "out").names) == ["Ann", "Bo"]


def test_other_commands_do_not_take_storage_folders_for_people(trained, tmp_path):
    assert "metadata.jsonl" in refused("eval", trained, image_folder(tmp_path, "jsonl").parent)


@pytest.mark.parametrize("line", ['{"file_name": "a0/0.png"', "[1]", '{"label": 1}', '{"path": "a.png", "label": []}'])
def test_a_bad_line_of_json_is_named(tmp_path, line):
    (tmp_path / "list.jsonl").write_text('{"file_name": "1.png", "label": 1}\n' + line)
    with pytest.raises(package.UserError, match="line 2"):
        package.pack(tmp_path / "list.jsonl", tmp_path / "out")


def test_shards_labelled_by_json(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    notes = [{row: {"label": row % 3, "who": f"p{row % 3}"} for row in rows} for rows in (range(3), range(3, 6))]
    files = [shard(folder / f"faces-00000{number}.tar", part) for number, part in enumerate(notes)]
    for source in (folder, files):
        assert packed(source, tmp_path / "out") == [(name[1], image) for name, image in NAMED]
    assert packed(folder, tmp_path / "out", label_column="who") == NAMED
    mixed = shard(tmp_path / "mixed.tar", {0: {"label": "face"}, 1: {"label": "face"}}, ["Ann/0", "Bo/1"])
    assert "--identity-pattern '(.*)/' gives 2" in refused("pack", mixed, tmp_path / "other")
    assert "only 'caption'" in refused("pack", shard(tmp_path / "a.tar", {0: {"caption": "Ann"}}), tmp_path / "other")


@pytest.mark.parametrize(
    "box",
    [
        {"bbox": [2, 4, 16, 8]},
        {"bbox": {"y": 4, "x": 2, "h": 8, "w": 16}},
        {"xmin": 2, "ymin": 4, "xmax": 18, "ymax": 12},
    ],
)
def test_every_kind_of_table_with_boxes_gives_crops(tmp_path, box):
    row = {"identity": "Ann"} | box
    (tmp_path / "0.png").write_bytes(IMAGES[0])
    (tmp_path / "list.jsonl").write_text(json.dumps({"file_name": "0.png"} | row))
    tables = parquet(tmp_path / "a.parquet", [hub_row(0, **row)]), shard(tmp_path / "a.tar", {0: row})
    for source in (tmp_path / "list.jsonl", *tables):
        ((_, crop),) = packed(source, tmp_path / "out")
        np.testing.assert_array_equal(decode(crop), decode(IMAGES[0])[4:12, 2:18])


def nested(number, content):
    """A protobuf field, with its length in two bytes."""
    return struct.pack("3B", number << 3 | 2, len(content) & 127 | 128, len(content) >> 7) + content


def test_tface_records(tmp_path):
    (folder := tmp_path / "TFR-set").mkdir()
    places = []
    for number in (0, 1):
        with open(folder / f"TFR-set-0000{number}.tfrecord", "wb") as file:
            for image in IMAGES[3 * number :][:3]:
                places.append(f"{number}\t{file.tell()}")
                feature = nested(1, b"image") + nested(2, nested(1, nested(1, image)))
                RecordWriter(file).write(nested(1, nested(1, feature)))
    (listed := tmp_path / "TFR-set.txt").write_text("".join(f"TFR-set\t{x}\t{n % 3}\n" for n, x in enumerate(places)))
    assert packed(listed, tmp_path / "out") == [(name[1], image) for name, image in NAMED]
    for source in (folder, folder / "TFR-set-00000.tfrecord"):
        assert "TFRecord" in refused("pack", source, tmp_path / "other")
    (folder / "TFR-set.index").write_text("".join(f"p{n % 3}/{n}.png\t{x}\n" for n, x in enumerate(places)))
    assert packed(folder, tmp_path / "out") == NAMED
    listed.write_text("TFR-set\t0\t5\t0\n")
    assert "at byte 5" in refused("pack", listed, tmp_path / "other")
