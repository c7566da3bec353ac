"""Small float models in the forms that TensorFlow's converter gives to Keras layers."""

import numpy as np

from qtool.model import Operator, Tensor
from tests.support import devices, litert
from tests.support.builder import Builder
from tests.support.flow_models import call, with_callees


def sqnr_on(runtime, model, quantized, arrays):
    samples = [array[:, None] for array in arrays]
    return litert.sqnr(devices.outputs(model, samples, "builtin"), devices.outputs(quantized, samples, runtime))


def with_open_batch(model):
    """As an export at Keras's default batch: each float activation's first axis is open, and stored as 1."""
    for tensor in model.tensors():
        if not tensor.is_constant and tensor.dtype != "variant" and len(tensor.shape) > 1 and tensor.shape[0] == 1:
            tensor.shape_signature = (-1, *tensor.shape[1:])
    return model


def batch_and(b, x, *sizes):
    """The vector [batch of x, *sizes], computed at run time."""
    shape = b.op("SHAPE", [x], (len(x.shape),), "int32", out_type="int32")
    batch = b.op("STRIDED_SLICE", [shape, [0], [1], [1]], (), "int32", shrink_axis_mask=1)
    return b.op("PACK", [batch, *sizes], (len(sizes) + 1,), "int32", values_count=len(sizes) + 1)


def flattening():
    b = Builder()
    image = b.conv(b.input((1, 6, 6, 3)), 4)
    flat = b.op("RESHAPE", [image, batch_and(b, image, 144)], (1, 144))
    return with_open_batch(b.model(b.dense(flat, 4)))


