"""Reading an ONNX file's operations and weights."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import helper
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from f2c.errors import UserError

_REDUCED = [onnx.TensorProto.DataType.Value(name) for name in ("FLOAT16", "BFLOAT16", "INT8", "UINT8", "INT4", "UINT4")]
_LAYERS = ("Conv", "Gemm", "MatMul", "Einsum", "Quantize")  # parts of the names of a net's own operations


def _every[T: Message](kind: type[T], part: Message) -> Iterator[T]:
    """Weights and nodes can be in constants, branches and functions too."""
    if isinstance(part, kind):
        yield part
    if not isinstance(part, onnx.TensorProto):  # listing its fields would copy its weights
        for field, value in part.ListFields():
            if field.message_type:
                for inner in [value] if isinstance(value, Message) else value:
                    yield from _every(kind, inner)


def read_proto(path: Path) -> onnx.ModelProto:
    """With the weights that it keeps in other files."""
    try:
        proto = onnx.load(path, load_external_data=False)
        for tensor in filter(uses_external_data, _every(onnx.TensorProto, proto)):  # onnx's own loop misses sparse ones
            load_external_data_for_tensor(tensor, str(path.absolute().parent))
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise UserError(f"{path} is damaged, or is not an ONNX file ({error}). Copy it again.") from None
    return proto


def checksum(proto: onnx.ModelProto) -> str:
    """Of the operations and their weights, in whichever file those were stored."""
    for tensor in _every(onnx.TensorProto, proto):
        tensor.ClearField("data_location")
    digest, graph = hashlib.sha256(), proto.graph
    for part in (*graph.node, *graph.initializer, *graph.sparse_initializer, *proto.functions):
        digest.update(part.SerializeToString())
    digest.update(repr([output.name for output in graph.output]).encode())
    return digest.hexdigest()[:16]


def has_reduced_precision(proto: onnx.ModelProto) -> bool:
    return any(tensor.data_type in _REDUCED for tensor in _every(onnx.TensorProto, proto))


def trains_its_batch_norm(proto: onnx.ModelProto) -> bool:
    """In training mode, a BatchNorm gives the batch's statistics as further outputs."""
    return any(node.op_type == "BatchNormalization" and len(node.output) > 1 for node in _every(onnx.NodeProto, proto))


def opening(proto: onnx.ModelProto, images: str) -> onnx.ModelProto | None:
    """What a graph does to its input `images` before its first layer, as a model. None if it does nothing."""
    proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
    graph, nodes, of_images = proto.graph, [], {images}
    end = graph.output[0].name
    for node in graph.node:
        if fed := [name for name in node.input if name in of_images]:
            if any(layer in node.op_type for layer in _LAYERS):
                end = fed[0]
                break
            of_images.update(node.output)
        nodes.append(node)
    if end == images:
        return None
    used = {name for node in nodes for inner in _every(onnx.NodeProto, node) for name in inner.input}
    inputs = [each for each in graph.input if each.name == images]
    weights = [tensor for tensor in graph.initializer if tensor.name in used]
    part = helper.make_graph(nodes, "opening", inputs, [onnx.ValueInfoProto(name=end)], weights)
    return helper.make_model(part, ir_version=max(4, proto.ir_version), opset_imports=proto.opset_import)
