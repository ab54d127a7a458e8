"""Quantising an ONNX file to 8-bit integers, with onnxruntime's tools."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import onnx
import onnx.version_converter
from onnx import helper
from torch import Tensor

from f2c.errors import UserError
from f2c.models.onnx_graph import read_proto
from f2c.models.onnx_net import OnnxNet, without_telemetry

# The layers that have nearly all of the weights and the arithmetic, and the activations that merge into them.
_QUANTISED = ["Conv", "Gemm", "MatMul", "Relu", "Clip"]
_OLDEST_OPSET = 13  # that has a scale for each channel


def _modernised(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Old files list their weights among their inputs, which keeps onnxruntime from treating them as constants."""
    weights = {tensor.name for tensor in proto.graph.initializer}
    for listed in [each for each in proto.graph.input if each.name in weights]:
        proto.graph.input.remove(listed)
    proto.ir_version = max(proto.ir_version, 7)
    if all(opset.version >= _OLDEST_OPSET for opset in proto.opset_import if opset.domain in ("", "ai.onnx")):
        return proto
    return onnx.version_converter.convert_version(proto, _OLDEST_OPSET)


def _without_prelu(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """onnxruntime's PRelu branches on each value, and would take a third of an int8 IResNet's time."""
    for node in nodes:
        if node.op_type != "PRelu":
            yield node
            continue
        (x, slope), (y,) = node.input, node.output
        yield helper.make_node("Relu", [x], [f"{y}.above"])
        yield helper.make_node("Sub", [x, f"{y}.above"], [f"{y}.below"])
        yield helper.make_node("Mul", [f"{y}.below", slope], [f"{y}.sloped"])
        yield helper.make_node("Add", [f"{y}.above", f"{y}.sloped"], [y])


def quantise(net: OnnxNet, batches: Iterable[Tensor]) -> onnx.ModelProto:
    """The range of each layer's values is that of the `batches` of inputs."""
    feeds = ({net.input: feed} for batch in batches for feed in net.feeds(batch))
    with without_telemetry(), TemporaryDirectory() as folder:
        from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

        given, folded, quantised = (Path(folder, f"{name}.onnx") for name in ("given", "folded", "quantised"))
        try:
            onnx.save(_modernised(read_proto(net.path)), given)
            quant_pre_process(given, folded, skip_symbolic_shape=True)
            quantize_static(
                folded,
                quantised,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=_QUANTISED,
                activation_type=QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # without VNNI, an x86 CPU adds products in 16 bits, which 8-bit weights overflow
            )
        except (UserError, OSError):
            raise
        except Exception as error:  # their kinds share no other base
            raise UserError(f"onnxruntime cannot quantise this model ({str(error)[:300]}). Leave out --int8.") from None
        proto = onnx.load(quantised)
    nodes = list(_without_prelu(proto.graph.node))
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    return proto
