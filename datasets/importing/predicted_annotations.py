"""Reading a predicted SEG or RTSTRUCT on the grid that a store records for its series."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from normsweep.datasets.catalog import Case, SourceGrid
from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.readers.dicom import DicomFrame, DicomScan
from normsweep.datasets.readers.dicom_annotation import DicomAnnotation
from normsweep.datasets.readers.scan import LPS_TO_RAS, Scan


def bind_stored_grid(mask: Scan, case: Case, grid: SourceGrid) -> Scan:
    """Any other mask is returned as it is."""
    if not isinstance(mask, DicomAnnotation):
        return mask
    count, *shape = grid.axis_map.invert().permute_axes((case.slices, *case.original_shape))
    has_phases = min(map(len, mask.listed_series.values()), default=0) >= 2 * count
    if has_phases or not grid.affine:
        raise InputError(
            "These SEG or RTSTRUCT files cannot be located, since their series are not single "
            "volumes with a position. Save the masks as images or volumes.",
            f"case {case.id}: {mask.path}",
        )
    x_step, y_step, z_step, origin = (LPS_TO_RAS @ grid.affine)[:3].T
    indices = np.arange(count, dtype=float)
    if not case.volume and len(case.positions) == count > 1:  # unevenly spaced
        positions = np.array(case.positions[:: -1 if 0 in grid.axis_map.flipped else 1])
        indices = (positions - positions[0]) / (positions[-1] - positions[0]) * (count - 1)
    row_mm, column_mm = np.linalg.norm([y_step, x_step], axis=1).tolist()
    frames = [
        DicomFrame(
            path=Path(f"slice {index} of case {case.id}"),
            name=case.id,
            shape=(shape[0], shape[1]),
            pixel_mm=(row_mm, column_mm),
            orientation=(*x_step / column_mm, *y_step / row_mm),
            corner=tuple(origin + offset * z_step),
        )
        for index, offset in enumerate(indices)
    ]
    image = DicomScan(Path(f"case {case.id}"), case.id, mask.tags, frames)
    return replace(mask, image=image, is_prediction=True)
