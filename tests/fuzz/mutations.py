"""Seeded damage: to a file's bytes, which tests the readers, and to a model's meaning, which reaches past them."""

import io
import re
from contextlib import suppress

import numpy as np

from qtool import formats
from qtool.formats.builtins import BUILTINS
from qtool.model import ArrayBuffer, Quantization

EDGES = (0, 1, 2, 3, 4, 5, 7, 8, 64, 127, 128, 255, 256, 65535, 1 << 20, 1 << 30, (1 << 31) - 1, -1, -2, -(1 << 31))
REALS = (0.0, -1.0, 1e-45, 1e-30, 1e30, 3e38, -3e38, np.inf, -np.inf, np.nan)
DTYPES = ("float32", "float16", "int32", "uint32", "int64", "int16", "int8", "uint8", "int4", "bool", "string")
WORDS = (b"", b"nan", b"-1", b"0", b"1e999", b"99999999999999999999", b"null", b"[]", b'"', b"\n", b",", b"\xff", b"O")


def damage_bytes(content, random, places=None):
    """`places` are the positions worth changing, if not all are."""
    damaged = bytearray(content)
    for _ in range(random.choice((1, 1, 1, 2, 4, 16))):
        at = int(random.choice(places)) if places is not None else random.randrange(len(damaged) + 1)
        word, length = at - at % 4, random.choice((1, 4, 16, 256))
        match random.choices(range(8), (5, 5, 5, 5, 1, 1, 1, 1))[0]:
            case 0:
                damaged[at : at + 1] = random.randbytes(1)
            case 1:
                damaged[at : at + 1] = bytes(byte ^ 1 << random.randrange(8) for byte in damaged[at : at + 1])
            case 2:
                damaged[word : word + 4] = random.choice(EDGES).to_bytes(4, "little", signed=True)
            case 3:
                value = int.from_bytes(damaged[word : word + 4], "little") + random.choice((-4, -1, 1, 4))
                damaged[word : word + 4] = (value % (1 << 32)).to_bytes(4, "little")
            case 4:
                del damaged[at:]
            case 5:
                del damaged[at : at + length]
            case 6:
                damaged[at:at] = random.randbytes(length)
            case 7:
                damaged[at : at + length] = bytes(length)
    return bytes(damaged)


def damage_words(content, random):
    """Replaces a number or a word, as in a text file or an array's header."""
    words = list(re.finditer(rb"[\w.+-]+", content[:4096]))
    start, end = random.choice(words).span()
    return content[:start] + random.choice((*WORDS, random.choice(words)[0])) + content[end:]


def structure_places(path):
    """The positions in a model file that are not weights."""
    content = path.read_bytes()
    is_structure = np.ones(len(content), bool)
    for tensor in formats.load(path).tensors():
        if tensor.data and tensor.data.nbytes > 64:
            start = content.find(tensor.data.read().tobytes())
            is_structure[start : start + tensor.data.nbytes] = False
    return np.flatnonzero(is_structure)


def damage_meaning(path, random):
    """A well-formed file whose model has been edited at random."""
    while True:
        model, file = formats.load(path), io.BytesIO()
        # Some edits do not apply to what they drew, or cannot be written; those are drawn again.
        with suppress(Exception):
            for _ in range(random.choice((1, 1, 2))):
                random.choice(_EDITS)(random.choice(model.graphs), random)
            formats.write(model, file, model.format)
            return file.getvalue()


def _change_kind(graph, random):
    op = random.choice(graph.operators)
    alike = [kind for kind, builtin in BUILTINS.items() if str(len(op.inputs)) in builtin.inputs]
    op.kind = random.choice(alike or list(BUILTINS))


def _change_option(graph, random):
    op = random.choice(graph.operators)
    name = random.choice(sorted(op.options))
    choices = {str: ("NONE", "RELU", "TANH", "SIGN_BIT", "SAME", "VALID", "int8"), float: REALS, bool: (False, True)}
    op.options[name] = random.choice(choices.get(type(op.options[name]), EDGES))


def _change_operand(graph, random):
    inputs = random.choice(graph.operators).inputs
    position = random.randrange(len(inputs) + 1)
    inputs[position : position + 1] = random.choice(([], [None], *[[random.choice(graph.tensors)]] * 4))


def _change_ports(graph, random):
    random.choice((graph.inputs, graph.outputs, graph.outputs)).append(random.choice(graph.tensors))


def _change_shape(graph, random):
    tensor = random.choice(graph.tensors)
    shape = list(tensor.shape)
    position = random.randrange(len(shape) + 1)
    shape[position : position + 1] = random.choice(([], [random.choice(EDGES)], [1, *shape[position : position + 1]]))
    tensor.shape = random.choice((tuple(shape), tuple(shape), tensor.shape[::-1], (tensor.size,), ()))
    tensor.shape_signature = random.choice((None, None, (-1, *tensor.shape[1:])))


def _change_dtype(graph, random):
    tensor = random.choice(graph.tensors)
    dtype = random.choice(DTYPES)
    if tensor.data and dtype not in ("int4", "string"):
        with np.errstate(all="ignore"):
            tensor.data = ArrayBuffer(tensor.array().astype(dtype))
    tensor.dtype = dtype


def _change_values(graph, random):
    tensor = random.choice([tensor for tensor in graph.tensors if tensor.data])
    values = tensor.array().copy().reshape(-1)
    where = random.choice((slice(None), random.randrange(values.size)))
    with np.errstate(all="ignore"):
        values[where] = np.array(random.choice(REALS if values.dtype.kind == "f" else EDGES)).astype(values.dtype)
    tensor.data = ArrayBuffer(values)


def _change_parameters(graph, random):
    parameters = Quantization.per_tensor(random.choice((*REALS, 1.0)), random.choice(EDGES))
    random.choice([t for t in graph.tensors if "int" in t.dtype]).quantization = random.choice((None, parameters))


def _change_name(graph, random):
    random.choice(graph.tensors).name = random.choice(("", "[/b]\x1b\n\0", "é" * 5000, graph.tensors[0].name))


_EDITS = (
    *(_change_kind, _change_option, _change_operand, _change_shape, _change_dtype, _change_values) * 2,
    *(_change_ports, _change_parameters, _change_name),
)
