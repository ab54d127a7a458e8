"""A fingerprint changes with the weights, wherever a file keeps them, and with nothing else."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import f2c as package


def fingerprint(proto, folder, **options):
    folder.mkdir()
    onnx.save(proto, folder / "model.onnx", **options)
    return package.load(folder / "model.onnx").fingerprint


def kernel_of(proto):
    return next(tensor for tensor in proto.graph.initializer if len(tensor.dims) == 4)


def retuned(proto):
    kernel = kernel_of(proto)
    kernel.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(kernel) + np.float32(1e-3), kernel.name))
    return proto


def quantised(proto):
    kernel = kernel_of(proto)
    steps = (numpy_helper.to_array(kernel) * 100).astype(np.int8)
    proto.graph.node.insert(0, helper.make_node("DequantizeLinear", ["steps", "step"], [kernel.name]))
    kernel.CopyFrom(numpy_helper.from_array(steps, "steps"))
    proto.graph.initializer.append(numpy_helper.from_array(np.float32(0.01), "step"))
    return proto


def as_version_1(proto):
    facts = json.loads(proto.metadata_props[0].value) | {"version": 1}
    del facts["checksum"]
    proto.metadata_props[0].value = json.dumps(facts)
    return proto


def test_an_export_matches_its_model_until_its_weights_change(trained, export, tmp_path):
    own, outside = package.load(trained).fingerprint, {"save_as_external_data": True, "size_threshold": 1024}
    assert fingerprint(onnx.shape_inference.infer_shapes(onnx.load(export)), tmp_path / "shapes") == own
    assert fingerprint(onnx.load(export), tmp_path / "outside", **outside) == own
    assert fingerprint(as_version_1(onnx.load(export)), tmp_path / "old") == own
    edited = fingerprint(retuned(onnx.load(export)), tmp_path / "edited")
    assert fingerprint(retuned(onnx.load(export)), tmp_path / "edited outside", **outside) == edited
    small = fingerprint(quantised(onnx.load(export)), tmp_path / "small")
    assert fingerprint(quantised(as_version_1(onnx.load(export))), tmp_path / "old and small") == small
    assert len({own, edited, small}) == 3


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "convert_attribute": True, "location": "w"}])
def test_weights_in_a_function_count(tmp_path, options):
    def model(seed):
        weights = numpy_helper.from_array(np.random.default_rng(seed).normal(size=(192, 8)).astype("f4"))
        steps = [
            helper.make_node("Constant", [], ["w"], value=weights),
            helper.make_node("Flatten", ["x"], ["flat"]),
            helper.make_node("MatMul", ["flat", "w"], ["y"]),
        ]
        sets = [helper.make_opsetid("", 13), helper.make_opsetid("own", 1)]
        ends = [[helper.make_tensor_value_info(*end)] for end in (("x", 1, ["n", 3, 8, 8]), ("y", 1, ["n", 8]))]
        graph = helper.make_graph([helper.make_node("Net", ["x"], ["y"], domain="own")], "net", *ends)
        function = helper.make_function("own", "Net", ["x"], ["y"], steps, sets[:1])
        return helper.make_model(graph, ir_version=8, opset_imports=sets, functions=[function])

    first, again, other = (fingerprint(model(seed), tmp_path / str(n), **options) for n, seed in enumerate((0, 0, 1)))
    assert first == again != other
