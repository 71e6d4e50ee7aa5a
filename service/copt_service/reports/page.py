"""Writing a report: one self-contained HTML page, and each figure and table as files in a folder beside it."""

import base64
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from copt.errors import InputError
from copt_service.reports.contents import Chart, contents
from copt_service.reports.figures.layout import DPI, theme
from copt_service.reports.formats import Table
from copt_service.reports.sources import Results
from copt_service.reports.tables import tally

SCREEN_DPI = 104


def write_page(experiments: list[Results], out: Path, notes: Sequence[str] = ()) -> Path:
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
    with theme():
        blocks = {title: [b for item in items if (b := _write(item, folder))] for title, items in sections.items()}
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


def _write(item: Chart | Table | str, folder: Path) -> dict[str, Any] | None:
    """Write an item's files and return what the page shows of it. An empty one removes an earlier report's files."""
    if isinstance(item, str):
        return {"text": item}
    path = folder / item.name
    if isinstance(item, Table):
        for suffix, form in {".csv": item.csv, ".md": item.markdown, ".tex": item.latex}.items():
            path.with_suffix(suffix).unlink(missing_ok=True)
            if item.rows:
                path.with_suffix(suffix).write_text(form(), "utf-8")
        return {"table": item} if item.rows else None
    png, pdf = path.with_suffix(".png"), path.with_suffix(".pdf")
    if (figure := item.draw()) is None:
        png.unlink(missing_ok=True)
        pdf.unlink(missing_ok=True)
        return None
    figure.savefig(png, dpi=DPI, pil_kwargs={"compress_level": 3})
    figure.savefig(pdf, metadata={"CreationDate": None})
    width = round(figure.get_figwidth() * SCREEN_DPI)
    return {"chart": item, "png": base64.b64encode(png.read_bytes()).decode(), "width": width}
