"""Bounds on what a file may declare, well above real models. docs/formats.md states them."""

MAX_LIST_ITEMS = 1_000_000  # tensors or operators in a graph, buffers, subgraphs
MAX_DECODED_BYTES = 1 << 29  # all but the weights, which stay in the file
MAX_RANK = 16
MAX_NESTING = 64  # subgraphs that call subgraphs
MAX_GRU_STEPS = 10_000  # calibration unrolls them
MAX_ELEMENTS = (1 << 31) - 1  # of a tensor that the file declares but does not hold; runtimes count in int32
MAX_DENSIFIED_BYTES = 1 << 30  # all sparse tensors together, once dense
MAX_ATTACHMENT_BYTES = 1 << 28  # the appended ZIP, expanded
MAX_C_ARRAY_BYTES = 1 << 28
