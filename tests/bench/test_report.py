import json

import pytest
from rich.console import Console

from tilework.bench.report import OURS, Cell, Report
from tilework.bench.timing import Measurement

FAILED = Measurement(failure="wrong result")


def report_of(*pairs):
    cells = [Cell({"tokens": index}, {OURS: ours, "peer": peer}) for index, (ours, peer) in enumerate(pairs)]
    return Report("a device", cells=cells)


def rows_of(report):
    console = Console(width=200, color_system=None)
    with console.capture() as capture:
        console.print(report.table())
    header, _, *rows = (" ".join(line.split()) for line in capture.get().splitlines())
    return [header, *rows]


def test_the_mean_is_geometric_and_says_how_many_cells_it_covers(tmp_path):
    ours = Measurement(10)
    report = report_of((ours, Measurement(80)), (ours, Measurement(5)), (ours, FAILED))
    assert report.mean_lines() == ["2.00x peer (geometric mean of 2 out of 3 cells)"]
    assert report.problem_lines() == ["peer failed at tokens 2: wrong result"]
    assert report.passed

    report.write_json(tmp_path / "report.json")
    document = json.loads((tmp_path / "report.json").read_text())
    assert [cell["ratios"] for cell in document["cells"]] == [{"peer": 8}, {"peer": 0.5}, {}]
    assert document["mean_ratios"] == {"peer": {"geometric_mean": pytest.approx(2), "cells": 2}}


def test_one_failure_of_ours_fails_the_report_and_earns_no_ratio():
    report = report_of((Measurement(10), Measurement(25)), (FAILED, Measurement(1234.5678)))
    assert not report.passed
    assert rows_of(report) == ["tokens tilework us peer us", "0 10.0 25.0 2.50x", "1 failed 1235"]


def test_a_gpu_cell_shows_its_floor_and_memory():
    ours = Measurement(41.1, error=0.004, extra_bytes=3 * 2**20)
    cell = Cell({"tokens": 1}, {OURS: ours}, floor_microseconds=23.4, bound_bytes=4 * 2**20)
    assert rows_of(Report("a GPU", cells=[cell])) == [
        "tokens floor us tilework us error MiB / bound",
        "1 23.4 41.1 4.0e-03 3.00 / 4.00",
    ]
