"""The output path of each mask, resolved for all scans before any is written."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from normsweep.datasets.importing.listing import split_scan_path
from normsweep.datasets.importing.names import get_stem
from normsweep.datasets.readers.dicom import DicomScan
from normsweep.datasets.readers.scan import Scan
from normsweep.deployment.mask_files import is_png_output
from normsweep.utils.errors import DataError


def get_mask_paths(
    scans: Sequence[Scan], output_path: Path, lookup_table: NDArray[Any], channel_files: bool
) -> dict[Scan, list[Path]]:
    """Mirror each scan's relative path. Only a DICOM series can have several masks."""
    series_names, paths = _get_series_names(scans), {}
    for scan in scans:
        directories, stem = split_scan_path(scan, has_top_directory=False)
        is_png = is_png_output(scan, lookup_table)
        if isinstance(scan, DicomScan) and is_png:
            counts = Counter(frame.name for frame in scan.frames)
            names = [
                get_stem(frame.name) + (f"_{frame.index + 1:04}" if counts[frame.name] > 1 else "")
                for frame in scan.frames
            ]
        elif scan.name.endswith(".png") and not channel_files:
            names = [scan.name.removesuffix(".png")]  # keeps the .dcm of slice.dcm.png
        elif stem:
            stem = stem.removesuffix("_0000") if channel_files else stem
            names = ["/".join([*directories, stem])]
        else:
            names = [series_names[scan]]
        paths[scan] = [output_path / (name + (".png" if is_png else ".nii.gz")) for name in names]
    name = output_path.name.lower()
    if not name.endswith((".png", ".nii", ".nii.gz")) or output_path.is_dir():
        return paths
    if (count := sum(map(len, paths.values()))) > 1:
        raise DataError(
            f"out={output_path} is a file, but there are {count} masks. Use a directory."
        )
    if name.endswith(".png") != is_png:
        extension = ".png" if is_png else ".nii or .nii.gz"
        raise DataError(
            f"out={output_path} must be a directory, or end in {extension} for this scan."
        )
    return {scans[0]: [output_path]}


def get_seg_paths(
    mask_paths: Mapping[Scan, list[Path]], output_path: Path
) -> dict[DicomScan, Path]:
    """One for each DICOM series: beside its mask, or named after the series if it has several."""
    series_names, seg_paths = _get_series_names(list(mask_paths)), {}
    for scan, (path, *others) in mask_paths.items():
        if isinstance(scan, DicomScan):
            stem = output_path / series_names[scan] if others else path.parent / get_stem(path.name)
            seg_paths[scan] = stem.with_name(f"{stem.name}.seg.dcm")
    return seg_paths


def _get_series_names(scans: Sequence[Scan]) -> dict[Scan, str]:
    """A series is named after its directory, unless that contains several."""
    directories = {s: s.name.rpartition("/")[0] for s in scans if isinstance(s, DicomScan)}
    counts = Counter(directories.values())
    return {
        scan: (directory or "series") if counts[directory] == 1 else get_stem(scan.name)
        for scan, directory in directories.items()
    }
