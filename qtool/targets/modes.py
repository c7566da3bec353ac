"""Names that the options and the targets share. It imports nothing, since the command line needs them for its help."""

STATIC = ("int8", "int16", "uint8")  # the precisions whose activations are integers
