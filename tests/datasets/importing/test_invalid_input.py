"""Invalid input is rejected in one pass, with the files and a hint, and leaves no store."""

import io
import stat
import struct
import tarfile
import tracemalloc
import zipfile
import zlib

import h5py
import nibabel
import numpy as np
import pytest
from PIL import Image, ImageFilter
from scans import (
    AFFINE,
    create_scan,
    get_import_error,
    import_and_open,
    save_array_file,
    save_raster_images,
    save_scan,
    save_volumes,
    truncate_file,
)

from normsweep import import_store
from normsweep.datasets import DataError
from normsweep.datasets.catalog import IGNORE_INDEX

SHIFTED = AFFINE + np.eye(4, k=3) * 1.25


def test_all_errors_are_reported_in_one_pass(tmp_path):
    root = save_volumes(tmp_path / "data", subjects="abcdefgh")
    (root / "images/a.nii.gz").unlink()
    truncate_file(root / "images/b.nii.gz")
    save_scan(root / "images/c.nii.gz", np.where(create_scan(2)[1], np.inf, 0))
    save_scan(root / "labels/c.nii.gz", create_scan(2)[1][:, :-1])
    save_scan(root / "labels/d.nii.gz", create_scan(3)[1], SHIFTED)
    save_scan(root / "labels/e.nii.gz", create_scan(4)[1] * 0.4)
    save_scan(root / "labels/f.nii.gz", 1 - create_scan(5)[1])
    save_scan(root / "images/g.nii.gz", create_scan(7, dtype=np.int16)[0].astype(np.float32))
    message = get_import_error(root).replace(f"{root}/", "")
    for expected in (
        "have no image", "  labels/a.nii.gz",
        "images/b.nii.gz is truncated",
        "NaN or infinite", "  images/c.nii.gz",
        "labels/c.nii.gz is 24x19x3",
        "--trust-grid CASE", "case d:",
        "--threshold 0.2", "  labels/e.nii.gz",
        "--ignore-label 1", "  labels/f.nii.gz",
        "images/g.nii.gz (g) = images/h.nii.gz (h)",
    ):  # fmt: skip
        assert expected in message
    assert import_and_open(root, exclude=list("abcdefg")).catalog.subject_ids == ["h"]


def test_the_grid_can_be_trusted_for_a_named_case(tmp_path):
    root = save_volumes(tmp_path / "data")
    clean = import_and_open(root).hash
    save_scan(root / "labels/a.nii.gz", create_scan(0)[1], SHIFTED)
    assert "case a" in get_import_error(root, trust_grid=["b"])
    assert import_and_open(root, trust_grid=["a"]).hash == clean


def resize_mask(mask, by):
    pil_image = Image.fromarray(mask * 255).resize((24 * by, 20 * by), Image.Resampling.NEAREST)
    return pil_image.rotate(3, Image.Resampling.NEAREST).resize((24, 20), Image.Resampling.BOX)


@pytest.mark.parametrize(
    ("extension", "form"),
    [
        (".jpg", lambda m: m * 255),
        (".png", lambda m: resize_mask(m, 8)),
        (".png", lambda m: Image.fromarray(m * 255).filter(ImageFilter.GaussianBlur(0.4))),
        (".jpg", lambda m: np.dstack([m * 255] * 3)),
    ],
)
def test_blurred_masks_are_offered_a_threshold(tmp_path, extension, form):
    root = save_raster_images(tmp_path / "data", form, extension=extension)
    message = get_import_error(root)
    assert "--threshold 128" in message and f"masks/p1/1{extension}" in message
    assert "(6 in all)" in message
    assert (
        import_and_open(root, threshold=128).hash
        == import_and_open(save_raster_images(tmp_path / "clean")).hash
    )


def test_many_solid_classes_are_not_blur_and_254_is_the_limit(tmp_path):
    mask = np.arange(256, dtype=np.uint16).reshape(1, 16, 16).repeat(3, 1).repeat(3, 2)
    save_scan(tmp_path / "data/p.nii", create_scan(0, mask.shape)[0])
    save_scan(tmp_path / "data/p_gt.nii", mask)
    assert "254" in get_import_error(tmp_path / "data", subject="p")
    store = import_and_open(tmp_path / "data", subject="p", ignore_label=7)
    assert len(store.catalog.labels) == 255
    store.verify()


def test_a_label_that_covers_nearly_everything(tmp_path):
    root = save_raster_images(tmp_path / "data", lambda m: 255 - m * 255)
    assert "--background 255" in get_import_error(root) == get_import_error(root, label=[255])
    assert (
        import_and_open(root, background=255).hash
        == import_and_open(save_raster_images(tmp_path / "clean")).hash
    )
    assert import_and_open(root, large_label=[255]).catalog.labels == (0, 255)
    sparse = save_raster_images(tmp_path / "sparse", lambda m: np.where(m, m, 4).astype(np.uint8))
    assert "--ignore-label 4" in get_import_error(sparse)
    store = import_and_open(sparse, ignore_label=4)
    assert set(np.unique(store.truth(store.catalog.cases[0]))) == {1, IGNORE_INDEX}


