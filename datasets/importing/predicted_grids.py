"""Bringing another tool's masks to the axes of a store, and checking those against its truth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.catalog import IGNORE_INDEX, Case, Catalog, SourceGrid
from normsweep.datasets.geometry import Window
from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.alignment import POSITION_ERROR, compose_maps, list_candidates
from normsweep.datasets.importing.diagnostics import ImportDiagnostics, InputError
from normsweep.datasets.importing.extents import fit_extent
from normsweep.datasets.importing.mask_axes import format_axes_option, list_maps
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.predicted_annotations import bind_stored_grid
from normsweep.datasets.importing.predicted_files import CaseMasks
from normsweep.datasets.orientation import AxisMap
from normsweep.datasets.readers.arrays import ARRAY_SUFFIXES, ArrayScan
from normsweep.datasets.readers.itk import ITK_SUFFIXES
from normsweep.datasets.readers.nifti import NIFTI_SUFFIXES
from normsweep.datasets.readers.scan import Scan, ScanHeader
from normsweep.datasets.run_length import RunLengthArray
from normsweep.utils.text import format_count, format_list

NO_MASK = -(2**31)  # no file holds this value
_MAX_POINTS = 20_000  # of a prediction's foreground, to estimate an overlap
_MIN_CASE_GAIN, _MIN_MEAN_GAIN, _MIN_STANDARD_ERRORS, _MIN_OVERLAP = 0.1, 0.01, 3, 0.5
_SHAPE_ERROR = "These masks differ in shape from their images. Write them on the original grid."
_HINT = (
    "Check them in a viewer, then pass the --mask-axes that is right ('*' as the case, for all), "
    "or write them on their images' grids."
)
_AMBIGUITY_ERROR = f"The shapes and headers of these masks do not determine their axes. {_HINT}"
_MISMATCH_ERROR = (
    f"These masks fit the truth better when flipped or transposed. {_HINT} If they are only "
    "inaccurate, pass --trust-grid CASE."
)


@dataclass(frozen=True)
class Alignment:
    """How the masks of a case were mapped."""

    to_image: AxisMap = field(default_factory=AxisMap)  # from a mask's axes to its image's
    to_store: AxisMap = field(default_factory=AxisMap)  # from those to the store's
    rivals: tuple[AxisMap, ...] = ()  # further values of `to_image` that the headers allow
    is_confirmed: bool = True  # by positions or by the user; or it is a 2D image without axes
    is_trusted: bool = False  # by the user, so that the truth is not consulted

    def apply_correction(self, correction: AxisMap) -> AxisMap:
        """`to_image`, if `correction` were applied to the result in the store's axes."""
        maps = (self.to_image, self.to_store, correction, self.to_store.invert())
        return reduce(compose_maps, maps)


@dataclass(frozen=True)
class PredictedCase:
    masks: CaseMasks
    values: RunLengthArray  # in the shape of the truth, with the files' own values
    alignment: Alignment


class AxisEvidence(NamedTuple):
    case_id: str
    alignment: Alignment
    overlaps: dict[AxisMap, float]  # by `to_image`; empty if none can be measured


def read_predicted_case(
    masks: CaseMasks,
    catalog: Catalog,
    options: ImportOptions,
    read_values: Callable[[Scan], NDArray[Any]],
) -> PredictedCase:
    """Slices without a mask get the value NO_MASK. Raises InputError."""
    case, alignments = masks.case, []
    shape = (case.slices, *case.original_shape)
    values = np.full(shape, NO_MASK, np.int32)
    if masks.stack:
        grid, scans = _get_grid(case, catalog, None), masks.stack
        source_shape = (case.slices + len(case.skipped_frames), *case.original_shape)
        scans = [bind_stored_grid(scan, case, grid) for scan in scans]
        if grid.affine and not scans[1:]:
            scans = [fit_extent(scans[0], _build_image_header(grid, source_shape))]
        planes = list(map(read_values, scans))
        if len({plane.shape for plane in planes}) > 1:
            raise InputError(_SHAPE_ERROR, f"case {case.id}: its slices have several shapes")
        labels = np.stack([p.squeeze() for p in planes]) if planes[1:] else planes[0]
        values, alignment = _align_mask(scans, labels, source_shape, grid, case, catalog, options)
        values = np.delete(values, case.skipped_frames, axis=0) if case.skipped_frames else values
        alignments.append(alignment)
    for index, scan in masks.slices.items():
        height, width = case.source_shapes[index] if case.source_shapes else case.original_shape
        grid = _get_grid(case, catalog, index)
        labels = read_values(bind_stored_grid(scan, case, SourceGrid()))
        plane, alignment = _align_mask(
            [scan], labels, (1, height, width), grid, case, catalog, options
        )
        Window.from_centre((height, width), shape[1:]).crop_array(values[index])[:] = plane[0]
        alignments.append(alignment)
    weakest = max(alignments, key=lambda a: (len(a.rivals), not a.is_confirmed), default=None)
    return PredictedCase(masks, RunLengthArray.from_array(values), weakest or Alignment())


