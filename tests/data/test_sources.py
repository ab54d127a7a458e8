import hashlib
import json
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import lmdb
import numpy as np
import pytest
from support import contents, f2c, people, picture, refused, save, tree

from f2c.data import tables
from f2c.files import read_table
from f2c.images.decode import decode, encode

PATHS = ["Ann Lee/first one.jpg", "Ann Lee/2.JPG", "bob/a, b.png"]


@pytest.fixture
def listed(tmp_path):
    return [save(tmp_path / path, picture(seed=seed)).read_bytes() for seed, path in enumerate(PATHS)]


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", "{path} {label}\n"),
        ("", "{path}\t{label}\r\n\r\n"),
        ("\ufeffpath,label\r\n", '"{path}",{label}\r\n'),
        ("My people;\n;\nLabel;File\n", "{label};{path}\n"),
        ("id,image,note,identity\n", '5,"{path}",,{label}\n'),
        ("# a comment\n", "./{path}   {label}  \n"),
    ],
)
@pytest.mark.parametrize("labels", [("1", "1", "907"), ("Ann", "Ann", "Zoë")])
def test_lists(tmp_path, listed, header, line, labels):
    body = "".join(line.format(path=path, label=label) for path, label in zip(PATHS, labels, strict=True))
    (tmp_path / "list.csv").write_bytes((header + body).encode())
    f2c("pack", tmp_path / "list.csv", tmp_path / "out", "--workers", 1)
    assert contents(tmp_path / "out") == list(zip(PATHS, labels, listed, strict=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.jpg 1\nb.jpg\n", "line 2"),
        (b"b.jpg\na.jpg 1\n", "line 1"),
        (b"a.jpg,1,2\nb.jpg,3,4\n", "headed 'label'"),
        ("é.jpg 1\n".encode("cp1252"), "UTF-8"),
        (b"\n\n", "empty"),
        (b"nowhere.jpg 1\n", "No such file"),
    ],
)
def test_bad_lists(tmp_path, content, message):
    (tmp_path / "list.txt").write_bytes(content)
    assert message in refused("pack", tmp_path / "list.txt", tmp_path / "out", "--workers", 1)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("7.0", "7"), ("-1,00", "-1"), ("3.000000", "3"), ("007.0", "007"), *((x, x) for x in ("7.5", "1,000", "v1.0"))],
)
def test_a_whole_number_loses_its_decimals(cell, expected):
    assert tables.without_zero_decimals(cell) == expected


def test_a_label_is_the_same_however_its_accents_are_written(tmp_path):
    (tree(tmp_path, "1.jpg", "2.jpg") / "list.csv").write_text("1.jpg,Zoe\u0308\n2.jpg,Zo\u00eb\n")
    f2c("pack", tmp_path / "list.csv", tmp_path / "out", "--workers", 1)
    assert people(tmp_path / "out") == {"Zoe\u0308": 2}


def test_labels_that_say_unknown_are_left_out(tmp_path):
    labels = ["Na", "unknown", "Unknown", "", "N/A", "-1", "-1.0", "new_whale", "Nan"]
    tree(tmp_path, *(f"{row}.jpg" for row in range(len(labels))))
    (tmp_path / "list.csv").write_text("path,identity\n" + "".join(f"{n}.jpg,{x}\n" for n, x in enumerate(labels)))
    assert "7 were left out" in f2c("pack", tmp_path / "list.csv", tmp_path / "out", "--workers", 1)
    assert people(tmp_path / "out") == {"Na": 1, "Nan": 1}
    assert all("unknown" in reason for _, reason in read_table(tmp_path / "out/rejected.csv", 7, 2))


@pytest.mark.parametrize(
    ("header", "boxes"),
    [
        ("bbox", ['"[2.0, 4.0, 16.0, 16.0]"', "26 2 20 20", "", "90 0 9 9"]),
        ("xmin,ymin,xmax,ymax", ["2,4,18,20", "26,2,46,22", ",,,", "0.1,0.1,0.6,0.6"]),
    ],
)
def test_a_list_with_boxes_gives_each_identity_its_own_part(tmp_path, header, boxes):
    whole = np.asarray(picture(48, 24))
    save(tmp_path / "0.png", picture(48, 24))
    rows = "".join(f"{name},0.png,{box}\n" for name, box in zip("abcd", boxes, strict=True))
    (tmp_path / "list.csv").write_text(f"identity,path,{header}\n{rows}")
    assert "1 were left out" in f2c("pack", tmp_path / "list.csv", tmp_path / "out", "--workers", 1)
    for (_, _, data), part in zip(
        contents(tmp_path / "out"), (whole[4:20, 2:18], whole[2:22, 26:46], whole), strict=True
    ):
        np.testing.assert_array_equal(decode(data), part)


@pytest.mark.parametrize("with_index", [True, False])
def test_records_written_by_mxnet(formats, tmp_path, with_index):
    source = formats / "mxnet_written/train.rec"
    f2c("pack", source if with_index else shutil.copy(source, tmp_path), tmp_path / "out")
    records = json.loads((source.parent / "expected.json").read_text()).values()
    expected = [(str(record["label"][0]), record["body_sha256"]) for record in records if record["body_len"]]
    assert [(name, hashlib.sha256(data).hexdigest()) for _, name, data in contents(tmp_path / "out")] == expected


def test_records_without_a_header_record(formats, tmp_path):
    f2c("pack", formats / "im2rec_cars/train.rec", tmp_path / "out")
    assert [(name, data[:2]) for _, name, data in contents(tmp_path / "out")] == [("4", b"\xff\xd8")] * 12


