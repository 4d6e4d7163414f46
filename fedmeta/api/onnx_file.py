"""From a traced program to the bytes of an ONNX file. This needs the extra `export`."""

import math
from typing import Any

import onnxscript
import torch
from torch.export import ExportedProgram


def as_onnx(program: ExportedProgram, metadata: dict[str, str]) -> bytes:
    converted = torch.onnx.export(
        program,
        output_names=["probabilities", "certified"][: len(program.graph_signature.user_outputs)],
        dynamic_shapes=[{0: "count"}],
        custom_translation_table={torch.ops.aten.adaptive_max_pool2d.default: _adaptive_max_pool},
        verbose=False,
    )
    assert converted
    converted.model.metadata_props.update(metadata)
    for node in converted.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return bytes(converted.model_proto.SerializeToString())


def _adaptive_max_pool(maps: Any, size: list[int]) -> tuple[Any, Any]:
    """PyTorch cannot translate this common layer. The second output stands for unused indices."""
    op: Any = onnxscript.opset18  # its types are those of eager evaluation
    for axis, side, count in zip((2, 3), maps.shape[2:], size, strict=True):
        spans = [(n * side // count, math.ceil((n + 1) * side / count)) for n in range(count)]
        widest = max(end - first for first, end in spans)
        windows = [[min(first + n, end - 1) for n in range(widest)] for first, end in spans]
        gathered = op.Gather(maps, op.Constant(value=onnxscript.ir.tensor(windows)), axis=axis)
        maps = op.ReduceMax(gathered, [axis + 1], keepdims=0)
    return maps, op.Identity(maps)
