"""CSV as people save it gives the clean file's result, or a message that names the cause."""

import re

import pytest

from copt.demos.readers import ReadOptions, read_demos
from copt.errors import InputError

CLEAN = """\
episode,state_x,state_v,action,reward,terminated
0,0.5,-1.25,1,0.5,0
0,1.5,2e-05,0,1.5,1
1,2.5,1234.5,1,0.5,0
1,3.5,0.125,1,1.0,0
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_demos(tmp_path / "log.csv", ReadOptions(**options))

    return read


def test_the_clean_file(read):
    first, second = read(CLEAN).episodes
    assert second.obs.tolist() == [[2.5, 1234.5], [3.5, 0.125]]
    assert (first.action.tolist(), first.reward.tolist(), first.terminated) == ([1, 0], [0.5, 1.5], True)


SAME = {
    "semicolons and decimal commas": GERMAN,
    "grouped thousands": GERMAN.replace("1234", "1.234"),
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', GERMAN).replace(";", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces under a comment": "# " + CLEAN.replace(",", "  "),
    "padding": CLEAN.replace(",", " , "),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Run of 3 May, state and action\n2024,,,,,\n\n" + CLEAN,
    "title in cp1252": "Größe;;\n".encode("cp1252") + GERMAN.encode(),
    "sep line": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("\n1,2.5", "\n\n,,,,,\n  \n1,2.5") + ",,,,,\n\n",
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "no last newline": CLEAN.rstrip(),
    "an index column": "," + CLEAN.replace("\n", "\n7,").removesuffix("7,"),
    "capitals": CLEAN.upper().replace("STATE_", "State "),
    "words for flags": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",Yes\n"),
    "blanks for flags": CLEAN.replace(",0\n", ",\n"),
    "a typeset minus": CLEAN.replace("-1", "\u22121"),
    "a vector a cell": re.sub(r"(?m)^(\d),([^,]+),([^,]+)", r'\1,"[\2, \3]"', CLEAN).replace("state_x,state_v", "obs"),
}


@pytest.mark.parametrize("name", SAME)
def test_same_result(read, name):
    assert read(SAME[name]).digest() == read(CLEAN).digest()


def test_options_settle_what_the_file_does_not(read):
    clean = read(CLEAN).digest()
    assert read(CLEAN.encode("utf-16"), encoding="utf-16").digest() == clean
    numbered = {"episode": "0", "obs": "1,2", "action": "3", "reward": "4", "terminated": "5"}
    assert read(CLEAN.partition("\n")[2], **numbered).digest() == clean
    assert read(CLEAN.replace("state_", "q"), obs="q*").digest() == clean
    assert read("obs;action\n1,234;0\n2;1\n", decimal=".").episodes.obs[0, 0] == 1234


def test_a_closing_row_without_an_action_is_the_final_observation(read):
    demos = read("episode,obs,action,reward,terminated\n0,1,.5,1,1\n0,2,,,\n1,7,.5,1,0\n1,8,.5,1,0\n1,9,,,\n")
    assert demos.transitions().terminated.tolist() == [True, False, False]
    assert (demos.transitions().next_obs[:, 0].tolist(), demos.mean_return) == ([2, 8, 9], 1.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("utf-16"), "--encoding utf-16"),
        (CLEAN[:-10], "Line 5 .* truncated"),
        (CLEAN.replace("1234.5", "oops"), "Line 4, column 'state_v': 'oops'"),
        ("Title\n\n" + CLEAN + CLEAN, "Line 8, column 'state_x'"),
        (CLEAN.replace(".", ","), "Line 2 has more fields"),
        (GERMAN.replace("2,5", "2.5"), "Line 4, column 'state_x': '2.5'"),
        ("obs;action\n1,234;0\n2;1\n", "Line 2, .*'1,234'.*--decimal"),
        (CLEAN.replace("\n0,1.5", "\n,1.5"), "Line 3 has no 'episode'"),
        (CLEAN.replace("state_v", "state_x"), "Two columns are named 'state_x'"),
        (CLEAN.replace("state_", ""), "no observations among: episode, x, v.*--obs"),
        (CLEAN.partition("\n")[0], "no rows"),
        (CLEAN.partition("\n")[2], "Add a header"),
    ],
)
def test_the_message_names_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_misspelt_column_gets_a_suggestion(read):
    with pytest.raises(InputError, match="Did you mean 'state_x'"):
        read(CLEAN, obs="stat_x")


@pytest.mark.parametrize(
    "line", ["# logging stopped", "WARN: lost the arm, retry 3", "12:00:01,250 reconnected", "Total,,,,2.5,"]
)
@pytest.mark.parametrize("place", [1, 3, 5])
def test_a_stray_line_is_skipped_and_named(read, line, place):
    lines = CLEAN.splitlines()
    demos = read("\n".join([*lines[:place], line, *lines[place:]]))
    assert demos.digest() == read(CLEAN).digest()
    assert f"line {place + 1}." in demos.notes[-1]


def test_a_stray_line_may_be_all_that_parts_two_episodes(read):
    assert read("obs,action\n1,0\n2,0\n-- reset --\n7,1\n8,1\n9,1\n").episodes.steps.tolist() == [2, 3]


def test_numbered_columns_are_taken_in_the_order_of_their_numbers(read):
    text = "obs_10,action,obs_2,obs_1\n10,0,2,1\n"
    assert read(text).episodes.obs.tolist() == read(text, obs="obs_*").episodes.obs.tolist() == [[1, 2, 10]]
    assert read(text, obs="obs_2,obs_1").episodes.obs.tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("row", "message"), [("0,about 1,2,", "Line 2, column 'obs_0'"), ("0,1,2.5-,", "Line 2, column 'obs_1'")]
)
def test_a_bad_cell_in_a_log_of_separate_rows_is_no_stray_line(read, row, message):
    with pytest.raises(InputError, match=message):
        read(f"time,obs_0,obs_1,action\n{row}\n1,,,.5\n2,3,4,\n3,,,.5\n")
