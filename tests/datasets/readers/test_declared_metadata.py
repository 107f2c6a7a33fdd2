"""Channels, axes, units and spacings that a file declares reach the store, and no others."""

import struct
import zlib

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image, ImageOps
from scans import (
    AFFINE,
    create_scan,
    get_import_error,
    import_and_open,
    list_cases,
    read_raster,
    save_scan,
    save_series,
)

from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.unlabelled_images import find_images, read_case

IMAGE, MASK = create_scan(0, (5, 20, 24), np.uint16)


def get_spacing(store):
    (case,) = store.catalog.cases
    return case.pixel_mm, case.slice_mm


def save_channels(root, channels, subject="p1"):
    save_scan(root / f"{subject}/0.tif", np.dstack(channels), photometric="rgb")
    save_scan(root / f"{subject}/0_mask.png", MASK[0])
    return root


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_a_fourth_channel_of_data_is_kept(tmp_path, dtype):
    channels = create_scan(0, (4, 20, 24))[0].astype(dtype)
    blank = channels[::-1] * np.array([1, 1, 1, 0], dtype)[:, None, None]
    root = save_channels(save_channels(tmp_path / "data", channels), blank, "p2")
    store = import_and_open(root)
    images = [store.image(case)[0] for case in store.catalog.cases]
    np.testing.assert_array_equal(images, [channels, blank])
    store = import_and_open(root, channels=3)
    np.testing.assert_array_equal(store.image(store.catalog.cases[0])[0], channels[:3])
    assert "--channels 5 is not the channel count" in get_import_error(root, channels=5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("mode", ["linear_ramp", "constant"])
def test_a_fourth_tiff_channel_that_may_be_transparency_is_ambiguous(tmp_path, dtype, mode):
    alpha = np.pad(np.full((16, 20), np.iinfo(dtype).max, dtype), 2, mode=mode)
    root = save_channels(tmp_path / "data", [*create_scan(0)[0].astype(dtype), alpha])
    assert "--channels 3 to drop it, or --channels 4 to keep it" in get_import_error(
        root, subject="p1"
    )
    for channels in (3, 4):
        assert import_and_open(root, subject="p1", channels=channels).catalog.channels == channels
    save_channels(root, [*create_scan(0)[0].astype(dtype), np.full_like(alpha, alpha.max())])
    assert import_and_open(root, subject="p1").catalog.channels == 3


@pytest.mark.parametrize("offset_count", [2, 3])
def test_most_ct_scans_lack_the_intercept(tmp_path, offset_count):
    for seed in range(4):
        noise, mask = create_scan(seed)
        image = noise.astype(np.int16) // 5 + np.where(np.arange(24) < 8, -1024, 20)
        save_scan(
            tmp_path / f"data/p{seed}.nii", (image + 1024 * (seed < offset_count)).astype("i2")
        )
        save_scan(tmp_path / f"data/p{seed}_seg.nii", mask)
    assert "intensity scale" in get_import_error(tmp_path / "data")
    assert not import_and_open(tmp_path / "data", hounsfield=False).catalog.hounsfield


@pytest.mark.parametrize("channel_count", [3, 4])
def test_new_images_are_read_with_the_channel_count_of_the_model(tmp_path, channel_count):
    root = save_channels(tmp_path / "data", IMAGE[:4])
    reading = import_and_open(root, subject="p1").catalog.reading
    with find_images(root, reading, None, ImportDiagnostics()) as (case,):
        np.testing.assert_array_equal(read_case(case, channel_count)[0], IMAGE[:channel_count])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_16_bit_rgba_png_keeps_its_channels_and_exif_orientation(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    chunk = b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    content = bytes(imagecodecs.png_encode(np.dstack(IMAGE[:4])))
    (tmp_path / "rgba.png").write_bytes(content[:33] + chunk + content[33:])
    with Image.open(save_scan(tmp_path / "grey.png", IMAGE[3], exif=exif)) as grey:
        expected = np.asarray(ImageOps.exif_transpose(grey))
    np.testing.assert_array_equal(read_raster(tmp_path / "rgba.png")[0, 3], expected)


def test_the_fourth_channel_of_an_rgba_nifti_file(tmp_path):
    channels = create_scan(0, (4 * 5, 20, 24))[0].reshape(4, 5, 20, 24)
    voxels = np.stack(channels, axis=-1).view([(name, "u1") for name in "RGBA"])[..., 0]
    save_scan(tmp_path / "data/p1.nii", voxels)
    save_scan(tmp_path / "data/p1_seg.nii", MASK)
    store = import_and_open(tmp_path / "data")
    np.testing.assert_array_equal(store.image(store.catalog.cases[0]), channels.swapaxes(0, 1))


def save_stacks(root, image, mask, axes, **options):
    save_scan(root / "p1.tif", image, metadata={"axes": axes}, **options)
    save_scan(root / "p1_mask.tif", mask, metadata={"axes": axes.replace("C", "")}, **options)
    return root


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZYX", {}),
        ("TZYX", {"imagej": True, "byteorder": ">", "truncate": True}),
        ("TZCYX", {"imagej": True, "compression": "zlib"}),
        ("ZTYX", {"ome": True, "compression": "zlib"}),
        ("CTZYX", {"ome": True}),
    ],
)
def test_each_time_point_is_a_case(tmp_path, axes, options):
    masks = np.stack([MASK, MASK[:, ::-1]])  # TZYX
    images = np.stack([create_scan(seed, (5, 20, 24), np.uint16)[0] for seed in range(4)])
    images = images.reshape(2, 2, 5, 20, 24)[:, : 1 + ("C" in axes)]  # TCZYX
    image, mask = (
        np.einsum(f"TCZYX->{axes}", images),
        np.einsum(f"TZYX->{axes.replace('C', '')}", masks),
    )
    root = save_stacks(tmp_path / "data", image.astype(np.uint16), mask, axes, **options)
    store = import_and_open(root)
    assert list_cases(store) == [("p1_t0", "p1", 5), ("p1_t1", "p1", 5)]
    with find_images(root, store.catalog.reading, None, ImportDiagnostics()) as new_cases:
        for index, case in enumerate(store.catalog.cases):
            expected = images[index].swapaxes(0, 1)
            np.testing.assert_array_equal(store.image(case), expected)
            np.testing.assert_array_equal(store.truth(case), masks[index])
            np.testing.assert_array_equal(read_case(new_cases[index], images.shape[1]), expected)
    assert list_cases(import_and_open(root, exclude=["p1_t0"])) == [("p1_t1", "p1", 5)]