def measure_overlaps(
    predicted: PredictedCase, classes: NDArray[np.uint8], truth: NDArray[np.uint8]
) -> AxisEvidence:
    """The DSC under each flip and transposition, with each class matched to its best true one."""
    case, alignment, overlaps = predicted.masks.case, predicted.alignment, {}
    indices = np.flatnonzero(classes)
    step = len(indices) // _MAX_POINTS + 1
    points = np.unravel_index(indices[::step], classes.shape)
    rows = classes[points].astype(np.intp) * 256
    is_measurable = len(indices) and case.foreground_pixels and not alignment.is_trusted
    for correction in list_maps(classes.shape, truth.shape) if is_measurable else ():
        if predicted.masks.slices and (correction.order[0] or 0 in correction.flipped):
            continue  # their names fix the order of these slices
        pairs = rows + correction.invert().transform_array(truth)[points]
        counts = np.bincount(pairs, minlength=rows.max() + 256).reshape(-1, 256) * step
        total = counts[:, :IGNORE_INDEX].sum() + case.foreground_pixels
        overlap = 2 * counts[:, 1:IGNORE_INDEX].max(1).sum() / total
        overlaps[alignment.apply_correction(correction)] = min(float(overlap), 1)
    return AxisEvidence(case.id, alignment, overlaps)


def check_axes(cases: Sequence[AxisEvidence], diagnostics: ImportDiagnostics) -> None:
    """A header can be wrong. Report axes that the truth contradicts, in one case or on average."""
    gains, suspects = [], []
    for evidence in (evidence for evidence in cases if evidence.overlaps):
        case_id, alignment, overlaps = evidence
        used, best = alignment.to_image, max(overlaps, key=overlaps.__getitem__)
        rivals = [overlaps.get(rival, 1) for rival in alignment.rivals]
        if not all(_is_conclusive(overlaps[used], overlap) for overlap in rivals):
            maps = [best, used, *(rival for rival in alignment.rivals if rival in overlaps)]
            diagnostics.add_error(_AMBIGUITY_ERROR, _describe_choices(evidence, maps))
        elif _is_conclusive(overlaps[best], overlaps[used]):
            diagnostics.add_error(_MISMATCH_ERROR, _describe_choices(evidence, [best, used]))
        elif overlaps[best] > max(overlaps[used] + _MIN_CASE_GAIN, _MIN_OVERLAP):
            suspects.append(case_id)
        gains += [((used, other), evidence) for other in overlaps]
    findings = []
    for (used, other), group in group_values(gains).items():
        differences = [each.overlaps[other] - each.overlaps[used] for each in group]
        gain, overlap = fmean(differences), fmean(each.overlaps[other] for each in group)
        if len(group) > 2 and gain > _MIN_MEAN_GAIN and overlap > _MIN_OVERLAP:
            is_significant = gain > _MIN_STANDARD_ERRORS * stdev(differences) / len(group) ** 0.5
            findings += [(gain * len(group), group, [other, used])] if is_significant else []
    if findings:
        _, group, maps = max(findings, key=lambda finding: finding[0])
        for evidence in (e for e in group if e.overlaps[maps[0]] > e.overlaps[maps[1]]):
            diagnostics.add_error(_MISMATCH_ERROR, _describe_choices(evidence, maps))
    if suspects:
        diagnostics.notes.append(
            f"The masks of {format_count(len(suspects), 'case')} would fit the truth somewhat "
            f"better if flipped or transposed, and are scored as they are: {format_list(suspects)}."
        )
    if ids := [each.case_id for each in cases if not each.alignment.is_confirmed]:
        diagnostics.notes.append(
            f"No position confirms the axes of {format_count(len(ids), 'case')}, so their masks "
            f"are matched by voxel index: {format_list(ids)}."
        )


def _is_conclusive(overlap: float, other_overlap: float) -> bool:
    return overlap - other_overlap > _MIN_CASE_GAIN and 3 * (1 - overlap) < 1 - other_overlap


