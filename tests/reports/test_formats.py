import csv
import html
import io
import math
import re
import shutil
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from copt_service.reports.formats import Table
from copt_service.reports.statistics import Estimate

NAMES = ["<script>alert(1)</script>", r"\input{x} $a_b^c$ 50% & #1 ~", "=1+1", "[a](b) | *c* `d` &amp;", "*", "(a) b"]


def table(*names):
    return Table("t", "", "", ["Name", names[0]], [[name, -1.5] for name in names])


@given(st.text("ab \\|*_`<>&;[]()!$~#:/.", min_size=1).map(lambda text: f"a{text}b"))
@example(NAMES[0])
@example(NAMES[3])
def test_names_come_through_a_markdown_parser_unchanged(name):
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(table(name).markdown())
    cells = re.findall(r"<t[dh] [^>]*>(.*)</t[dh]>", page)
    assert cells[1] == cells[2] and "<" not in cells[2]
    assert html.unescape(cells[2]) == name


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_csv_text_never_starts_a_formula_and_numbers_stay_numbers(name):
    heading, row = csv.reader(io.StringIO(table(name).csv()), quoting=csv.QUOTE_NONNUMERIC)
    assert heading[1][0] == row[0][0] == "'"
    assert row[1] == -1.5


def test_csv_gives_intervals_their_own_columns():
    rows = [[Estimate(1 / 3, 0.25, 0.5), 7], [Estimate(2.0), math.inf], [None, None]]
    assert list(csv.reader(io.StringIO(Table("t", "", "", ["P", "N"], rows).csv()))) == [
        ["P", "P low", "P high", "N"],
        [str(1 / 3), "0.25", "0.5", "7"],
        ["2.0", "", "", "not reached"],
        ["", "", "", ""],
    ]


def test_latex_holds_no_command_from_a_name():
    row = table(NAMES[1]).latex().splitlines()[4]
    assert row == r"\textbackslash{}input\{x\} \$a\_b\textasciicircum{}c\$ 50\% \& \#1 \textasciitilde{} & -1.50 \\"


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and poppler")
def test_latex_typesets_names_as_text(tmp_path):
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "t.tex").write_text(start + table("a", *NAMES).latex() + r"\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, check=True, capture_output=True)
    text = subprocess.check_output(["pdftotext", "t.pdf", "-"], cwd=tmp_path, text=True)
    assert all(part in text for part in (NAMES[0], r"\input{x}", "50% & #1", "=1+1", "[a](b)"))
