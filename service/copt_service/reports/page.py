"""Writing a report: one self-contained HTML page, and each figure and table as files in a folder beside it."""

import base64
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from copt.errors import InputError
from copt_service.reports.contents import Chart, contents
from copt_service.reports.figures.layout import DPI, theme
from copt_service.reports.formats import Table
from copt_service.reports.sources import ExperimentResults
from copt_service.reports.tables import tally

SCREEN_DPI = 104


def write_page(experiments: list[ExperimentResults], out: Path, notes: Sequence[str] = (), processes: int = 1) -> Path:
    """Several `processes` draw the figures side by side. They may be forked, so a caller with threads keeps to one."""
    runs = [run for experiment in experiments for run in experiment.runs]
    if not runs:
        raise InputError(" ".join(["There are no runs to report on.", *notes]))
    if out.suffix not in (".html", ".htm") or out.is_dir():
        raise InputError(f"The report is one HTML page, so {out} will not do. Name a file such as report.html.")
    folder = out.with_name(f"{out.stem}_files")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}. Choose another place with --out.") from None
    cautions, sections = contents(experiments)
    charts = [item for items in sections.values() for item in items if isinstance(item, Chart)]
    draw = partial(_write_chart, folder=folder)
    with ProcessPoolExecutor(processes) if processes > 1 else nullcontext() as pool:
        drawn = dict(
            zip((chart.name for chart in charts), pool.map(draw, charts) if pool else map(draw, charts), strict=True)
        )

    def block(item: Chart | Table | str) -> dict[str, Any] | None:
        if isinstance(item, Chart):
            return (image := drawn[item.name]) and {"chart": item, **image}
        return _write_table(item, folder) if isinstance(item, Table) else {"text": item}

    blocks = {title: list(filter(None, map(block, items))) for title, items in sections.items()}
    template = jinja2.Template(
        resources.files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True, trim_blocks=True
    )
    page = template.render(
        title=", ".join(dict.fromkeys(experiment.name for experiment in experiments)),
        counts={"task": len({run.env for run in runs}), "method": len({run.method for run in runs}), "run": len(runs)},
        tally=tally(runs),
        notes=[*notes, *cautions],
        sections={title: items for title, items in blocks.items() if items},
        folder=folder.name,
    )
    out.write_text(page, "utf-8")
    return out


def _write_table(table: Table, folder: Path) -> dict[str, Any] | None:
    """An empty table removes the files that an earlier report left under its name."""
    for suffix, form in {"csv": table.csv, "md": table.markdown, "tex": table.latex}.items():
        path = folder / f"{table.name}.{suffix}"
        path.unlink(missing_ok=True)
        if table.rows:
            path.write_text(form(), "utf-8")
    return {"table": table} if table.rows else None


def _write_chart(chart: Chart, folder: Path) -> dict[str, Any] | None:
    """The page's copy of the figure, if there is one."""
    png, pdf = folder / f"{chart.name}.png", folder / f"{chart.name}.pdf"
    png.unlink(missing_ok=True)
    pdf.unlink(missing_ok=True)
    with theme():
        if (figure := chart.draw()) is None:
            return None
        figure.savefig(png, dpi=DPI, pil_kwargs={"compress_level": 3})
        figure.set_layout_engine("none")  # the layout that was just worked out holds for the PDF too
        figure.savefig(pdf, metadata={"CreationDate": None})
    return {"png": base64.b64encode(png.read_bytes()).decode(), "width": round(figure.get_figwidth() * SCREEN_DPI)}
