"""Results as tables for a terminal."""

from collections.abc import Sequence
from typing import Any

from copt_service.theory.curves import label


def describe(document: dict[str, Any]) -> str:
    errors = document["standard_error"]
    facts = ", ".join(f"{name} {_number(value)}" for name, value in document["constants"].items())
    settings = document["settings"]
    title = f"{document['algorithm']} on {settings['mdp']}: means ± standard errors, draws {settings['draws']}"

    def cell(quantity: str, subject: str) -> str:
        if subject not in errors[quantity]:
            return ""
        error = errors[quantity][subject]
        return _number(document[quantity][subject]) + ("" if error is None else f" ± {error:.2g}")

    subjects = list(dict.fromkeys(subject for row in errors.values() for subject in row))
    values = [["", *subjects], *([name, *(cell(name, subject) for subject in subjects)] for name in errors)]
    bounds = [["bound", "algorithm", "on", "measured", "at most", "source", ""]]
    for bound in document["bounds"]:
        notes = ["VACUOUS"] * bound["vacuous"] + [f"needs {bound['needs']}"] * bool(bound["needs"])
        numbers = (_number(bound["measured"]), _number(bound["bound"]))
        bounds.append(
            [bound["name"], bound["algorithm"], bound["quantity"], *numbers, bound["source"], "; ".join(notes)]
        )
    return "\n\n".join([f"{title}\n{facts}", table(values), table(bounds)])


def describe_sweep(results: dict[str, Any]) -> str:
    """Each curve's ends and its slope."""
    rows = [["quantity", "algorithm", "settings", results["x"], "mean", "log-log slope"]]
    for curve in results["curves"]:
        slope = "none" if curve["slope"] is None else f"{curve['slope']:z.2f}"
        slope += f" (without {curve['left_out']} not positive or infinite)" * bool(curve["left_out"])
        ends = (f"{_number(curve[key][0])} to {_number(curve[key][-1])}" for key in ("x", "mean"))
        rows.append([curve["quantity"], curve["algorithm"], label(curve["settings"]), *ends, slope])
    return table(rows)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _number(value: float | None) -> str:
    return "inf" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"
