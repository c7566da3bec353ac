/* Every kernel, once. This list makes each path's dispatch table and the checks on each call.
 *
 * A signature has one word for each array: its role, then its item sizes in bytes.
 *   x  the input                          y  the output, as long as the input
 *   p  a parameter: one entry a channel, then the first LARGEST_BLOCK entries again
 *   r  one result for each row or column, so that its length divides the input's
 *   s  a single value                     c  counts or sums, of any length
 *   m  matrices, of any length            w  workspace, of any length
 *   a  accumulators, of any length        t  a table for each channel, with an entry for every input code
 */
KERNEL(quantize_away, "x4 y12 p4 p4 p4 p4")
KERNEL(quantize_even, "x4 y12 p4 p4 p4 p4")
KERNEL(quantize_xnnpack, "x4 y12 p4 p4 p4 p4")
KERNEL(dequantize_signed, "x12 y4 p4 p4")
KERNEL(dequantize_unsigned, "x1 y4 p4 p4")

KERNEL(quantize_rows_float32, "x4 y1 r4 r4 r4 s4")
KERNEL(quantize_rows_float16, "x24 y1 r4 r4 r4 s4")
KERNEL(quantize_rows_bfloat16, "x4 y1 r4 r4 r4 s4")

KERNEL(requantize_double, "x4 y12 p4 p4 p4 p4 p4 p4 p4 p4 p4")
KERNEL(requantize_up_up, "x4 y12 p4 p4 p4 p4 p4 p4 p4 p4 p4")
KERNEL(requantize_ties_up, "x4 y12 p4 p4 p4 p4 p4 p4 p4 p4 p4")
KERNEL(requantize_ties_away, "x4 y12 p4 p4 p4 p4 p4 p4 p4 p4 p4")
KERNEL(requantize_floor, "x4 y12 p4 p4 p4 p4 p4 p4 p4 p4 p4")
KERNEL(requantize_fp32, "x4 y12 p4 p4 p4 p4 p4 p4 p4")
KERNEL(requantize_float, "x4 y12 p4 p4 p4 p4 p4 p4 p4")
KERNEL(requantize_f64_away, "x48 y12 p4 p4 p4 p8 p8")
KERNEL(requantize_f64_up, "x48 y12 p4 p4 p4 p8 p8")

KERNEL(saturate_float32, "x4 y124 p4 p4")
KERNEL(saturate_signed, "x124 y124 p4 p4")
KERNEL(saturate_unsigned, "x1 y124 p4 p4")
KERNEL(convert_float16, "x4 y2")
KERNEL(convert_bfloat16, "x4 y4")
KERNEL(convert_int32_float16, "x4 y2")
KERNEL(convert_int32_bfloat16, "x4 y4")

KERNEL(rsqrt_float32, "x4 y4")
KERNEL(rsqrt_exact, "x4 y4")
KERNEL(look_up_int8, "x1 y1 t1")
KERNEL(look_up_int16, "x2 y2 t2")

KERNEL(column_extremes, "x4 r4 r4")
KERNEL(row_extremes, "x4 r4 r4")
KERNEL(histogram, "x4 s4 s4 c8")
KERNEL(column_products, "x2 c4 w4")
KERNEL(tap_products, "x124 m4 r4 m4 s4 a4 w4")
KERNEL(tap_products_unsigned, "x1 m4 r4 m4 s4 a4 w4")
KERNEL(round_with_feedback, "x4 x4 m4 r4 r4 y4 y4")
KERNEL(factor_and_invert, "x4 y4 y4")
