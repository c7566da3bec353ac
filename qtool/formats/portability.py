"""What a model holds that a format cannot."""

from __future__ import annotations

from collections.abc import Iterator

from qtool.formats import schema
from qtool.formats.builtins import BUILTINS, builtin_of
from qtool.formats.faults import Unsupported
from qtool.model import Model

_CIRCLE_SHUFFLED_WEIGHTS = 127
_NAMED_AT_MOST = 5


def require_portable(model: Model, dialect: schema.Dialect) -> None:
    if unknown := model.extras.get("unknown_fields"):
        cause = f"writing it would lose what this qtool does not know: {', '.join(unknown[:_NAMED_AT_MOST])}"
        raise Unsupported(cause, "The file is damaged, or needs a newer qtool.")
    first_users: dict[str, str] = {}
    for feature, name in _obstacles(model, dialect):
        first_users.setdefault(feature, name)
    if first_users:
        listed = ", ".join(f"{feature} (at {name!r})" for feature, name in list(first_users.items())[:_NAMED_AT_MOST])
        other = schema.TFLITE if dialect is schema.CIRCLE else schema.CIRCLE
        raise Unsupported(f"{dialect.title} cannot hold {listed}", f"Keep the model in a .{other.name} file.")


def _obstacles(model: Model, dialect: schema.Dialect) -> Iterator[tuple[str, str]]:
    dtypes = set(dialect.dtypes.values())
    for tensor in model.tensors():
        if tensor.dtype not in dtypes:
            yield f"the type {tensor.dtype}", tensor.name
        if dialect is schema.TFLITE and schema.MX_QUANTIZATION.name in tensor.extras:
            yield "MX quantization", tensor.name
    for op in model.operators():
        foreign_code = builtin_of(op.kind).code < 0 and not dialect.has_negative_codes
        if foreign_code or (op.kind not in BUILTINS and dialect.name != model.format):
            yield f"the operator {op.kind}", op.name
        if dialect is schema.TFLITE and op.options.get("weights_format") == _CIRCLE_SHUFFLED_WEIGHTS:
            yield "the weights format SHUFFLED16x1FLOAT32", op.name
        if dialect is schema.CIRCLE and op.options.get("quant_spec"):
            yield "the option quant_spec", op.name