def test_a_truncated_rec_is_an_error(formats, tmp_path):
    (tmp_path / "train.rec").write_bytes((formats / "mxnet_written/train.rec").read_bytes()[:3000])
    assert "record 4" in refused("pack", tmp_path / "train.rec", tmp_path / "out")


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


@pytest.mark.parametrize("before", [b"\x0a", b"\x08\x03\x10\x20\x18\x20\x22"], ids=["packer", "trainer"])
def test_ffc_lmdb(tmp_path, listed, before):
    with lmdb.open(str(tmp_path / "db")) as environment, environment.begin(write=True) as transaction:
        for i, data in enumerate(listed):
            transaction.put(f"db_{i}".encode(), before + varint(len(data)) + data)
    assert "_kv.txt" in refused("pack", tmp_path / "db", tmp_path / "out")
    (tmp_path / "db/db_kv.txt").write_text("db_0 5\ndb_1 5\ndb_2 9\n")
    f2c("pack", tmp_path / "db", tmp_path / "out")
    assert contents(tmp_path / "out") == list(zip(["db_0", "db_1", "db_2"], "559", listed, strict=True))
    (tmp_path / "db/db_kv.txt").write_text("db_7 5\n")
    assert "db_7" in refused("pack", tmp_path / "db", tmp_path / "other")


def test_a_long_list_keeps_every_line_and_its_number(tmp_path):
    lines = [f"some one/{i}.JPG  {i % 7}" if i % 5 else "# a remark" for i in range(20_000)]
    (tmp_path / "list.txt").write_text("\r\n".join(lines))
    expected = [(i + 1, [f"some one/{i}.JPG", str(i % 7)]) for i in range(20_000) if i % 5]
    assert list(tables.read_rows(tmp_path / "list.txt")) == expected
    (tmp_path / "list.txt").write_text("\n".join([*lines, "x" * 4096, "x" * 4097]))
    assert "line 20002: binary, or over 4096" in refused("pack", tmp_path / "list.txt", tmp_path / "out")


SIX = [(f"imgs/p{i // 2}/{i}.jpg", i // 2) for i in range(6)]


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("list.txt", "", "{label} {path}"),
        ("list.txt", "", "who{label} {path}"),
        ("sop.txt", "image_id class_id super_class_id path\n", "{row} {label} 1 {path}"),
        ("mxnet.lst", "", "{row}\t{label}.000000\t{path}"),
        ("train.lst", "", "1\t{path}\t{label}"),
        ("train.lst", "", "0\t{path}\t{label}\t1\t2\t30\t31"),
        ("lst", "", "0\t{path}\t{label}\t1\t2\t30\t31\t9\t21\t15\t10\t20\t12\t12\t18\t24\t24"),
    ],
)
def test_lists_whose_path_is_not_first(tmp_path, name, header, line, capsys):
    tree(tmp_path, *(path for path, _ in SIX))
    body = "".join(line.format(row=row, path=path, label=label) + "\n" for row, (path, label) in enumerate(SIX))
    (tmp_path / name).write_text(header + body)
    f2c("pack", tmp_path / name, tmp_path / "out", "--workers", 1)
    assert [(path, int(label[-1])) for path, label, _ in contents(tmp_path / "out")] == SIX
    assert "identities from column" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "zstdtar", "shards"])
def test_archives_are_packed_without_unpacking(tmp_path, kind):
    source = tree(tmp_path / "in", *(path for path, _ in SIX), "__MACOSX/imgs/p0/0.jpg")
    if kind == "shards":
        (archive := tmp_path / "shards").mkdir()
        for row, (path, label) in enumerate(SIX):
            (tmp_path / "label").write_text(f"p{label}\n")
            with tarfile.open(archive / f"faces-{row // 3:04d}.tar", "a") as shard:
                shard.add(source / path, f"{row:05d}.jpg")
                shard.add(tmp_path / "label", f"{row:05d}.cls")
    else:
        archive = Path(shutil.make_archive(tmp_path / "faces", kind, source))
    f2c("pack", archive, tmp_path / "out")
    expected = [(f"p{label}", (source / path).read_bytes()) for path, label in SIX]
    assert sorted(record[1:] for record in contents(tmp_path / "out")) == sorted(expected)
    if kind != "shards":
        archive.write_bytes(archive.read_bytes()[: 7 * 512 if kind == "tar" else -900])
        assert "cannot be read" in refused("pack", archive, tmp_path / "other")


def test_a_rec_of_any_name_gives_aligned_faces(tmp_path):
    (tmp_path / "set").mkdir()
    with open(tmp_path / "set/faces.rec", "wb") as file:
        for _, label in SIX:
            payload = struct.pack("<IfQQ", 0, label, 0, 0) + encode(np.asarray(picture(112, 112)), lossy=True)
            file.write(struct.pack("<II", 0xCED7230A, len(payload)) + payload + bytes(-len(payload) % 4))
    f2c("pack", tmp_path / "set", tmp_path / "out")
    assert people(tmp_path / "out") == dict.fromkeys("012", 2) and f2c("info", tmp_path / "out", "--json")["aligned"]


def test_a_damaged_zip_that_uses_zstd(tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "faces.zip", "w", zipfile.ZIP_ZSTANDARD) as zipped:
        zipped.writestr("ann/1.jpg", bytes(999))
        zipped.writestr("bo/1.jpg", bytes(999))
    archive.write_bytes(archive.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"oops"))
    assert "faces.zip cannot be read" in refused("pack", archive, tmp_path / "out")