def _describe_choices(evidence: AxisEvidence, maps: Sequence[AxisMap]) -> str:
    return " or ".join(
        f"--mask-axes {format_axes_option(evidence.case_id, each)} "
        f"(overlap {evidence.overlaps[each]:.2f})"
        for each in dict.fromkeys(maps)
    )


def _get_source_axes(case: Case, catalog: Catalog) -> str | None:
    """`ScanHeader.axes` of the case's images."""
    name = case.sources[0].lower() if case.sources else ""
    if name.endswith(ARRAY_SUFFIXES) or (catalog.provenance and catalog.provenance.from_arrays):
        return "zyx"
    return "xyz" if name.endswith((*NIFTI_SUFFIXES, *ITK_SUFFIXES)) else None


def _get_grid(case: Case, catalog: Catalog, slice_index: int | None) -> SourceGrid:
    """Of the image of one slice, or of the whole case."""
    grids, axes = case.source_grids, _get_source_axes(case, catalog)
    if len(grids) > 1:
        return SourceGrid() if slice_index is None else grids[slice_index]
    if grids:
        return grids[0] if slice_index is None else SourceGrid(axis_map=grids[0].axis_map)
    if not (case.volume and axes) or catalog.slice_axis is None:
        return SourceGrid()
    axis = catalog.slice_axis if axes == "zyx" else 2 - catalog.slice_axis
    return SourceGrid(axis_map=AxisMap.from_slice_axis(axis))


def _build_image_header(grid: SourceGrid, stored_shape: tuple[int, ...]) -> ScanHeader:
    shape = grid.axis_map.invert().permute_axes(stored_shape)
    return ScanHeader(shape, affine=np.array(grid.affine), axes="xyz")


def _align_mask(
    scans: Sequence[Scan],
    labels: NDArray[Any],
    shape: tuple[int, ...],
    grid: SourceGrid,
    case: Case,
    catalog: Catalog,
    options: ImportOptions,
) -> tuple[NDArray[Any], Alignment]:
    """`labels`, from one file or a stack of `scans`, in the store's axes and with `shape`."""
    mask, names = scans[0], (case.id, case.subject, "*")
    image_shape = grid.axis_map.invert().permute_axes(shape)
    fitting = list_maps(labels.shape, image_shape)
    is_trusted, axes = (
        not set(names).isdisjoint(options.trust_grid),
        _get_source_axes(case, catalog),
    )
    requested = next(filter(None, map(options.axis_maps.get, names)), None)
    instance = f"case {case.id}: {mask.path} has (z, y, x) {labels.shape}, expected {image_shape}"
    if not fitting:
        raise InputError(_SHAPE_ERROR, instance)
    if requested:
        if requested.permute_axes(labels.shape) != image_shape:
            raise InputError("--mask-axes does not give these masks their shape.", instance)
        maps, is_confirmed, is_trusted = [requested], True, True
    elif scans[1:] or (mask.header.is_2d and not mask.header.axes):
        slices = AxisMap.from_slice_axis(grid.axis_map.order[0])
        maps, is_confirmed = [slices.invert()], not (scans[1:] or axes == "xyz")
    elif grid.affine and mask.header.affine is not None:
        image = ArrayScan(Path(case.id), case.id, "", image_shape)  # only its header is read
        image.header = _build_image_header(grid, shape)
        candidates = list_candidates(image, mask)
        maps, is_confirmed = list(candidates.sources), not candidates.is_inferred
        if not (is_confirmed or is_trusted) and mask.header.affine[:3, 3].any():
            raise InputError(POSITION_ERROR, f"case {case.id}: {mask.path}")
    else:
        maps, is_confirmed = [AxisMap()], axes == mask.header.axes != "xyz" and not grid.affine
        if {axes, mask.header.axes} == {"xyz", "zyx"}:  # nibabel's order, or else SimpleITK's
            maps.insert(0, AxisMap((0, 2, 1) if image_shape[0] == 1 else (2, 1, 0)))
    maps = [each for each in maps if each.permute_axes(labels.shape) == image_shape]
    first, *others = maps or fitting  # then only the truth can show which is right
    aligned = first.transform_array(labels)
    rivals = tuple(m for m in others if not np.array_equal(m.transform_array(labels), aligned))
    if is_trusted and (rivals or not maps):
        raise InputError(_AMBIGUITY_ERROR, instance)
    alignment = Alignment(first, grid.axis_map, rivals, is_confirmed, is_trusted)
    return grid.axis_map.transform_array(aligned), alignment
