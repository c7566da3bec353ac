"""The tables that TFLite and Circle share, and a dialect each for where they differ."""

from __future__ import annotations

from typing import NamedTuple

from qtool.formats.layout import Layout

MODEL = Layout(
    """Model version:uint32 operator_codes:[table] subgraphs:[table] description:string buffers:[table]
    metadata_buffer:[int32] metadata:[table] signature_defs:[table] external_buffer_groups:[table]
    external_buffers:[table]"""
)
OPERATOR_CODE = Layout(
    "OperatorCode deprecated_builtin_code:int8 custom_code:string version:int32=1 builtin_code:int32"
)
OPERATOR = Layout(
    """Operator opcode_index:uint32 inputs:[int32] outputs:[int32] builtin_options_type:uint8 builtin_options:table
    custom_options:bytes custom_options_format:int8 mutating_variable_inputs:[bool] intermediates:[int32]
    large_custom_options_offset:uint64 large_custom_options_size:uint64 builtin_options_2_type:uint8
    builtin_options_2:table debug_metadata_index:int32=-1"""
)
BUFFER = Layout("Buffer data:data offset:uint64 size:uint64")
METADATA = Layout("Metadata name:string buffer:uint32")
SIGNATURE = Layout("SignatureDef inputs:[table] outputs:[table] signature_key:string - subgraph_index:uint32")
TENSOR_MAP = Layout("TensorMap name:string tensor_index:uint32")
VARIANT = Layout("VariantSubType shape:[int32] type:int8 has_rank:bool")

QUANTIZATION = Layout(
    """QuantizationParameters min:<float32> max:<float32> scale:<float32> zero_point:<int64> details_type:uint8
    details:table quantized_dimension:int32"""
)
BLOCKWISE = Layout("BlockwiseQuantization scales:int32 zero_points:int32 block_size:int32 block_shape:[int32]")
MULTI_AXIS = Layout(
    "MultiAxisQuantization scales:int32 zero_points:int32 block_size:int32 quantized_dimensions:[int32]"
)
CUSTOM_QUANTIZATION = Layout("CustomQuantization custom:bytes")
MX_QUANTIZATION = Layout("MXQuantization axis:int32")

SPARSITY = Layout("SparsityParameters traversal_order:[int32] block_map:[int32] dim_metadata:[table]")
SPARSE_DIMENSION = Layout(
    """DimensionMetadata format:int8 dense_size:int32 array_segments_type:uint8 array_segments:table
    array_indices_type:uint8 array_indices:table"""
)
SPARSE_INDICES = {
    1: Layout("Int32Vector values:<int32>"),
    2: Layout("Uint16Vector values:<uint16>"),
    3: Layout("Uint8Vector values:<uint8>"),
}

# The old one-byte operator code holds this where the code is larger.
CODE_PLACEHOLDER = 127
# The metadata entry of a file whose weights lie after the FlatBuffer, at offsets from its start.
OFFSET_LAYOUT_KEY = "buffer_location"

_TENSOR = """Tensor shape:[int32] type:int8 buffer:uint32 name:string quantization:table is_variable:bool
    sparsity:table shape_signature:[int32] has_rank:bool variant_tensors:[table]"""
_SUBGRAPH = "SubGraph tensors:[table] inputs:[int32] outputs:[int32] operators:[table] name:string"
_SHARED_DTYPES = """float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64
    resource variant uint32 uint16 int4 bfloat16"""
_CIRCLE_DTYPES = "mxint8 mxfp4 ggml_q8_1 ggml_q8_0 ggml_q4_1 ggml_q4_0 uint4"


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
    tensor=Layout(f"{_TENSOR} external_buffer:uint32"),
    subgraph=Layout(f"{_SUBGRAPH} debug_metadata_index:int32=-1"),
    dtypes=dict(enumerate(f"{_SHARED_DTYPES} int2 uint4 float8_e4m3fn float8_e5m2".split())),
    quantization_details={1: CUSTOM_QUANTIZATION, 2: BLOCKWISE, 3: MULTI_AXIS},
    has_negative_codes=False,
)
CIRCLE = Dialect(
    name="circle",
    title="Circle",
    identifier=b"CIR0",
    version=0,
    tensor=Layout(f"{_TENSOR} compression_type:int8"),
    subgraph=Layout(f"{_SUBGRAPH} data_format:int8 debug_metadata_index:int32=-1"),
    dtypes=dict(enumerate(f"{_CIRCLE_DTYPES} {_SHARED_DTYPES}".split(), -7)),
    quantization_details={1: CUSTOM_QUANTIZATION, 2: MX_QUANTIZATION, 3: BLOCKWISE},
    has_negative_codes=True,
)
DIALECTS = {dialect.name: dialect for dialect in (TFLITE, CIRCLE)}
