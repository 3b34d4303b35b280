"""The whole ONNX model: its inputs, its output and what it says about itself."""

import json
from importlib.metadata import version

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper

import graphnn
from graphnn_plugins.converters.onnx.translator import Translator, floats

Pieces = list[bytes | memoryview]

OPSET = 17
IR_VERSION = 8
"""Those of ONNX 1.12. Left to itself, the package writes versions that runtimes do not know yet."""

LARGEST = 2**31 - 2**24
"""The most bytes of weights: a file ends at 2 GiB, and the operators need some of that."""


def serialize(model: graphnn.Exported) -> Pieces:
    """The content of the file."""
    graph, formula = model.graph, model.formula()
    if (size := sum(array.nbytes for array in formula.arrays.values())) > LARGEST:
        raise graphnn.ModelError(
            f"the weights take {size:,} bytes, but an ONNX file holds {LARGEST:,} at most."
        )
    # The positions of frames can matter even where no value reads another frame.
    sequences = graph.looks_across_time or any(
        value.op == "input" and value.detail != "input" for step in formula.steps for value in step
    )
    translator = Translator(formula, sequences)
    rows = ["batch", "time"] if sequences else ["rows"]
    inputs = [floats("frames", *rows, graph.inputs)]
    if sequences:
        inputs.append(helper.make_tensor_value_info("lengths", TensorProto.INT64, ["batch"]))
    outputs = [floats("outputs", *(rows[:1] if graph.per_sequence else rows), graph.outputs)]
    proto = helper.make_model(
        helper.make_graph(translator.translate(), "graphnn", inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="graphnn",
        producer_version=version("graphnn"),
    )
    facts = {
        "meaning": graph.meaning,
        "classes": model.targets.names,
        "counts": model.targets.counts,
        "features": model.features,
    }
    helper.set_model_props(proto, {key: json.dumps(fact) for key, fact in facts.items() if fact})
    # Protobuf would copy the weights three times, so they are framed here and never handed to it.
    body = [proto.graph.SerializeToString()]
    for name, array in translator.tensors.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        head = TensorProto(name=name, dims=array.shape, data_type=kind).SerializeToString()
        numbers = _field(TensorProto.RAW_DATA_FIELD_NUMBER, [np.ravel(array).data.cast("B")])
        body += _field(GraphProto.INITIALIZER_FIELD_NUMBER, [head, *numbers])
    proto.ClearField("graph")
    return [proto.SerializeToString(), *_field(ModelProto.GRAPH_FIELD_NUMBER, body)]


def _field(number: int, content: Pieces) -> Pieces:
    """A protobuf field of bytes: its number, its size seven bits at a time, and its content."""
    size = sum(map(len, content))
    digits = [size >> shift & 127 for shift in range(0, size.bit_length() or 1, 7)]
    return [bytes([number << 3 | 2, *(digit | 128 for digit in digits[:-1]), digits[-1]]), *content]
