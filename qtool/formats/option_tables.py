"""The layout of each operator's options, by the tag of its table."""

from __future__ import annotations

from functools import cache

from qtool.formats import generated_schema
from qtool.formats.layout import Layout

# Tags from here up belong to the schema's second union of options, BuiltinOptions2.
SECOND_UNION = 256

OPTION_TABLES = {
    first + tag: table
    for first, union in ((0, "BuiltinOptions"), (SECOND_UNION, "BuiltinOptions2"))
    for tag, table in generated_schema.ENUMS[union].items()
    if tag
}

# The enums that options hold by name. TensorType, the third, differs between the dialects.
ENUMS = {
    "padding": generated_schema.ENUMS["Padding"],
    "activation": generated_schema.ENUMS["ActivationFunctionType"],
}

# The bindings give enums and subgraph indices as plain integers. These are the fields that mean more, in any table.
_MEANINGS = {
    "padding": "padding:int8",
    "activation": "fused_activation_function:int8",
    "dtype": """idx_out_type:int8 in_data_type:int8 key_dtype:int8 out_data_type:int8 out_type:int8 output_type:int8
        quantized_bias_type:int8 value_dtype:int8""",
    "subgraph": """body_subgraph_index:int32 comparator_subgraph_index:int32 cond_subgraph_index:int32
        decomposition_subgraph_index:int32 else_subgraph_index:int32 init_subgraph_index:int32 subgraph:uint32
        then_subgraph_index:int32 update_computation_subgraph_index:int32""",
    "[subgraph]": "branch_subgraph_indices:[int32] called_computations:[int32]",
}
_TYPES = {field: meaning for meaning, fields in _MEANINGS.items() for field in fields.split()}


@cache
def options_layout(tag: int) -> Layout:
    table = OPTION_TABLES.get(tag, "Options")
    return Layout(table, generated_schema.TABLES.get(table, {}), _TYPES)
