"""The values that options can take. Kept free of imports, since the command line needs them for its help."""

STATIC = ("int8", "int16", "uint8")

CHOICES = {
    "target": ("litert", "tflite-micro", "ethos-u", "one", "onert", "onert-micro"),
    "mode": (*STATIC, "dynamic", "weight-only", "float16"),
    "weights": ("int8", "int4"),
    "granularity": ("per-channel", "per-tensor"),
    "input_type": ("float32", *STATIC),
    "output_type": ("float32", *STATIC),
    "effort": ("fast", "normal", "best"),
}
