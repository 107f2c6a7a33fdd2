"""One cause gives one message, with a count and three examples."""

import numpy as np
import pytest
from scans import create_scan, get_import_error, save_scan, truncate_file

from normsweep.datasets.importing.diagnostics import ImportDiagnostics, InputError
from normsweep.utils.errors import DataError


def get_lines(diagnostics):
    with pytest.raises(DataError) as caught:
        diagnostics.raise_errors()
    return str(caught.value).splitlines()


def test_one_heading_has_three_examples_and_a_count():
    diagnostics = ImportDiagnostics()
    for index in [*range(200), 0]:
        diagnostics.add_exception(InputError("These masks are empty.", f"m{index}.png"))
    assert get_lines(diagnostics) == [
        "These masks are empty.",
        *("  m0.png", "  m1.png", "  m2.png"),
        "  and 197 more (200 in all)",
    ]


def test_headings_that_differ_in_numbers_are_one_cause():
    diagnostics = ImportDiagnostics()
    for index, label in enumerate([9, 9, 9, -1, 255, 70]):
        diagnostics.add_error(f"Label {label} is rare. Pass --label {label}.", f"m{index}.png")
    diagnostics.add_error("Label 9 is missing.", "m0.png")
    assert get_lines(diagnostics) == [
        "Label 9 is rare. Pass --label 9.",
        *("  m0.png", "  m3.png (-1 instead of 9)", "  m4.png (255 instead of 9)"),
        "  and 3 more (6 in all)",
        *("Label 9 is missing.", "  m0.png"),
    ]


def test_errors_of_one_statement_are_one_cause_whatever_their_names():
    total = ImportDiagnostics()
    for name in ("left arm", "a. b", "knee", "Zoë's hip", "x"):
        diagnostics = ImportDiagnostics()
        with diagnostics.collect_errors():
            raise DataError(f"{name} has {len(name)} axes. Save it again.")
        with diagnostics.collect_errors():
            raise DataError("The manifest is empty.")
        total.merge_errors(diagnostics)
    assert get_lines(total) == [
        "left arm has 8 axes. Save it again.",
        *("  a. b has 4 axes", "  knee has 4 axes"),
        "  and 2 more (5 in all)",
        "The manifest is empty.",
    ]


def test_texts_that_differ_in_values_are_one_cause():
    diagnostics = ImportDiagnostics()
    for index, name in enumerate("abcdefgh"):
        shape = (7,) * index + (3, 3)
        diagnostics.add_exception(f"d/{name}.npy, line {index}: {name!r} is {shape}. Correct it.")
    assert get_lines(diagnostics)[2:] == [
        "  d/c.npy, line 2: 'c' is (7, 7, 3, 3)",
        "  and 5 more (8 in all)",
    ]


def test_an_import_reports_each_cause_once_though_every_file_has_other_numbers(tmp_path):
    for index in range(15):
        image, mask = create_scan(index, (2, 20 + index, 24), np.int16)
        masks = [mask[:, 1:], np.where(mask, -1 - index, 0).astype(np.int16), mask]
        path = save_scan(tmp_path / f"data/images/p {index}.nii", image)
        save_scan(tmp_path / f"data/labels/p {index}.nii", masks[index % 3], np.eye(4))
        if index % 3 == 2:
            truncate_file(path)
    lines = get_import_error(tmp_path / "data", mask_axes="*=z,y,x").splitlines()
    assert lines.count("  and 2 more (5 in all)") == 3 and len(lines) == 14