@pytest.mark.parametrize(
    "extension", [".nii", ".nii.gz", ".nrrd", ".mha", ".tif", ".npy", ".png", ".bmp", ".jpg"]
)
def test_truncated_files(tmp_path, extension):
    image, mask = create_scan(0, (6, 40, 40))
    if extension in (".png", ".bmp", ".jpg"):
        image, mask = image[0], mask[0]
    truncate_file(save_scan(tmp_path / f"data/p{extension}", image))
    save_scan(tmp_path / f"data/p_gt{extension.replace('jpg', 'png')}", mask)
    assert f"p{extension} is truncated" in get_import_error(tmp_path / "data", subject="p")


@pytest.mark.parametrize("extension", [".h5", ".npz"])
def test_truncated_array_files(tmp_path, extension):
    truncate_file(
        save_array_file(
            tmp_path / f"data/p{extension}", image=create_scan(0)[0], label=create_scan(0)[1]
        )
    )
    assert f"p{extension} is truncated" in get_import_error(tmp_path / "data")


def test_a_wrong_gzip_checksum(tmp_path):
    path = save_volumes(tmp_path / "data") / "images/a.nii.gz"
    path.write_bytes(path.read_bytes()[:-8] + b"\1\2\3\4" + path.read_bytes()[-4:])
    assert "a.nii.gz is truncated, corrupt" in get_import_error(tmp_path / "data")


def test_a_tar_truncated_between_entries(tmp_path):
    with tarfile.open(path := tmp_path / "data.tar", "w") as tar:
        tar.add(save_volumes(tmp_path / "data"), "data")
    with tarfile.open(path) as tar:
        path.write_bytes(path.read_bytes()[: tar.getmembers()[-1].offset])
    assert "data.tar is truncated" in get_import_error(path)


def test_images_of_8_and_16_bits_in_one_case_but_not_a_blank_one(tmp_path):
    root = save_raster_images(tmp_path / "data")
    for z in (0, 1):
        save_scan(root / f"images/p1/{z}.png", create_scan(0)[0][z] * np.uint16(257))
    assert "p1/2.png has 8" in get_import_error(root)
    save_scan(root / "images/p1/2.png", np.zeros((20, 24), np.uint8))
    assert import_and_open(root).catalog.subject_ids == ["p1", "p2"]


def test_one_slice_under_two_subjects_but_not_a_blank_one(tmp_path):
    root = save_raster_images(tmp_path / "data")
    for subject in ("p1", "p2"):
        save_scan(root / f"images/{subject}/0.png", np.zeros((20, 24), np.uint8))
    assert [len(case.image_digests) for case in import_and_open(root).catalog.cases] == [2, 2]
    save_scan(root / "images/p2/0.png", create_scan(0)[0][2])
    assert f"p1/2.png (p1) = {root}/images/p2/0.png (p2)" in get_import_error(root)


@pytest.mark.parametrize("extension", [".png", ".nii", ".npy"])
def test_2d_files_need_explicit_subjects(tmp_path, extension):
    for z, (image, mask) in enumerate(zip(*create_scan(0), strict=True)):
        save_scan(tmp_path / f"data/set/images/p_{z}{extension}", image)
        save_scan(tmp_path / f"data/set/masks/p_{z}{extension}", mask)
    message = get_import_error(tmp_path / "data")
    assert "1 subject (p): --subject" in message and f"p_2{extension}" in message
    assert f"p_2{extension}" in get_import_error(tmp_path / "data", subject="(p)_[01]")


@pytest.mark.parametrize(
    ("name", "link"), [("../out.png", None), ("{}/out.png", None), ("a.png", "../../out.png")]
)
def test_archive_entries_that_point_outside(tmp_path, name, link):
    name = name.format(tmp_path)
    with tarfile.open(tmp_path / "data.tar", "w") as tar:
        entry = tarfile.TarInfo(name)
        if link:
            entry.type, entry.linkname = tarfile.SYMTYPE, link
        tar.addfile(entry, io.BytesIO())
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        entry = zipfile.ZipInfo(name)
        entry.external_attr = (stat.S_IFLNK if link else stat.S_IFREG) << 16
        archive.writestr(entry, link or "")
    for extension in ("tar", "zip"):
        assert f"point outside it: {name!r}" in get_import_error(tmp_path / f"data.{extension}")


