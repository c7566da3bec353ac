"""Small models that use the less common parts of the file formats."""

import numpy as np

from qtool.model import ArrayBuffer, Operator, Quantization, Signature, Tensor
from qtool.model.dtypes import pack_int4
from tests.support.builder import Builder


def convolutional():
    b = Builder()
    x = b.depthwise(b.conv(b.input((1, 6, 6, 3)), 8, activation="RELU6"))
    window = {"padding": "VALID", "stride_w": 2, "stride_h": 2, "filter_width": 2, "filter_height": 2}
    x = b.op("PAD", [b.op("MAX_POOL_2D", [x], (1, 3, 3, 8), **window), [[0, 0], [0, 1], [0, 1], [0, 0]]], (1, 4, 4, 8))
    x = b.op("MEAN", [b.op("ADD", [b.op("MUL", [x, b.weights(8)]), b.weights(8)]), [1, 2]], (1, 8))
    scores = b.op("SOFTMAX", [b.dense(x, 4)], beta=1.0)
    model = b.model(b.op("CONCATENATION", [scores, x], (1, 12), axis=1))
    graph = model.graphs[0]
    model.signatures = [Signature("classify", graph, {"image": graph.inputs[0]}, {"scores": graph.outputs[0]})]
    model.metadata, model.attachments = {"author": b"nobody"}, {"labels.txt": b"a\nb\nc\nd\n"}
    return model


def attention():
    b = Builder()
    x = b.op("GATHER", [b.weights(16, 8), b.input((1, 4), "int32")], (1, 4, 8))
    keys = b.op("TRANSPOSE", [b.dense(x, 8), [0, 2, 1]], (1, 8, 4))
    logits = b.op("ADD", [b.op("BATCH_MATMUL", [b.dense(x, 8), keys], (1, 4, 4)), np.triu(np.full((4, 4), -1e9), 1)])
    mixed = b.op("BATCH_MATMUL", [b.op("SOFTMAX", [logits], beta=1.0), x], (1, 4, 8))
    return b.model(b.op("RESHAPE", [b.op("TANH", [mixed]), [1, 32]], (1, 32)))


def branching():
    def branch(name, seed):
        b = Builder(seed, name)
        return b.finish(b.dense(b.input((1, 4)), 4, name=name))

    b, callees = Builder(), [branch("then", 1), branch("else", 2)]
    x = b.input((1, 4))
    positive = b.op("GREATER", [b.op("SUM", [x, [0, 1]], ()), 0.0], dtype="bool")
    result = b.op("IF", [positive, x], (1, 4))
    b.graph.operators[-1].subgraphs = dict(zip(("then_subgraph_index", "else_subgraph_index"), callees, strict=True))
    return b.model(result, callees=callees)


def normalizing_circle():
    b = Builder()
    x = b.op("INSTANCE_NORM", [b.conv(b.input((1, 4, 4, 2)), 4), b.weights(4), b.weights(4)], epsilon=1e-5)
    model = b.model(b.dense(b.op("RMS_NORM", [x, b.weights(4)], epsilon=1e-5), 3))
    model.format = "circle"
    return model


def blockwise():
    """Returns the model and its real weights."""
    b = Builder()
    y = b.dense(b.input((1, 64)), 4)
    weights = b.graph.operators[0].inputs[1]
    codes, scale = b.random.integers(-7, 8, (4, 64)), b.random.integers(1, 9, (4, 2)).astype(np.float32) / 64
    weights.dtype, weights.data = "int4", ArrayBuffer(pack_int4(codes))
    weights.quantization = Quantization(scale, np.zeros((4, 2), np.int64), block_size=32)
    return b.model(b.op("NEG", [y])), codes * np.repeat(scale, 32, axis=1)


def sparse(block=(1, 1), dtype="float32"):
    """A dense layer behind DENSIFY, its weights in compressed rows of blocks. Returns the model and the weights."""
    b = Builder()
    rows, columns = 4 // block[0], 8 // block[1]
    kept = b.random.random((rows, columns)) < 0.5
    blocks = (b.random.integers(1, 8, (rows, columns, *block)) * kept[..., None, None]).astype(dtype)
    compressed = {
        "format": 1,
        "array_segments_type": 1,
        "array_segments": np.cumsum([0, *kept.sum(axis=1)]).astype(np.int32),
        "array_indices_type": 3,
        "array_indices": np.nonzero(kept)[1].astype(np.uint8),
    }
    levels = [{"format": 0, "dense_size": size} for size in (rows, *block)]
    layout = {
        "traversal_order": (0, 1, 2, 3),
        "block_map": (0, 1),
        "dim_metadata": [levels[0], compressed, *levels[1:]],
    }
    packed, weights = (
        Tensor("packed", (4, 8), dtype, ArrayBuffer(blocks[kept]), sparsity=layout),
        Tensor("w", (4, 8), dtype),
    )
    b.graph.operators.append(Operator("DENSIFY", [packed], [weights]))
    if dtype != "float32":
        weights = b.op("DEQUANTIZE", [weights])
    return b.model(b.dense(b.input((1, 8)), 4, weights=weights)), blocks.transpose(0, 2, 1, 3).reshape(4, 8)
