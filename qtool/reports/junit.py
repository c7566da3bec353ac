"""One test case a gate, for the test tab of a CI system."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from qtool.reports import content
from qtool.reports.results.compare import CompareReport
from qtool.text import printable

_NOT_OF_ACCURACY = ("max-bytes", "baseline-bytes", "max-latency")  # so no tensor is to blame


def render(report: CompareReport) -> str:
    # CI systems reject a suite without cases, so a run without gates shows as one that was skipped.
    gates = report["gates"]
    counts = {
        "tests": str(len(gates) or 1),
        "failures": str(sum(not gate["ok"] for gate in gates)),
        "errors": "0",
    }
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts, name="qtool compare", skipped=str(int(not gates)))
    properties = SubElement(suite, "properties")
    for name, value in _properties(report).items():
        SubElement(properties, "property", name=name, value=value)
    model = printable(report["models"]["quantized"]["path"])
    for gate in gates:
        case = SubElement(suite, "testcase", classname=model, name=gate["name"])
        if not gate["ok"]:
            failure = SubElement(case, "failure", message=printable(gate["message"]))
            failure.text = None if gate["name"] in _NOT_OF_ACCURACY else _blame(report)
        SubElement(case, "system-out").text = printable(gate["message"])
    if not gates:
        SubElement(SubElement(suite, "testcase", classname=model, name="gates"), "skipped", message="No gates set")
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _properties(report: CompareReport) -> dict[str, str]:
    hashes = {f"{role}_sha256": model["sha256"] for role, model in report["models"].items()}
    return {label.lower(): fact for label, fact in content.facts(report).items()} | hashes


def _blame(report: CompareReport) -> str:
    return "\n".join(
        f"{content.layer_title(suspect)} ({content.harm(suspect)}). {suspect['explanation']} "
        f"Try: qtool quantize {content.remedy(suspect)}"
        for suspect in report["blame"]
    )