def test_a_time_series_needs_a_mask_for_each_time_point(tmp_path):
    save_scan(tmp_path / "data/p1.tif", np.stack([IMAGE, IMAGE + 1]), metadata={"axes": "TZYX"})
    save_scan(tmp_path / "data/p1_mask.tif", MASK)
    assert "p1.tif has 2" in get_import_error(tmp_path / "data")


def test_two_undeclared_stack_axes_are_an_error(tmp_path):
    root = save_stacks(tmp_path / "data", np.stack([IMAGE] * 2), np.stack([MASK] * 2), "QQYX")
    assert "shape (2, 5, 20, 24) with axes QQYX" in get_import_error(root)


def test_a_time_series_of_slices_is_no_volume(tmp_path):
    (case,) = import_and_open(save_stacks(tmp_path / "data", IMAGE, MASK, "TYX")).catalog.cases
    assert case.slices == 5 and not case.volume


def test_three_slices_saved_as_planar_rgb_are_ambiguous(tmp_path):
    options = {"photometric": "rgb", "planarconfig": "separate"}
    root = save_stacks(tmp_path / "data", IMAGE[:3], MASK[[0, 0, 0]], "SYX", **options)
    assert "--channel-axis first" in get_import_error(root, subject="p1")
    assert import_and_open(root, subject="p1", channel_axis="first").catalog.channels == 3


