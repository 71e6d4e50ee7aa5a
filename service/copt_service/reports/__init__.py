"""Reports: statistics, figures, tables and videos made from experiments' results."""

from pathlib import Path


def write_report(sources: list[Path], out: Path) -> Path:
    """Report on result folders or results.json files: the page `out`, with figures and tables in a folder beside it."""
    # Imported here, so that making a video does not load Matplotlib.
    from copt_service.reports.page import write_page
    from copt_service.reports.sources import read_folders

    return write_page(read_folders(sources), out)
