"""Count the voxels on which other tools' DICOM readers differ, in their samples and in our files.

pip install dcmqi highdicom rt-utils
python benchmarks/dicom_agreement.py DIRECTORY

DIRECTORY has checkouts of QIICR/dcmqi, qurit/rt-utils and ImagingDataCommons/highdicom.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import SimpleITK
from rt_utils import RTStructBuilder
from scipy import ndimage

from normsweep import import_store
from normsweep.datasets import Store
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.listing import SourceRoot, list_files
from normsweep.deployment.seg_file import write_seg


def open_series(path: Path):
    (scan,) = list_files(SourceRoot(path), ImportDiagnostics()).scans
    return scan


def read_with_normsweep(series: Path, annotation: Path, name: str, work: Path) -> np.ndarray:
    import_store(series, work / "s.h5", masks=annotation, segment=[name], overwrite=True)
    store = Store(work / "s.h5")
    (case,) = store.catalog.cases
    mask = store.truth(case) > 0
    return (
        case.source_grids[0].axis_map.invert().transform_array(mask) if case.source_grids else mask
    )


def read_with_dcmqi(series: Path, seg: Path, work: Path) -> dict[str, np.ndarray]:
    output = Path(tempfile.mkdtemp(dir=work))
    command = ["segimage2itkimage", "--inputDICOM", seg, "--outputDirectory", output]
    subprocess.run(command, check=True, capture_output=True)
    grid = SimpleITK.ReadImage([str(frame.path) for frame in open_series(series).frames])
    groups = json.loads((output / "meta.json").read_text())["segmentAttributes"]
    paths, masks = sorted(output.glob("*.nrrd")), {}
    for segments, path in zip(groups, paths, strict=True):
        nearest = SimpleITK.sitkNearestNeighbor
        image = SimpleITK.Resample(SimpleITK.ReadImage(path), grid, interpolator=nearest)
        for segment in (each for each in segments if each["labelID"]):
            masks[segment["SegmentLabel"]] = (
                SimpleITK.GetArrayFromImage(image) == segment["labelID"]
            )
    return masks


def read_with_highdicom(series: Path, seg: Path, work: Path) -> dict[str, np.ndarray]:
    file, frames = highdicom.seg.segread(seg), open_series(series).frames
    options = {"assert_missing_frames_are_empty": True, "ignore_spatial_locations": True}
    if len({frame.uid for frame in frames}) < len(frames):
        numbers = [frame.index + 1 for frame in frames]
        planes = file.get_pixels_by_source_frame(frames[0].uid, numbers, **options)
    else:
        planes = file.get_pixels_by_source_instance([frame.uid for frame in frames], **options)
    names = [file.get_segment_description(n).segment_label for n in file.segment_numbers]
    return {name: planes[..., index] >= 0.5 for index, name in enumerate(names)}


def read_with_rt_utils(series: Path, rtstruct: Path, work: Path) -> dict[str, np.ndarray]:
    file = RTStructBuilder.create_from(str(series), str(rtstruct))
    return {n: file.get_roi_mask_by_name(n).transpose(2, 0, 1) for n in file.get_roi_names()}


def print_agreement(title: str, ours: dict, theirs: dict) -> None:
    differences = sum(np.count_nonzero(ours[name] != mask) for name, mask in theirs.items())
    total = sum(map(np.count_nonzero, theirs.values()))
    print(f"{title}: {differences} of {total:,} voxels differ, in {len(theirs)} segments")


def copy_files(paths, directory: Path) -> Path:
    directory.mkdir()
    for path in paths:
        shutil.copy(path, directory)
    return directory


def create_labels(shape: tuple[int, ...]) -> np.ndarray:
    """Two classes with many holes and islands."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), (0, 3, 3))
    return np.digitize(noise / noise.std(), [0, 1]).astype(np.uint8)


def main(root: Path, work: Path) -> None:
    dcmqi, rt_utils = root / "dcmqi/data/segmentations", root / "rt-utils/tests"
    examples = Path(pydicom.__file__).parent / "data/test_files/dicomdirtests/77654033"
    small, ct = dcmqi / "24x38x3/image", dcmqi / "ct-3slice"
    mock = copy_files(rt_utils.glob("mock_data/ct_*"), work / "mock")
    oblique, files = rt_utils / "oriented_data", root / "highdicom/data/test_files"
    samples = [
        *((ct, dcmqi / f"{name}.dcm", read_with_dcmqi) for name in ("liver", "partial_overlaps")),
        *((d / "image", d / "seg/label.seg", read_with_dcmqi) for d in dcmqi.glob("2?x38x3")),
        *((small, path, read_with_dcmqi) for path in dcmqi.glob("sparse-labelmap-*.dcm")),
        (
            files / "ct_image.dcm",
            files / "seg_image_ct_binary_single_frame.dcm",
            read_with_highdicom,
        ),
        (examples / "CR1", files / "seg_image_cr_binary.dcm", read_with_highdicom),
        *(
            (examples / "CT2", files / f"seg_image_ct_{name}.dcm", read_with_highdicom)
            for name in ("binary", "binary_overlap", "binary_fractional", "true_fractional")
        ),
        (mock, rt_utils / "mock_data/rt.dcm", read_with_rt_utils),
    ]
    for series, path, read in samples:
        theirs = read(series, path, work)
        ours = {name: read_with_normsweep(series, path, name, work) for name in theirs}
        print_agreement(f"{path.name}, {read.__name__}", ours, theirs)
    for series in (mock, oblique):
        mask = create_labels(open_series(series).header.shape) == 1
        file = RTStructBuilder.create_new(str(series))
        file.add_roi(mask.transpose(1, 2, 0), name="a")
        file.save(str(path := work / "rt.dcm"))
        ours = {"a": read_with_normsweep(series, path, "a", work)}
        print_agreement(f"a mask that rt-utils wrote for {series.name}", ours, {"a": mask})
    both, only_highdicom = (read_with_dcmqi, read_with_highdicom), (read_with_highdicom,)
    sources = dict.fromkeys((ct, dcmqi / "23x38x3/image", mock), both)
    sources |= dict.fromkeys((dcmqi / "23x38x3/multiframe", examples / "CR1"), only_highdicom)
    for series, readers in (sources | {oblique: both}).items():
        labels = create_labels((scan := open_series(series)).header.shape)
        write_seg(work / "ours.dcm", scan, labels, ["a", "b"])
        for read in readers:
            ours, title = {"a": labels == 1, "b": labels == 2}, f"our SEG of {series.name}"
            print_agreement(
                f"{title}, {read.__name__}", ours, read(series, work / "ours.dcm", work)
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), Path(directory))