def dilated(lengths, rates, pads, size=3):
    """Conv1D or Conv2D. The stored shapes have a batch of 1 between the two halves, where it is really larger."""
    b, rates, pads = Builder(), np.array(rates), np.array(pads)
    padded = lengths + pads.sum(1)
    filling = np.stack([0 * rates, -padded % rates], 1)
    phases = -(-padded // rates)
    x = b.op("SPACE_TO_BATCH_ND", [b.input((1, *lengths, 3)), rates, pads + filling], (1, *phases.tolist(), 3))
    shorter, filters = (1, *(phases - size + 1).tolist(), 4), b.weights(4, size if len(rates) > 1 else 1, size, 3)
    options = {"padding": "VALID", "stride_w": 1, "stride_h": 1}
    if len(rates) == 1:
        x = b.op("EXPAND_DIMS", [x, -3], (1, *x.shape))
        x = b.op("CONV_2D", [x, filters, np.ones(4)], (1, *shorter), **options)
        x = b.op("RESHAPE", [x, [-1, *shorter[1:]]], shorter)
    else:
        x = b.op("CONV_2D", [x, filters, np.ones(4)], shorter, **options)
    y = b.op("BATCH_TO_SPACE_ND", [x, rates, filling], (1, *(padded - rates * (size - 1)).tolist(), 4))
    return with_open_batch(b.model(b.op("RELU", [y])))


def flex(b, action, inputs, shape=(), dtype="variant"):
    result = b.op("CUSTOM", inputs, shape, dtype)
    b.graph.operators[-1].custom_code = f"FlexTensorList{action}"
    return result


def recurrent(collects_in_list, steps=6, units=8, casts=False):
    """A SimpleRNN that returns its sequence, gathered in a TensorList or by slicing and joining."""
    b, condition, body = Builder(), Builder(1, "condition"), Builder(2, "body")
    x = b.input((1, steps, 4))
    sequence = b.op("TRANSPOSE", [x, [1, 0, 2]], (steps, 1, 4))
    if collects_in_list:
        buffer, state = (
            flex(b, "Reserve", [[-1, units], steps]),
            b.op("FILL", [batch_and(b, x, units), 0.0], (1, units)),
        )
    else:
        buffer, state = b.constant(np.zeros((steps, 1, units))), b.constant(np.zeros((1, units)))
    start = [b.constant(0, "int32"), buffer, state, sequence]
    counter, *_ = (condition.input(tensor.shape, tensor.dtype) for tensor in start)
    condition.finish(condition.op("LESS", [counter, steps], dtype="bool"))
    index, rows, state, inputs = (body.input(tensor.shape, tensor.dtype) for tensor in start)
    following = body.op("ADD", [index, 1], dtype="int32")
    given = body.dense(body.op("GATHER", [inputs, index], (1, 4)), units)
    state = body.op("TANH", [body.op("ADD", [given, body.dense(state, units, weights=body.weights(units, units) / 2)])])
    if collects_in_list:
        rows = flex(body, "SetItem", [rows, index, state])
    else:
        size, begin = (
            body.op("CONCATENATION", [body.op("RESHAPE", [i, [1]], (1,), "int32"), [rest] * 2], (3,), "int32")
            for i, rest in ((index, -1), (following, 0))
        )
        before = body.op("SLICE", [rows, [0, 0, 0], size], (1, 1, units))
        after = body.op("SLICE", [rows, begin, [-1, -1, -1]], (1, 1, units))
        before.shape_signature = after.shape_signature = (-1, 1, units)
        step = body.op("RESHAPE", [state, [1, 1, units]], (1, 1, units))
        rows = body.op("CONCATENATION", [before, step, after], rows.shape)
        rows = body.op("CAST", [rows]) if casts else rows
    body.finish(following, rows, state, inputs)
    rows = call(b, "WHILE", start, start, cond=condition.graph, body=body.graph)[1]
    rows = flex(b, "Stack", [rows, [-1, units]], (steps, 1, units), "float32") if collects_in_list else rows
    model = with_callees(b, b.op("TRANSPOSE", [rows, [1, 0, 2]], (1, steps, units)))
    return with_open_batch(model) if collects_in_list else model


def masked_embedding(dtype="int32"):
    """Negative ids count from the table's end. The rows of the id 0 are left out of the sum."""
    b = Builder()
    ids = b.input((1, 8), dtype)
    is_negative = b.op("LESS", [ids, b.constant(0, dtype)], dtype="bool")
    wrapped = b.op("SELECT_V2", [is_negative, b.op("ADD", [ids, b.constant(16, dtype)], dtype=dtype), ids], dtype=dtype)
    rows = b.op("GATHER", [b.random.normal(size=(16, 8)), wrapped], (1, 8, 8))
    mask = b.op("NOT_EQUAL", [ids, b.constant(0, dtype)], dtype="bool")
    mask = b.op("REVERSE_V2", [b.op("EXPAND_DIMS", [mask, 2], (1, 8, 1), "bool"), [1]], (1, 8, 1), "bool")
    return with_open_batch(b.model(b.op("SUM", [b.op("SELECT_V2", [mask, rows, 0.0]), 1], (1, 8))))


def upsampling(rows, columns):
    b = Builder()
    x = b.op("RESHAPE", [b.conv(b.input((1, 3, 2, 3)), 4), [1, 3, 1, 2, 4]], (1, 3, 1, 2, 4))
    x = b.op("TILE", [x, [1, 1, rows, 1, 1]], (1, 3, rows, 2, 4))
    x = b.op("RESHAPE", [x, [1, 3 * rows, 2, 1, 4]], (1, 3 * rows, 2, 1, 4))
    x = b.op("TILE", [x, [1, 1, 1, columns, 1]], (1, 3 * rows, 2, columns, 4))
    shape = (1, 3 * rows, 2 * columns, 4)
    return b.model(b.op("RESHAPE", [x, shape], shape))


def passed_weights(kind):
    """A matrix is an operand of an IF or a WHILE, inside which it is transposed for a dense layer."""

    def layer(inner, matrix, x):
        return inner.dense(x, 64, weights=inner.op("TRANSPOSE", [matrix, [1, 0]], (64, 64)))

    b, first, second = Builder(), Builder(1, "first"), Builder(2, "second")
    x, matrix = b.input((1, 64)), b.constant(b.weights(64, 64))
    if kind == "IF":
        for inner in (first, second):
            inner.finish(layer(inner, inner.input((64, 64)), inner.input((1, 64))))
        test = b.op("GREATER", [b.op("SUM", [x, [0, 1]], ()), 0.0], dtype="bool")
        return with_callees(b, *call(b, "IF", [test, matrix, x], [x], **{"then": first.graph, "else": first.graph}))
    start = [b.constant(0, "int32"), matrix, x]
    counter, *_ = (first.input(tensor.shape, tensor.dtype) for tensor in start)
    first.finish(first.op("LESS", [counter, 2], dtype="bool"))
    counter, passed, value = (second.input(tensor.shape, tensor.dtype) for tensor in start)
    second.finish(second.op("ADD", [counter, 1], dtype="int32"), passed, layer(second, passed, value))
    return with_callees(b, call(b, "WHILE", start, start, cond=first.graph, body=second.graph)[2])


def split(b, x, parts):
    outputs = [Tensor(f"{x.name}/part{i}", (*x.shape[:-1], x.shape[-1] // parts)) for i in range(parts)]
    b.graph.operators.append(Operator("SPLIT", [b.constant(-1, "int32"), x], outputs, {"num_splits": parts}))
    return outputs
