"""Writing the masks, probabilities and surfaces of a case's scans, with a row for each mask."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from normsweep.datasets.geometry import Window
from normsweep.datasets.importing.cases import CaseFiles
from normsweep.datasets.importing.image_loader import unstack_masks
from normsweep.datasets.importing.labels import format_label
from normsweep.datasets.importing.names import get_stem
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.readers.dicom import DicomScan
from normsweep.datasets.readers.scan import Affine, Scan
from normsweep.deployment import mask_files
from normsweep.deployment.model_card import ModelCard
from normsweep.deployment.output_paths import get_mask_paths, get_seg_paths
from normsweep.deployment.probability_file import ProbabilityFile
from normsweep.deployment.seg_file import write_seg
from normsweep.deployment.surfaces import write_surface
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_list


class MaskWriter:
    def __init__(
        self,
        card: ModelCard,
        cases: list[CaseFiles],
        output_path: Path,
        notes: list[str],
        *,
        stl: bool,
        probabilities: bool,
        dicom_seg: bool,
    ) -> None:
        values = card.outputs.mask_values
        self.lookup_table = table = mask_files.build_lookup_table(values)
        scans = [pair.image for case in cases for pair in case.pairs]
        self.mask_paths = get_mask_paths(
            scans, output_path, table, card.inputs.reading.channel_files
        )
        volumes = [case.pairs[0].image for case in cases if stl and case.origin.volume]
        labels = [format_label(value).lstrip("#") for value in values[1:]]
        suffixes = [f".label-{label}.stl" for label in labels] if len(labels) > 1 else [".stl"]
        if stl and not volumes:
            raise DataError("--stl needs volumes, and these are single or unevenly spaced slices.")
        if stl and (names := [case.name for case in cases if not case.origin.volume]):
            notes.append(f"No surface for non-volume cases: {format_list(names)}.")
        if names := [scan.name for scan in volumes if scan.header.affine is None]:
            notes.append(
                "These scans have no position, so their surfaces start at the first voxel, in mm "
                f"if the spacing is known and else in voxels: {format_list(names)}."
            )
        self.surface_paths: dict[Scan, list[Path]] = {}  # one for each foreground class
        for scan in volumes:
            mask = self.mask_paths[scan][0]
            self.surface_paths[scan] = [mask.with_name(get_stem(mask.name) + s) for s in suffixes]
        self.output_paths = list(chain(*self.mask_paths.values(), *self.surface_paths.values()))
        probability_paths = map(_get_probability_path, chain(*self.mask_paths.values()))
        if probabilities:
            self.output_paths += probability_paths
        elif names := [str(path) for path in probability_paths if path.exists()]:
            raise DataError(
                f"The new masks would contradict the existing {format_list(names)}. Pass "
                "--probabilities with --overwrite to replace both, or delete those files."
            )
        self.segment_names = [
            card.outputs.class_names.get(label) or f"label {format_label(value)}"
            for label, value in zip(card.outputs.labels[1:], values[1:], strict=True)
        ]
        seg_paths = get_seg_paths(self.mask_paths, output_path)
        _check_seg_paths(list(seg_paths.values()), notes, dicom_seg=dicom_seg)
        self.seg_paths = seg_paths if dicom_seg else {}
        self.output_paths += self.seg_paths.values()

    def write_case(
        self,
        case: CaseFiles,
        classes: NDArray[np.uint8],
        window: Window,
        probabilities: ProbabilityFile | None = None,
    ) -> Iterator[dict[str, Any]]:
        slice_indices = np.broadcast_to(np.arange(len(classes))[:, None, None], classes.shape)
        arrays = classes, _find_crop_edge_pixels(classes, window), slice_indices
        for pair, *masks in zip(case.pairs, *(unstack_masks(case, x) for x in arrays), strict=True):
            scan, paths = pair.image, self.mask_paths[pair.image]
            paths[0].parent.mkdir(parents=True, exist_ok=True)
            seg_path = None
            if isinstance(scan, DicomScan) and (seg_path := self.seg_paths.get(scan)):
                write_seg(seg_path, scan, masks[0].voxels, self.segment_names)
            parts = (np.split(mask.voxels, len(paths)) for mask in masks)
            for index, (path, zyx, touching, indices) in enumerate(zip(paths, *parts, strict=True)):
                row = {
                    "source": scan.source_names[index],
                    "case": case.name,
                    "mask": str(path),
                    "foreground_pixels": int(np.count_nonzero(zyx)),
                    "touches_crop": bool(touching.any()),
                    "surfaces": self._write_files(path, case, scan, zyx),
                }
                if self.seg_paths:
                    row["dicom_seg"] = str(seg_path or "")
                if probabilities:
                    first, last = sorted(map(int, (indices[0, 0, 0], indices[-1, -1, -1])))
                    path, slices = _get_probability_path(path), slice(first, last + 1)
                    self._write_probabilities(path, case, pair, zyx, probabilities, slices)
                    row["probabilities"] = str(path)
                yield row

    def _write_probabilities(
        self,
        path: Path,
        case: CaseFiles,
        pair: ScanPair,
        zyx: NDArray[np.uint8],
        probabilities: ProbabilityFile,
        slices: slice,
    ) -> None:
        """For the mask `zyx`, which consists of `slices` of the case."""
        scan, class_count = pair.image, len(self.lookup_table)
        axis = scan.header.get_array_axis(case.slice_axis)

        def read_class(class_index: int) -> NDArray[Any]:
            stack = probabilities.read_class(class_index, slices)
            return next(unstack_masks(replace(case, pairs=(pair,)), stack)).voxels

        def to_layout(voxels: NDArray[Any]) -> tuple[NDArray[Any], Affine]:
            return mask_files.to_nifti_layout(scan, case.origin, voxels, axis)

        if mask_files.is_png_output(scan, self.lookup_table):
            pages = (read_class(index).squeeze(axis) for index in range(class_count))
            mask_files.write_probability_pages(path, pages, (class_count, *zyx.squeeze(axis).shape))
        else:
            volumes = (to_layout(read_class(index))[0] for index in range(class_count))
            mask_files.write_probability_volume(path, scan, *to_layout(zyx), volumes, class_count)

    def _write_files(
        self, path: Path, case: CaseFiles, scan: Scan, zyx: NDArray[np.uint8]
    ) -> list[str]:
        axis = scan.header.get_array_axis(case.slice_axis)
        if mask_files.is_png_output(scan, self.lookup_table):
            mask_files.write_png(path, self.lookup_table[zyx.squeeze(axis)])
            return []
        voxels, affine = mask_files.to_nifti_layout(scan, case.origin, zyx, axis)
        mask_files.write_volume(path, scan, self.lookup_table[voxels], affine)
        written = []
        for index, surface in enumerate(self.surface_paths.get(scan, []), 1):
            if (inside := voxels == index).any():
                write_surface(surface, inside, affine)
                written.append(str(surface))
            else:
                surface.unlink(missing_ok=True)  # an earlier model's, under --overwrite
        return written


def _check_seg_paths(paths: list[Path], notes: list[str], *, dicom_seg: bool) -> None:
    if dicom_seg and not paths:
        raise DataError("--dicom-seg needs DICOM scans, and these are not. Omit it.")
    if paths and not dicom_seg:
        if names := [str(path) for path in paths if path.exists()]:
            raise DataError(
                f"The new masks would contradict the existing {format_list(names)}. Pass "
                "--dicom-seg with --overwrite to replace both, or delete those files."
            )
        notes.append("Pass --dicom-seg to also write a DICOM SEG file for each series.")


def _get_probability_path(mask_path: Path) -> Path:
    is_png = mask_path.suffix.lower() == ".png"
    stem = mask_path.stem if is_png else get_stem(mask_path.name)
    return mask_path.with_name(f"{stem}.probabilities{'.tif' if is_png else '.nii.gz'}")


def _find_crop_edge_pixels(classes: NDArray[np.uint8], window: Window) -> NDArray[np.bool_]:
    """The foreground on those sides of `window` that are not borders of the image."""
    if window[2:] == classes.shape[1:]:
        return np.broadcast_to(False, classes.shape)
    inside = np.zeros(classes.shape[1:], bool)
    window.crop_array(inside)[:] = True
    return (classes > 0) & inside & ~scipy.ndimage.binary_erosion(inside, border_value=1)
