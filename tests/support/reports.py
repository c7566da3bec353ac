"""Reports as tests may compare them."""


def untimed(report):
    """A report without what this machine's clock decides: the latency, and the warning about a slower model."""
    warnings = [warning for warning in report["warnings"] if "slower than the float" not in warning]
    diagnostics = [each for each in report["diagnostics"] if each["code"] != "slower"]
    return report | {"latency": None, "warnings": warnings, "diagnostics": diagnostics}
