"""One record an operator: operand roles, scale rule, versions, and the runtimes that compute it."""

from qtool.operators.record import OperatorRecord, ScaleRule, WeightRole
from qtool.operators.table import COMPARISONS, RECORDS
from qtool.operators.versions import required_version

__all__ = ["COMPARISONS", "RECORDS", "OperatorRecord", "ScaleRule", "WeightRole", "required_version"]
