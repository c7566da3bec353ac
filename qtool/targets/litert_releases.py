"""The releases of LiteRT, first called TensorFlow Lite, and the operator versions that each one loads.

It imports nothing heavy, since the command line needs the names for its help.
"""

from __future__ import annotations

from functools import cache

# The lowest version of each operator that the release before refuses. Found by loading every version on its wheel.
_ADDED = {
    "tflite-2.7": "",
    "tflite-2.8": "BUCKETIZE:1 CAST:3 GELU:1 MULTINOMIAL:1 RANDOM_UNIFORM:1 TILE:3 WHERE:2",
    "tflite-2.9": "ARG_MAX:3 ARG_MIN:3 CAST:4 CONV_2D:6 DYNAMIC_UPDATE_SLICE:1 GELU:2",
    "tflite-2.10": "ATAN2:1 RELU_0_TO_1:1 UNSORTED_SEGMENT_MAX:1 UNSORTED_SEGMENT_PROD:1 UNSORTED_SEGMENT_SUM:1",
    "tflite-2.11": "MUL:6 SIGN:1 UNSORTED_SEGMENT_MIN:1",
    "tflite-2.12": """ABS:5 CONV_2D:7 FILL:4 SELECT:3 SIGN:2 TRANSPOSE:6 TRANSPOSE_CONV:4
        UNIDIRECTIONAL_SEQUENCE_LSTM:4""",
    "tflite-2.13": """ADD:5 BATCH_TO_SPACE_ND:4 BITCAST:1 BITWISE_XOR:1 CAST:5 DEPTHWISE_CONV_2D:7 EQUAL:4 EXP:2
        FLOOR_DIV:3 FLOOR_MOD:2 FULLY_CONNECTED:10 GATHER:6 GATHER_ND:4 GREATER_EQUAL:3 LESS:3 MIRROR_PAD:3 MUL:7
        RIGHT_SHIFT:1 SPACE_TO_BATCH_ND:4 TOPK_V2:3""",
    "tflite-2.14": "CONCATENATION:4 PACK:4 RANGE:2 SELECT:4 SELECT_V2:2 SLICE:6 STRIDED_SLICE:7",
    "litert-1.0": """CAST:6 CONV_2D:8 DEQUANTIZE:6 DILATE:1 DYNAMIC_UPDATE_SLICE:2 EMBEDDING_LOOKUP:4 FULLY_CONNECTED:11
        GATHER:7 GATHER_ND:5 LOG:2 REDUCE_WINDOW:1 RSQRT:3 STABLEHLO_ADD:1 STABLEHLO_COMPOSITE:1 STABLEHLO_GATHER:1
        STABLEHLO_MAXIMUM:1 STABLEHLO_MINIMUM:1 STABLEHLO_MULTIPLY:1 STABLEHLO_PAD:1 STABLEHLO_REDUCE_WINDOW:1
        STABLEHLO_RNG_BIT_GENERATOR:1 STABLEHLO_SCATTER:1 TRANSPOSE_CONV:5""",
    "litert-1.1": "CAST:7 DYNAMIC_UPDATE_SLICE:3 STABLEHLO_AND:1 STABLEHLO_CASE:1 STABLEHLO_SHIFT_LEFT:1",
    "litert-1.2": "TRANSPOSE:7",
    "litert-1.3": "DYNAMIC_UPDATE_SLICE:4",
    "litert-1.4": "",
    "litert-2.0": "PAD:5 PADV2:5 SQRT:2",
    "litert-2.1": "CAST:8 DEQUANTIZE:7 EQUAL:5 FULLY_CONNECTED:14 NOT_EQUAL:4 QUANTIZE:4 SLICE:7",
    "litert-2.2": """ADD:6 BROADCAST_TO:4 CAST:9 CONCATENATION:5 COS:2 DEQUANTIZE:8 DYNAMIC_UPDATE_SLICE:5
        EMBEDDING_LOOKUP:5 FILL:5 GATHER:8 GATHER_ND:6 GELU:3 MUL:8 PACK:5 PAD:6 PADV2:6 QUANTIZE:5 REVERSE_V2:4 SIN:2
        SLICE:8 SOFTMAX:4 SPLIT:5 SPLIT_V:3 TRANSPOSE:8 UNPACK:5""",
    "litert-2.3": "",
    "litert-2.4": """BATCH_MATMUL:5 BROADCAST_TO:5 CAST:10 DEQUANTIZE:10 EMBEDDING_LOOKUP:6 FULLY_CONNECTED:15
        GREATER:3""",
    "litert-2.5": "BATCH_MATMUL:6 FULLY_CONNECTED:18 SUM:3",
}

RELEASES = tuple(_ADDED)  # the oldest first; elsewhere, a release is its position here
NEWEST = len(RELEASES) - 1
LAST_CODE_OF_THE_FIRST = 146  # operators with higher codes came later


def release_named(name: str) -> int:
    return RELEASES.index(name)


def _additions() -> dict[str, dict[int, int]]:
    found: dict[str, dict[int, int]] = {}
    for release, entries in enumerate(_ADDED.values()):
        for kind, version in (entry.split(":") for entry in entries.split()):
            found.setdefault(kind, {})[int(version)] = release
    return found


ADDITIONS = _additions()  # by kind, then by version


@cache
def first_to_load(kind: str, version: int) -> int:
    return max((release for added, release in ADDITIONS.get(kind, {}).items() if added <= version), default=0)