OME_SIZES = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2}
MICRONS, UNKNOWN = ((0.00025, 0.0005), 0.002), (None, None)


@pytest.mark.parametrize(
    ("options", "metadata", "expected"),
    [
        ({"ome": True}, OME_SIZES, MICRONS),
        ({"ome": True}, OME_SIZES | {"PhysicalSizeZUnit": "mm"}, (MICRONS[0], 2)),
        ({"ome": True}, {}, UNKNOWN),
        ({"imagej": True, "resolution": (2, 4)}, {"unit": "micron", "spacing": 2}, MICRONS),
        ({"imagej": True, "resolution": (2, 4)}, {"unit": r"\u00B5m", "spacing": 2}, MICRONS),
        ({"imagej": True, "resolution": (2, 4)}, {"unit": "cm"}, ((2.5, 5), None)),
        ({"imagej": True, "resolution": (2, 4)}, {"unit": "pixel"}, UNKNOWN),
        ({"imagej": True}, {}, UNKNOWN),
        ({"resolution": (20_000, 40_000), "resolutionunit": "CENTIMETER"}, {}, (MICRONS[0], None)),
        ({"resolution": (300, 300), "resolutionunit": "INCH"}, {}, UNKNOWN),
    ],
)
def test_tiff_spacing(tmp_path, options, metadata, expected):
    save_scan(tmp_path / "data/p1.tif", IMAGE, metadata={"axes": "ZYX"} | metadata, **options)
    save_scan(tmp_path / "data/p1_mask.tif", MASK)
    assert get_spacing(import_and_open(tmp_path / "data")) == expected


def test_slices_of_one_subject_that_differ_in_spacing_are_separate_cases(tmp_path):
    for index, size in enumerate([500, 250, 500]):
        metadata = {"PhysicalSizeX": size, "PhysicalSizeY": size}
        save_scan(tmp_path / f"data/p1/{index}.tif", IMAGE[index], ome=True, metadata=metadata)
        save_scan(tmp_path / f"data/p1/{index}_mask.png", MASK[index])
    cases = import_and_open(tmp_path / "data", subject="p1").catalog.cases
    assert [(case.subject, case.slices, case.pixel_mm) for case in cases] == [
        ("p1", 1, (0.25, 0.25)),
        ("p1", 2, (0.5, 0.5)),
    ]


DIRECTIONS = "space: LPS\nspace directions: (0.5,0,0) (0,0.25,0) (0,0,2)\n"
HEADERS = {
    ".nrrd": "NRRD0004\ntype: ushort\nendian: little\ndimension: 3\nsizes: 24 20 5\n"
    "encoding: raw\n{}\n",
    ".mha": "NDims = 3\nDimSize = 24 20 5\n{}ElementType = MET_USHORT\nElementDataFile = LOCAL\n",
}


@pytest.mark.parametrize(
    ("extension", "fields", "expected"),
    [
        (".nrrd", DIRECTIONS, ((0.25, 0.5), 2)),
        (".nrrd", DIRECTIONS + 'space units: "microns" "microns" "microns"\n', MICRONS),
        (".nrrd", DIRECTIONS + 'space units: "µm" "µm" "cm"\n', (MICRONS[0], 20)),
        (".nrrd", DIRECTIONS + 'space units: "pixel" "pixel" "pixel"\n', UNKNOWN),
        (".nrrd", 'spacings: 0.5 0.25 2\nunits: "um" "um" "um"\n', MICRONS),
        (".nrrd", "spacings: 0.5 0.25 nan\n", ((0.25, 0.5), None)),
        (".nrrd", "spacings: 0.5 0.25 40\nkinds: domain domain time\n", ((0.25, 0.5), None)),
        (".nrrd", "", UNKNOWN),
        (".mha", "ElementSpacing = 0.5 0.25 2\nDistanceUnits = um\n", MICRONS),
        (".mha", "ElementSize = 0.5 0.25 2\n", ((0.25, 0.5), 2)),
        (".mha", "", UNKNOWN),
    ],
)
def test_nrrd_and_metaimage_spacing(tmp_path, extension, fields, expected):
    (root := tmp_path / "data").mkdir()
    header = HEADERS[extension].format(fields).encode()
    for name, voxels in [("p1", IMAGE), ("p1_seg", MASK)]:
        (root / f"{name}{extension}").write_bytes(header + voxels.astype("<u2").tobytes())
    assert get_spacing(import_and_open(root)) == expected


