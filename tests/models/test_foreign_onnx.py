"""Other people's ONNX files, against the same arithmetic in numpy."""

import hashlib
import pickle

import cv2
import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from support import f2c, picture, refused, save

import f2c as package

IMAGES = np.stack([np.asarray(picture(16, 16, seed)) for seed in range(5)])
PLANES = IMAGES.transpose(0, 3, 1, 2).astype(float)
MEAN, STD = np.array([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]])[..., None, None]
SIGNED, IMAGENET = PLANES / 127.5 - 1, (PLANES - MEAN) / STD
PLAIN = "a = Identity(x)"


def weights(inputs):
    return np.random.default_rng(0).normal(size=(inputs, 8)).astype("f4")


def linear(path, opening=PLAIN, takes="float[n,3,16,16]", inputs=768, ending="y = Identity(z)", gives="", **constants):
    """`opening` makes `a` of the input `x`, a matrix makes `z` of that, and `ending` makes the outputs of `z`."""
    proto = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 15, "own": 1]>
        net ({takes} x) => ({gives or "float[n,8] y"}) {{ {opening} flat = Flatten(a) z = MatMul(flat, w) {ending} }}
        <domain: "own", opset_import: ["": 15]> Divide (u, v) => (q) {{ q = Div(u, v) }}""")
    if "own." not in opening:
        proto.ClearField("functions")
    for name, values in ({"w": weights(inputs)} | constants).items():
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(values, "f4"), name))
    onnx.save(proto, path / "m.onnx")
    return path / "m.onnx"


def check(vectors, inputs):
    outputs = inputs.reshape(len(inputs), -1) @ weights(inputs[0].size)
    np.testing.assert_allclose(vectors, outputs / np.linalg.norm(outputs, axis=1)[:, None], atol=1e-4)


@pytest.mark.parametrize(
    ("opening", "constants", "seen"),
    [
        (PLAIN, {}, SIGNED),
        ("b = Sub(x, p) a = Mul(b, q)", {"p": 127.5, "q": 1 / 128}, SIGNED),
        ("b = Sub(x, p) a = Div(b, q)", {"p": MEAN, "q": STD}, IMAGENET),
        ("b = Sub(x, p) a = Div(b, q)", {"p": MEAN / 255, "q": STD / 255}, IMAGENET),
        ("b = Mul(p, x) a = Add(b, q)", {"p": 2, "q": -1}, SIGNED),
        ("b = Mul(x, p) a = Add(b, p)", {"p": 0.5}, PLANES),
        ("a = Sub(x, p)", {"p": MEAN}, PLANES - MEAN),
        ("p = Constant<value_float = 255.0>() a = own.Divide(x, p)", {}, PLANES),
        (
            "a = BatchNormalization(x, s, b, m, v)",
            {"s": np.ones(3), "b": np.zeros(3), "m": MEAN.ravel(), "v": STD.ravel() ** 2},
            IMAGENET,
        ),
        ("[Sub_0] b = Sub(x, p) [Mul_1] a = Mul(b, q)", {"p": 0, "q": 1}, SIGNED),
    ],
    ids=["none", "mxnet", "imagenet", "to 1", "doubled", "halved", "caffe", "function", "batch norm", "only names"],
)
def test_the_scaling_is_found_from_what_the_graph_does(tmp_path, opening, constants, seen):
    check(package.load(linear(tmp_path, opening, **constants), mirror=False).embed(IMAGES), seen)


@pytest.mark.parametrize(
    ("graph", "options", "seen"),
    [
        ({"takes": "float[1,3,16,16]"}, {}, SIGNED),
        ({"takes": "float[4,16,16,3]"}, {}, SIGNED.transpose(0, 2, 3, 1)),
        ({"takes": "float[n,3,16,12]", "inputs": 576}, {"landmarks": "none"}, SIGNED[..., 2:14]),
        ({"takes": "uint8[n,16,16,3]", "opening": "b = Cast<to = 1>(x) a = Sub(b, p)", "p": 99}, {}, IMAGES - 99.0),
        ({"takes": "float[n,1,16,16]", "inputs": 256}, {}, (IMAGES / 127.5 - 1) @ [0.299, 0.587, 0.114]),
        ({"takes": "float[n,16,16,1]", "inputs": 256}, {}, (IMAGES / 127.5 - 1) @ [0.299, 0.587, 0.114]),
        (
            {"ending": "y = ReduceL2<axes = [1]>(z)", "gives": "float[n,1] y, float[n,3,16,16] a, float[n,8] z"},
            {},
            SIGNED,
        ),
        ({"ending": "y = Neg(z)", "gives": "float[n,8] y, float[n,8] z"}, {"net": "z"}, SIGNED),
        ({}, {"channels": "bgr", "scaling": (0, 255)}, PLANES[:, ::-1]),
        ({}, {"scaling": (MEAN.ravel(), STD.ravel())}, IMAGENET),
    ],
    ids=["batch 1", "planes last", "narrow", "uint8", "grey", "grey last", "norm", "chosen", "told", "per channel"],
)
def test_inputs_and_outputs_of_every_form(tmp_path, graph, options, seen):
    settings = {name: value for name, value in options.items() if name != "landmarks"}
    model = package.load(linear(tmp_path, **graph), mirror=False, **settings)
    check(pickle.loads(pickle.dumps(model)).embed(IMAGES, options.get("landmarks")), seen)


def test_a_file_of_any_size_takes_faces_of_112_with_their_mirrors(tmp_path):
    model, face = package.load(linear(tmp_path, takes="float[n,3,h,w]", inputs=3 * 112**2)), picture(112, 112)
    planes = np.asarray(face).transpose(2, 0, 1)[None] / 127.5 - 1
    check(model.embed(face), planes + planes[..., ::-1])
    assert model.preprocess.aligned


def test_a_pedestrians_crop_is_stretched_and_no_face_is_sought(tmp_path):
    crop, model = picture(5, 14), linear(tmp_path, takes="float[n,3,32,16]", inputs=1536)
    save(tmp_path / "in/Ann/1.png", crop)
    scaling = ",".join(map(str, np.r_[MEAN, STD].ravel()))
    f2c("embed", model, tmp_path / "in", tmp_path / "out", "--no-mirror", "--keep-poor", "--scaling", scaling)
    planes = cv2.resize(np.asarray(crop), (16, 32)).transpose(2, 0, 1)
    check(np.load(tmp_path / "out/embeddings.npy"), ((planes - MEAN) / STD)[None])


@pytest.mark.parametrize(
    ("opening", "constants", "settings"),
    [
        (PLAIN, {}, b"((16, 16), 'rgb', 127.5, 127.5, True)"),
        (
            "[_minus0] b = Sub(x, p) [_mul0] a = Mul(b, q)",
            {"p": 127.5, "q": 1 / 128},
            b"((16, 16), 'rgb', 0.0, 1.0, True)",
        ),
    ],
)
def test_the_fingerprint_is_the_first_releases(tmp_path, opening, constants, settings):
    path = linear(tmp_path, opening, **constants)
    released = hashlib.sha256(settings + onnx.load(path).graph.SerializeToString()).hexdigest()[:16]
    assert package.load(path).fingerprint == released
    others = ({"mirror": False}, {"scaling": (1, 2)}, {"scaling": (1, 1, 2, 2, 2, 2)}, {"channels": "bgr"})
    assert len({released, *(package.load(path, **options).fingerprint for options in others)}) == 5


def test_a_model_that_sees_no_difference_is_never_used_silently(tmp_path, capsys):
    folded = {"w": weights(768) / 127.5, "b": -weights(768).sum(0)}  # the scaling is in the first layer's weights
    path = linear(tmp_path, ending="y = Add(z, b)", **folded)
    with pytest.raises(package.UserError, match=r"look alike .* --scaling 0,1\."):
        package.load(path)
    check(package.load(path, scaling=(0, 1), mirror=False).embed(IMAGES), SIGNED)
    assert not capsys.readouterr().err
    package.load(path, scaling=(127.5, 127.5))
    assert "look alike" in capsys.readouterr().err
    package.load(linear(tmp_path, w=np.zeros((768, 8))))
    assert "look alike" in capsys.readouterr().err


STATISTICS = {"ending": "y, m, v = BatchNormalization<training_mode = 1>(z, p, q, r, s)"} | dict.fromkeys(
    "pqrs", [1] * 8
)


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (STATISTICS, [], "training mode"),
        (STATISTICS | {"takes": "float[1,3,16,16]"}, [], "training mode"),
        ({"ending": "m = ReduceMean<axes = [0]>(z) y = Sub(z, m)"}, [], "depends on its batch"),
        ({"opening": "a = Add(x, p)", "p": 1000}, [], "with --scaling"),
        ({"ending": "y = Neg(z)", "gives": "float[n,8] y, float[n,8] z"}, [], "Name the embedding with --net"),
        ({}, ["--net", "gallery"], "no output 'gallery'"),
        ({"takes": "float[n,4,16,16]", "inputs": 1024}, [], "4 channels"),
        ({"takes": "uint8[n,16,16,3]", "opening": "a = Cast<to = 1>(x)"}, ["--scaling", "0,255"], "uint8"),
        ({"takes": "float[n,1,16,16]", "inputs": 256}, ["--channels", "bgr"], "grey"),
        *(({}, ["--scaling", text], "from 0 to 255") for text in ("1,2,3", "0.5,0.5", "a,b", "1,2,3,4", "nan,1")),
    ],
)
def test_refusals(tmp_path, faces, graph, options, message):
    assert message in refused("eval", linear(tmp_path, **graph), faces / "val", *options)
