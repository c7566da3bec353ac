"""The fields of each operator's options, by the tag of its table. Tables without fields are not listed."""

from __future__ import annotations

from functools import cache

from qtool.formats.builtins import SECOND_UNION
from qtool.formats.layout import Layout

_TABLES = {
    1: """Conv2DOptions padding:padding stride_w:int32 stride_h:int32 fused_activation_function:activation
        dilation_w_factor:int32=1 dilation_h_factor:int32=1 quantized_bias_type:dtype""",
    2: """DepthwiseConv2DOptions padding:padding stride_w:int32 stride_h:int32 depth_multiplier:int32
        fused_activation_function:activation dilation_w_factor:int32=1 dilation_h_factor:int32=1""",
    3: "ConcatEmbeddingsOptions num_channels:int32 num_columns_per_channel:[int32] embedding_dim_per_channel:[int32]",
    4: "LSHProjectionOptions type:int8",
    5: """Pool2DOptions padding:padding stride_w:int32 stride_h:int32 filter_width:int32 filter_height:int32
        fused_activation_function:activation""",
    6: "SVDFOptions rank:int32 fused_activation_function:activation asymmetric_quantize_inputs:bool",
    7: "RNNOptions fused_activation_function:activation asymmetric_quantize_inputs:bool",
    8: """FullyConnectedOptions fused_activation_function:activation weights_format:int8 keep_num_dims:bool
        asymmetric_quantize_inputs:bool quantized_bias_type:dtype quant_spec:bytes""",
    9: "SoftmaxOptions beta:float32",
    10: "ConcatenationOptions axis:int32 fused_activation_function:activation",
    11: "AddOptions fused_activation_function:activation pot_scale_int16:bool=1",
    12: "L2NormOptions fused_activation_function:activation",
    13: "LocalResponseNormalizationOptions radius:int32 bias:float32 alpha:float32 beta:float32",
    14: """LSTMOptions fused_activation_function:activation cell_clip:float32 proj_clip:float32 kernel_type:int8
        asymmetric_quantize_inputs:bool""",
    15: "ResizeBilinearOptions - - align_corners:bool half_pixel_centers:bool",
    16: "CallOptions subgraph:subgraph",
    17: "ReshapeOptions new_shape:[int32]",
    18: "SkipGramOptions ngram_size:int32 max_skip_size:int32 include_all_ngrams:bool",
    19: "SpaceToDepthOptions block_size:int32",
    20: "EmbeddingLookupSparseOptions combiner:int8",
    21: "MulOptions fused_activation_function:activation",
    23: "GatherOptions axis:int32 batch_dims:int32",
    27: "ReducerOptions keep_dims:bool",
    28: "SubOptions fused_activation_function:activation pot_scale_int16:bool=1",
    29: "DivOptions fused_activation_function:activation",
    30: "SqueezeOptions squeeze_dims:[int32]",
    31: "SequenceRNNOptions time_major:bool fused_activation_function:activation asymmetric_quantize_inputs:bool",
    32: """StridedSliceOptions begin_mask:int32 end_mask:int32 ellipsis_mask:int32 new_axis_mask:int32
        shrink_axis_mask:int32 offset:bool""",
    35: "SplitOptions num_splits:int32",
    37: "CastOptions in_data_type:dtype out_data_type:dtype",
    40: "ArgMaxOptions output_type:dtype",
    49: """TransposeConvOptions padding:padding stride_w:int32 stride_h:int32 fused_activation_function:activation
        quantized_bias_type:dtype""",
    50: "SparseToDenseOptions validate_indices:bool",
    55: "ShapeOptions out_type:dtype",
    57: "ArgMinOptions output_type:dtype",
    58: "FakeQuantOptions min:float32 max:float32 num_bits:int32 narrow_range:bool",
    59: "PackOptions values_count:int32 axis:int32",
    61: "OneHotOptions axis:int32",
    64: "UnpackOptions num:int32 axis:int32",
    69: """BidirectionalSequenceLSTMOptions fused_activation_function:activation cell_clip:float32 proj_clip:float32
        merge_outputs:bool time_major:bool=1 asymmetric_quantize_inputs:bool""",
    70: """BidirectionalSequenceRNNOptions time_major:bool fused_activation_function:activation merge_outputs:bool
        asymmetric_quantize_inputs:bool""",
    71: """UnidirectionalSequenceLSTMOptions fused_activation_function:activation cell_clip:float32 proj_clip:float32
        time_major:bool asymmetric_quantize_inputs:bool diagonal_recurrent_tensors:bool""",
    74: "ResizeNearestNeighborOptions align_corners:bool half_pixel_centers:bool",
    75: "LeakyReluOptions alpha:float32",
    77: "MirrorPadOptions mode:int8",
    79: "SplitVOptions num_splits:int32",
    80: "UniqueOptions idx_out_type:dtype=2",
    87: "ReverseSequenceOptions seq_dim:int32 batch_dim:int32",
    92: "IfOptions then_subgraph_index:subgraph else_subgraph_index:subgraph",
    93: "WhileOptions cond_subgraph_index:subgraph body_subgraph_index:subgraph",
    94: "DepthToSpaceOptions block_size:int32",
    101: "BatchMatMulOptions adj_x:bool adj_y:bool asymmetric_quantize_inputs:bool",
    102: "CumsumOptions exclusive:bool reverse:bool",
    103: "CallOnceOptions init_subgraph_index:subgraph",
    106: """Conv3DOptions padding:padding stride_d:int32 stride_w:int32 stride_h:int32
        fused_activation_function:activation dilation_d_factor:int32=1 dilation_w_factor:int32=1
        dilation_h_factor:int32=1""",
    107: "HashtableOptions table_id:int32 key_dtype:dtype value_dtype:dtype",
    111: "VarHandleOptions container:string shared_name:string",
    114: "RandomOptions seed:int64 seed2:int64",
    115: "BucketizeOptions boundaries:[float32]",
    116: "GeluOptions approximate:bool",
    248: "RunModelOptions location:string signature:string",
    249: "RoPEOptions mode:int32",
    250: "RmsNormOptions epsilon:float32",
    251: "GRUOptions fused_activation_function:activation return_sequences:bool time_major:bool",
    252: "BCQGatherOptions input_hidden_size:int32 axis:int32",
    253: "BCQFullyConnectedOptions weights_hidden_size:int32 fused_activation_function:activation",
    254: "InstanceNormOptions epsilon:float32 fused_activation_function:activation",
    SECOND_UNION + 1: "StablehloConcatenateOptions dimension:int64",
    SECOND_UNION + 2: "StablehloBroadcastInDimOptions broadcast_dimensions:[int64]",
    SECOND_UNION + 3: "StablehloSliceOptions start_indices:[int64] limit_indices:[int64] strides:[int64]",
    SECOND_UNION + 4: """StablehloConvolutionOptions window_strides:[int64] padding:[int64] lhs_dilation:[int64]
        rhs_dilation:[int64] window_reversal:[bool] input_batch_dimension:int64
        input_feature_dimension:int64 input_spatial_dimensions:[int64]
        kernel_input_feature_dimension:int64 kernel_output_feature_dimension:int64
        kernel_spatial_dimensions:[int64] output_batch_dimension:int64
        output_feature_dimension:int64 output_spatial_dimensions:[int64] feature_group_count:int64
        batch_group_count:int64 precision_config:[uint32]""",
    SECOND_UNION + 5: """StablehloCustomCallOptions call_target_name:string has_side_effect:bool
        backend_config:string api_version:int32 called_computations:[subgraph]
        custom_attributes:bytes""",
    SECOND_UNION + 6: "StablehloReduceOptions dimensions:[int64] body_subgraph_index:subgraph",
    SECOND_UNION + 7: """StablehloScatterOptions indices_are_sorted:bool update_window_dims:[int64]
        inserted_window_dims:[int64] scatter_dims_to_operand_dims:[int64] index_vector_dim:int64
        unique_indices:bool update_computation_subgraph_index:subgraph""",
    SECOND_UNION + 8: "StablehloCompareOptions comparison_direction:uint32 compare_type:uint32",
    SECOND_UNION + 9: "StablehloDynamicSliceOptions slice_sizes:[int64]",
    SECOND_UNION + 10: """StablehloPadOptions edge_padding_low:[int64] edge_padding_high:[int64]
        interior_padding:[int64]""",
    SECOND_UNION + 11: "StablehloIotaOptions iota_dimension:int64",
    SECOND_UNION + 12: """StablehloDotGeneralOptions lhs_batching_dimensions:[int64] rhs_batching_dimensions:[int64]
        lhs_contracting_dimensions:[int64] rhs_contracting_dimensions:[int64]
        precision_config:[uint32]""",
    SECOND_UNION + 13: """StablehloReduceWindowOptions window_dimensions:[int64] window_strides:[int64]
        base_dilations:[int64] window_dilations:[int64] padding:[int64]
        body_subgraph_index:subgraph""",
    SECOND_UNION + 14: "StablehloSortOptions dimension:int64 is_stable:bool comparator_subgraph_index:subgraph",
    SECOND_UNION + 15: "StablehloWhileOptions cond_subgraph_index:subgraph body_subgraph_index:subgraph",
    SECOND_UNION + 16: """StablehloGatherOptions offset_dims:[int64] collapsed_slice_dims:[int64]
        start_index_map:[int64] index_vector_dim:int64 slice_sizes:[int64] indices_are_sorted:bool""",
    SECOND_UNION + 17: "StablehloTransposeOptions permutation:[int64]",
    SECOND_UNION + 19: "StablehloRngBitGeneratorOptions algorithm:int8",
    SECOND_UNION + 20: "ReduceWindowOptions reduce_function:int32",
    SECOND_UNION + 21: """StableHLOCompositeOptions name:string decomposition_subgraph_index:subgraph
        composite_attributes:bytes composite_attributes_format:int8 version:int32""",
    SECOND_UNION + 23: "StablehloCaseOptions branch_subgraph_indices:[subgraph]",
}

# The enums that options hold by name. TensorType, the third, differs between the dialects.
ENUMS = {
    "padding": dict(enumerate(("SAME", "VALID"))),
    "activation": dict(enumerate(("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT"))),
}


@cache
def options_layout(tag: int) -> Layout:
    return Layout(_TABLES.get(tag, "Options"))