@pytest.mark.parametrize(
    ("sform", "qform_code", "pixdim", "expected"),
    [
        (None, 0, (0, 0, 0), UNKNOWN),
        (None, 1, (0, 0, 0), UNKNOWN),
        (None, 1, (1.25, 1.5, 0), ((1.5, 1.25), None)),
        (np.eye(4), 0, (0, 0, 0), UNKNOWN),
        (AFFINE, 0, (0, 0, 0), ((1.5, 1.25), 5)),
    ],
)
def test_a_pixdim_of_0_is_unknown(tmp_path, sform, qform_code, pixdim, expected):
    for name, voxels in [("p1", IMAGE), ("p1_seg", MASK)]:
        path = save_scan(tmp_path / f"data/{name}.nii", voxels, sform)
        header = nibabel.Nifti1Header(path.read_bytes()[:348])
        header["pixdim"][1:4], header["qform_code"] = pixdim, qform_code
        path.write_bytes(header.binaryblock + path.read_bytes()[348:])
    assert get_spacing(import_and_open(tmp_path / "data", axis=2)) == expected


def create_regions(*deltas_and_units):
    regions = [pydicom.Dataset() for _ in deltas_and_units]
    for region, (delta_x, delta_y, unit_x) in zip(regions, deltas_and_units, strict=True):
        region.PhysicalDeltaX, region.PhysicalDeltaY = delta_x, delta_y
        region.PhysicalUnitsXDirection, region.PhysicalUnitsYDirection = unit_x, 3
    return {"SequenceOfUltrasoundRegions": regions}


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"ImagerPixelSpacing": [0.2, 0.1]}, (0.2, 0.1)),
        ({"ImagerPixelSpacing": [0.2, 0.1], "PixelSpacing": [0.4, 0.3]}, (0.4, 0.3)),
        (
            {"ImagerPixelSpacing": [0.2, 0.1], "EstimatedRadiographicMagnificationFactor": 2},
            (0.1, 0.05),
        ),
        ({"NominalScannedPixelSpacing": [0.2, 0.1]}, (0.2, 0.1)),
        (create_regions((0.004, 0.03, 4), (0.01, 0.02, 3)), (0.2, 0.1)),  # M-mode, then B-mode
        (create_regions((0.03, 0.03, 3), (0.01, 0.02, 3)), None),
    ],
)
def test_dicom_spacing_of_radiographs_and_ultrasound(tmp_path, tags, expected):
    save_series(tmp_path / "data/p1/dicom", IMAGE[:1], **{"PixelSpacing": None} | tags)
    save_scan(tmp_path / "data/p1/masks/1.png", MASK[0])
    assert get_spacing(import_and_open(tmp_path / "data", subject="p1")) == (expected, None)


def test_a_series_whose_slices_differ_in_spacing(tmp_path):
    path = save_series(tmp_path / "data/p1/dicom", IMAGE) / "2.dcm"
    save_scan(tmp_path / "data/p1/mask.nii", MASK)
    dataset = pydicom.dcmread(path)
    dataset.PixelSpacing = [3, 2.5]
    dataset.save_as(path)
    assert "2.dcm (20x24 at 3x2.5 mm)" in get_import_error(tmp_path / "data")
