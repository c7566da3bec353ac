"""The tables that TFLite and Circle share, and a dialect each for where they differ."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from qtool.formats import generated_schema as generated
from qtool.formats.layout import Layout

# Weights stay in the file, and vectors that can be long become arrays.
_READ_AS = {
    "data:bytes": "data",
    "min:[float32]": "<float32>",
    "max:[float32]": "<float32>",
    "scale:[float32]": "<float32>",
    "zero_point:[int64]": "<int64>",
    "values:[int32]": "<int32>",
    "values:[uint16]": "<uint16>",
    "values:bytes": "<uint8>",
}


@cache
def _layout(table: str) -> Layout:
    """One object for each table, so that layouts can be compared by identity."""
    return Layout(table, generated.TABLES[table], _READ_AS)


def _union(members: dict[int, str]) -> dict[int, Layout]:
    return {tag: _layout(table) for tag, table in members.items() if tag}


MODEL = _layout("Model")
OPERATOR_CODE = _layout("OperatorCode")
OPERATOR = _layout("Operator")
BUFFER = _layout("Buffer")
METADATA = _layout("Metadata")
SIGNATURE = _layout("SignatureDef")
TENSOR_MAP = _layout("TensorMap")
VARIANT = _layout("VariantSubType")

QUANTIZATION = _layout("QuantizationParameters")
BLOCKWISE = _layout("BlockwiseQuantization")
MULTI_AXIS = _layout("MultiAxisQuantization")
MX_QUANTIZATION = _layout("MXQuantization")

SPARSITY = _layout("SparsityParameters")
SPARSE_DIMENSION = _layout("DimensionMetadata")
SPARSE_INDICES = _union(generated.ENUMS["SparseIndexVector"])

# The old one-byte operator code holds this where the code is larger.
CODE_PLACEHOLDER = 127
# The metadata entry of a file whose weights lie after the FlatBuffer, at offsets from its start.
OFFSET_LAYOUT_KEY = "buffer_location"


class Dialect(NamedTuple):
    name: str  # as in Model.format, and the file's extension
    title: str
    identifier: bytes  # bytes 4 to 7 of the file
    version: int
    tensor: Layout
    subgraph: Layout
    dtypes: dict[int, str]
    quantization_details: dict[int, Layout]
    has_negative_codes: bool


TFLITE = Dialect(
    name="tflite",
    title="TFLite",
    identifier=b"TFL3",
    version=3,
    tensor=Layout("Tensor", generated.TFLITE_TABLES["Tensor"]),
    subgraph=Layout("SubGraph", generated.TFLITE_TABLES["SubGraph"]),
    dtypes={number: name.lower() for number, name in generated.TFLITE_ENUMS["TensorType"].items()},
    quantization_details=_union(generated.TFLITE_ENUMS["QuantizationDetails"]),
    has_negative_codes=False,
)
CIRCLE = Dialect(
    name="circle",
    title="Circle",
    identifier=b"CIR0",
    version=0,
    tensor=Layout("Tensor", generated.CIRCLE_TABLES["Tensor"]),
    # The bindings omit this deprecated field, but an old file that sets it is channels-first and must be refused.
    subgraph=Layout("SubGraph", generated.CIRCLE_TABLES["SubGraph"] | {5: "data_format:int8"}),
    dtypes={number: name.lower() for number, name in generated.CIRCLE_ENUMS["TensorType"].items()},
    quantization_details=_union(generated.CIRCLE_ENUMS["QuantizationDetails"]),
    has_negative_codes=True,
)
DIALECTS = {dialect.name: dialect for dialect in (TFLITE, CIRCLE)}