@pytest.mark.parametrize("mechanism", ["link", "storage", "virtual"])
def test_hdf5_that_points_outside(tmp_path, mechanism):
    image, mask = create_scan(0)
    other = save_array_file(tmp_path / "other.h5", image=image)
    with h5py.File(save_array_file(tmp_path / "data/p.h5", label=mask), "a") as file:
        if mechanism == "link":
            file["image"] = h5py.ExternalLink(other, "image")
        elif mechanism == "storage":
            file.create_dataset("image", image.shape, "u1", external=[(other, 0, image.size)])
        else:
            layout = h5py.VirtualLayout(image.shape, "u1")
            layout[:] = h5py.VirtualSource(other, "image", image.shape)
            file.create_virtual_dataset("image", layout)
    assert "'image' points outside" in get_import_error(tmp_path / "data")


@pytest.mark.parametrize("extension", [".mhd", ".nhdr"])
def test_a_header_that_points_outside(tmp_path, extension):
    header = save_volumes(tmp_path / "data", extension) / f"images/a{extension}"
    header.write_text(header.read_text().replace("a.raw", "../labels/a.raw"))
    assert f"a{extension} points outside" in get_import_error(tmp_path / "data")


def test_a_pickle_is_not_loaded(tmp_path):
    save_array_file(
        tmp_path / "data/p.npz", image=create_scan(0)[0].astype(object), label=create_scan(0)[1]
    )
    assert "allow_pickle=False" in get_import_error(tmp_path / "data")


def test_sizes_over_the_limit_are_rejected_before_allocation(tmp_path):
    root = save_volumes(tmp_path / "data", ".nii")
    header = nibabel.Nifti1Header()
    header.set_data_shape((4000, 4000, 4000))
    (root / "images/a.nii").write_bytes(header.binaryblock)
    with h5py.File(root / "c.h5", "w") as file:
        for key in ("image", "label"):
            file.create_dataset(key, (2000, 2000, 2000), "u1", chunks=True)
    png = save_scan(root / "images/d.png", create_scan(0)[0][0]).read_bytes()
    chunk = b"IHDR" + struct.pack(">II", 90_000, 90_000) + png[24:29]
    (root / "images/d.png").write_bytes(png[:12] + chunk + zlib.crc32(chunk).to_bytes(4) + png[33:])
    save_scan(root / "labels/d.png", create_scan(0)[1][0])
    tracemalloc.start()
    message = get_import_error(root, spacing=1e-4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert message.count("exceeds the limit") == 4 and peak < 20e6


def test_an_existing_store_is_kept_unless_asked_and_until_the_new_one_is_complete(tmp_path):
    root, path = save_volumes(tmp_path / "data"), tmp_path / "s.h5"
    path.write_text("precious")
    with pytest.raises(DataError, match="--overwrite"):
        import_store(root, path)
    with pytest.raises(DataError, match="cuts off every"):
        import_store(root, path, overwrite=True, crop=2)
    assert path.read_text() == "precious"


def test_a_store_may_be_among_its_sources_but_not_replace_one(tmp_path):
    source = save_array_file(tmp_path / "p.h5", image=create_scan(0)[0], label=create_scan(0)[1])
    for _ in range(2):
        assert import_store(tmp_path, tmp_path / "s.h5", overwrite=True).catalog.subject_ids == [
            "p"
        ]
    with pytest.raises(DataError, match="one of the scans"):
        import_store(tmp_path, source, overwrite=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude": ["aa"]}, "The nearest is a."),
        ({"exclude": ["a", "b"]}, "leaves no subject"),
        ({"label": [3]}, "--label 3 is in no mask. They hold 1."),
        ({"label": ["red"]}, "expected an integer"),
        ({"subject": "(a"}, "--subject (a"),
        ({"label": np.int64(3)}, "--label 3 is in no mask"),
        ({"background": 255, "threshold": 128}, "must be 0 or 1 with --threshold"),
        ({"spacing": 1e-320}, "--spacing 1e-320"),
        ({"crop": 0}, "--crop 0"),
        ({"threshold": 9}, "Every mask is empty"),
        ({"masks": "nowhere"}, "no such file or directory"),
        ({"images": "nothing"}, "no image"),
    ],
)
def test_invalid_options(tmp_path, options, expected):
    assert expected in get_import_error(save_volumes(tmp_path / "data"), **options)


def test_terminal_codes_in_a_file_name_are_escaped(tmp_path):
    save_scan(save_volumes(tmp_path / "data") / "labels/\x1b[2Jc.nii", create_scan(0)[1])
    assert "labels/\\x1b[2Jc.nii" in get_import_error(tmp_path / "data")


def test_any_amount_of_padding_is_accepted(tmp_path):
    for seed, side in enumerate([20, 20, 20, 64]):
        image, mask = create_scan(seed, (2, side, side))
        save_scan(tmp_path / f"data/p{seed}.nii", image)
        save_scan(tmp_path / f"data/p{seed}_seg.nii", np.roll(mask, side // 2 - 8, (1, 2)))
    for crop in (None, 64):
        assert import_and_open(tmp_path / "data", crop=crop).catalog.canvas_shape == (64, 64)
