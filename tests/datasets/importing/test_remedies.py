"""Each row provokes an import error, applies a remedy as the error prints it, and imports."""

import json
import re
import shlex
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import typer.main
from PIL import Image, ImageFilter
from scans import (
    AFFINE,
    create_scan,
    save_raster_images,
    save_scan,
    save_series,
    save_volumes,
    truncate_file,
)

from normsweep.cli import app
from normsweep.datasets import DataError, Store
from normsweep.datasets.importing import image_loader

pytestmark = pytest.mark.slow
ROOT = Path("data")
SUBJECT = r"--subject '(p\d)'"
SHIFTED = AFFINE + np.pad([[20.0]], ((0, 3), (3, 0)))
IMAGE, MASK = create_scan(0, dtype=np.int16)
CONTOURS = ROOT / "SC-01/contours-manual"
save_images = partial(save_raster_images, ROOT)


class Remedy(NamedTuple):
    printed: str  # a pattern that the error must contain
    # None: the printed text is the arguments. A string: arguments. A function: it edits the files.
    action: str | Callable[[], object] | None = None


def save_case(image=IMAGE, mask=MASK, mask_affine=AFFINE, extension=".nii", **options):
    """Case a from the arguments, beside a valid case b."""
    save_volumes(ROOT, ".nii", "ab")
    save_scan(ROOT / "images/a.nii", image)
    (ROOT / "labels/a.nii").unlink()
    save_scan(ROOT / f"labels/a{extension}", mask, mask_affine, **options)


def save_pairs(extension, convert_image, convert_mask, **options):
    for seed, name in enumerate(["p1", "p2"]):
        image, mask = create_scan(seed, classes=2)
        save_scan(ROOT / f"images/{name}{extension}", convert_image(image), **options)
        save_scan(ROOT / f"labels/{name}{extension}", convert_mask(mask), **options)
    return SUBJECT


def save_manifest(*rows):
    Path("m.csv").write_text("\n".join(rows))
    return "--manifest m.csv"


def save_declared_labels(*undeclared):
    mask = MASK.copy()
    for index, label in enumerate(undeclared):
        mask[:, 12 + 3 * index : 15 + 3 * index, 5:15] = label
    save_case(mask=mask)
    (ROOT / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1}}))


def save_two_datasets():
    for label, subjects in enumerate(("ab", "cd"), 1):
        save_volumes(ROOT / f"set{label}", ".nii", subjects)
        labels = {"background": 0, "liver": label}
        (ROOT / f"set{label}/dataset.json").write_text(json.dumps({"labels": labels}))


def save_ct_scans(offsets=(0, 0, 1024)):
    for seed, offset in enumerate(offsets):
        image, mask = create_scan(seed, dtype=np.int16)
        image = np.where(np.arange(24) < 8, image // 100 - 1000, image // 30) + offset
        save_scan(ROOT / f"images/p{seed}.nii", image.astype(np.int16))
        save_scan(ROOT / f"labels/p{seed}.nii", mask)


def save_dicom_cases(patient_ids, extension=".nii", **options):
    for seed, patient_id in enumerate(patient_ids):
        image, mask = create_scan(seed, dtype=np.int16)
        save_series(ROOT / f"p{seed}/scan", image, PatientID=patient_id, **options)
        save_scan(ROOT / f"p{seed}/mask{extension}", mask)


def save_contours(series_count=1, instances=(1, 2)):
    for index in range(series_count):
        save_series(ROOT / f"dicoms/SC-01/series{index}", IMAGE + index)
    CONTOURS.mkdir(parents=True)
    for instance in instances:
        path = CONTOURS / f"IM-0001-{instance:04}-icontour-manual.txt"
        path.write_text("5.5 5.5\n15.5 5.5\n15.5 12.5\n5.5 12.5\n")


def save_one_image(array, name="images/p1/0.png"):
    save_images()
    save_scan(ROOT / name, array)


def save_subjects(*names):
    save_volumes(ROOT, ".nii", names)


def save_channel_files(affine):
    for seed, name in enumerate("ab"):
        image, mask = create_scan(seed)
        save_scan(ROOT / f"imagesTr/{name}_0000.nii", image)
        save_scan(ROOT / f"imagesTr/{name}_0001.nii", image // 2, affine)
        save_scan(ROOT / f"labelsTr/{name}.nii", mask)


def save_fourth_channel(alpha, names):
    for seed, name in enumerate(["p1", "p2"]):
        image, mask = create_scan(seed)
        planes = [*image, alpha] if name in names else image
        options = {"extrasamples": ["unassalpha"]} if name in names else {}
        save_scan(ROOT / f"images/{name}.tif", np.dstack(planes), photometric="rgb", **options)
        save_scan(ROOT / f"labels/{name}.png", mask[0])
    return SUBJECT


def blur_mask(mask):
    return Image.fromarray(mask * 255).filter(ImageFilter.GaussianBlur(0.6))


def add_label(mask, label, dtype=np.uint8):
    mask = mask.astype(dtype)
    mask[..., 14:18, 4:12] = label
    return mask


def number_pixels(mask):
    """300 instances of 4x4 pixels."""
    instances = np.arange(1, 301, dtype=np.int16).reshape(1, 15, 20).repeat(4, 1).repeat(4, 2)
    return np.pad(instances, ((0, 0), (20, 20), (0, 0))).repeat(len(mask), 0)


def paint_mask(mask, colours=((0, 128, 255), (255, 0, 0))):
    return np.array(colours, np.uint8)[mask]


def encode_one_hot(mask, axis):
    return np.moveaxis(np.eye(3, dtype=np.uint8)[mask], -1, axis)


def fill_left(mask):
    return np.where((np.arange(24) < 17) & (mask == 0), 255, 0).astype(np.uint8)


def move_channels_last(volume):
    return np.moveaxis(volume, 0, -1)


BRIGHT = np.where(MASK, 2000, IMAGE // 30).astype(np.int16)
OPAQUE = np.where(np.arange(24) < 20, 255, IMAGE[0] % 256).astype(np.uint8)
# By name: a function that writes the files and may return arguments, then the error's remedies.
ERRORS = {
    "shape": (
        lambda: save_case(mask=MASK[:, :-1], extension=".npy"),
        Remedy("Export the mask on the grid", lambda: (shutil.rmtree(ROOT), save_case())),
    ),
    "position": (
        lambda: save_case(mask_affine=SHIFTED),
        Remedy("--trust-grid CASE", "--trust-grid a"),
        Remedy(r"'\*' for all", "--trust-grid '*'"),
        Remedy("Export the mask on the grid", save_case),
    ),
    "no position": (
        lambda: save_case(extension=".npy"),
        Remedy(r"--mask-axes a=\S+"),
        Remedy(r"(?<= or )--mask-axes a=\S+"),
        Remedy(r"'\*' as the case", "--mask-axes '*=z,y,x'"),
    ),
    "flipped edges": (
        lambda: save_case(BRIGHT, MASK[:, ::-1], SHIFTED),
        Remedy(r"--mask-axes a=\S+"),
        Remedy(r"(?<= or )--mask-axes a=\S+"),
    ),
    "wrong axes": (
        lambda: (save_case(), "--mask-axes a=x,y,z"),
        Remedy("Correct the axis order", "--mask-axes a=z,y,x"),
    ),
    "slice order": (
        lambda: save_dicom_cases(["A", "B"], ".npy"),
        Remedy("--mask-axes CASE=z,y,x", "--mask-axes '*=z,y,x'"),
        Remedy("--mask-axes CASE=-z,y,x", "--mask-axes '*=-z,y,x'"),
    ),
    "channel positions": (
        lambda: save_channel_files(SHIFTED),
        Remedy("--trust-grid CASE", "--trust-grid a --trust-grid b"),
    ),
    "no spacing": (
        lambda: (save_images(), "--spacing 2"),
        Remedy("a manifest's column", lambda: save_manifest("subject,spacing", "p1,1", "p2,1.5")),
    ),
    "empty crop": (lambda: (save_case(), "--crop 1"), Remedy(r"--crop \d+(?= keeps)")),
    "resize without size": (lambda: (save_case(), "--resize each"), Remedy(r"--size \d+")),
    "oversized": (
        lambda: (save_case(), "--size 1000"),
        Remedy("Lower --size", "--size 20"),
    ),
    "overresampled": (
        lambda: (save_case(), "--spacing 0.03"),
        Remedy("raise --spacing", "--spacing 2"),
    ),
    "volumes of one case": (
        lambda: (save_case(), save_manifest("file,subject,case", "a.nii,s,c", "b.nii,s,c")),
        Remedy(
            "its own case", lambda: save_manifest("file,subject,case", "a.nii,s,c", "b.nii,s,d")
        ),
    ),
    "spacings of one case": (
        lambda: (
            save_pairs(".png", lambda image: image[0], lambda mask: mask[0]),
            save_manifest("file,subject,case,spacing", "p1.png,s,c,1", "p2.png,s,c,2"),
        ),
        Remedy(
            "columns file and case",
            lambda: save_manifest("file,subject,case,spacing", "p1.png,s,c,1", "p2.png,s,d,2"),
        ),
    ),
    "planar TIFF": (
        lambda: save_pairs(
            ".tif",
            np.asarray,
            lambda mask: encode_one_hot(mask[0], 0),
            photometric="rgb",
            planarconfig="separate",
        ),
        Remedy("--channel-axis first"),
        Remedy("photometric='minisblack'", lambda: save_pairs(".tif", np.asarray, np.asarray)),
    ),
    "short last axis": (
        lambda: save_pairs(".npy", move_channels_last, lambda m: np.dstack([m[0]] * 3)),
        Remedy("--channel-axis last"),
        Remedy(r"--axis \d"),
    ),
    "one-hot volume": (
        lambda: save_pairs(".nii", np.asarray, lambda mask: encode_one_hot(mask[0], 0)),
        Remedy("Save one label for each pixel", lambda: save_pairs(".nii", np.asarray, np.asarray)),
    ),
    "CT scales": (
        save_ct_scans,
        Remedy("--no-hounsfield"),
        Remedy("--exclude their subjects", "--exclude p2"),
        Remedy("Convert all to Hounsfield", lambda: save_ct_scans((0, 0, 0))),
    ),
    "requested channels": (
        lambda: (save_case(), "--channels 2"),
        Remedy("Correct it", "--channels 1"),
    ),
    "alpha or data": (
        lambda: save_fourth_channel(OPAQUE, ["p1", "p2"]),
        Remedy("--channels 3"),
        Remedy("--channels 4"),
    ),
    "alpha in some images": (
        lambda: save_fourth_channel(IMAGE[0].astype(np.uint8), ["p1"]),
        Remedy("--channels 3"),
    ),
    "bit depths": (
        lambda: save_one_image(IMAGE[0].astype(np.uint16)),
        Remedy("one bit depth", save_images),
    ),
    "duplicate": (
        lambda: (save_case(), shutil.copy(ROOT / "images/a.nii", ROOT / "images/b.nii") and None),
        Remedy("--exclude one", "--exclude b"),
        Remedy("one subject with --subject", "--subject '(nii)'"),
        Remedy("or --manifest", lambda: save_manifest("file,subject", "a.nii,s", "b.nii,s")),
        Remedy("Remove a copy", lambda: [path.unlink() for path in ROOT.glob("*/b.nii")]),
    ),
    "two data sets": (
        save_two_datasets,
        Remedy("the directory of one data set", lambda: shutil.rmtree(ROOT / "set2")),
    ),
    "similar ids": (
        lambda: (save_subjects("p1", "p01"), r"--subject '(p\d+)'"),
        Remedy(
            "one distinct id in --manifest",
            lambda: save_manifest("file,subject", "p1.nii,ann", "p01.nii,bob"),
        ),
    ),
    "one DICOM patient": (
        lambda: (save_dicom_cases(["A", "A", "B"]), SUBJECT),
        Remedy(
            "one subject with --subject or --manifest",
            lambda: save_manifest("file,subject", "p0/scan,s", "p1/scan,s", "p2/scan,t"),
        ),
        Remedy(
            "manifest column issuer",
            lambda: save_manifest("subject,issuer", "p0,x", "p1,y", "p2,y"),
        ),
    ),
    "ambiguous subjects": (
        lambda: [
            save_scan(ROOT / f"{kind}/q{seed // 2}/{seed % 2}.png", array[0])
            for seed in range(3)
            for kind, array in zip(("images", "masks"), create_scan(seed), strict=True)
        ],
        Remedy(r"--subject '.*'"),
    ),
    "missing fold": (
        lambda: (save_case(), save_manifest("subject,fold", "a,1", "b,")),
        Remedy("Add them", lambda: save_manifest("subject,fold", "a,1", "b,2")),
    ),
    "blurred": (
        lambda: save_images(blur_mask),
        Remedy(r"--threshold \d+"),
        Remedy("Export them again", save_images),
    ),
    "JPEG": (
        lambda: save_images(lambda mask: mask * 255, extension=".jpg"),
        Remedy(r"--threshold \d+"),
    ),
    "fractions": (
        lambda: save_case(mask=MASK * np.float32(0.4) + np.roll(MASK, 1, 2) * np.float32(0.6)),
        Remedy(r"--threshold [\d.]*\d"),
    ),
    "low fractions": (
        lambda: save_pairs(".nii", np.asarray, lambda mask: np.float32(0.3) * (mask > 0)),
        Remedy(r"--threshold [\d.]*\d"),
    ),
    "thin classes": (
        lambda: save_case(
            mask=MASK * 50
            + 100 * np.eye(20, 24, -12, np.uint8)
            + 200 * np.eye(20, 24, 18, np.uint8)
        ),
        Remedy("name every class with --label", "--label 1 --label 50 --label 100 --label 200"),
    ),
    "void": (
        lambda: save_images(lambda mask: add_label(mask, 255)),
        Remedy("--ignore-label 255"),
        Remedy(r"--label 1 --label 255"),
    ),
    "negative": (
        lambda: save_case(mask=add_label(MASK, -1, np.int16)),
        Remedy("--ignore-label -1"),
        Remedy("list the classes with --label", "--label 1 --label -1"),
    ),
    "undeclared label": (
        lambda: save_declared_labels(7),
        Remedy("--ignore-label 7"),
        Remedy(r"(--label \d+ ?)+"),
    ),
    "undeclared labels": (lambda: save_declared_labels(7, 8), Remedy(r"(--label \d+ ?)+")),
    "instances": (
        lambda: save_case(np.resize(IMAGE, (3, 100, 80)), number_pixels(MASK)),
        Remedy("--threshold 1"),
        Remedy("Keep some with --label", "--label 1 --label 2"),
    ),
    "inverted": (
        lambda: save_images(lambda mask: 255 - 255 * mask),
        Remedy("--background 255"),
        Remedy("--large-label 255"),
        Remedy("invert them", save_images),
    ),
    "mostly unlabelled": (
        lambda: save_images(lambda mask: np.where(mask, mask, np.uint8(255))),
        Remedy("--ignore-label 255"),
    ),
    "inverted at the border": (
        lambda: save_images(fill_left),
        Remedy("--background 255"),
        Remedy("--large-label 255"),
    ),
    "coloured background": (
        lambda: save_images(paint_mask),
        Remedy(r"--background [^\s;]+"),
        Remedy(r"--large-label [^\s.]+"),
        Remedy(r"--ignore-label [^\s;]+"),
    ),
    "absent label": (
        lambda: (save_case(), "--threshold 9"),
        Remedy("--threshold", "--threshold 1"),
    ),
    "not finite": (
        lambda: save_case(image=np.where(MASK, np.nan, IMAGE)),
        Remedy("--exclude the subject", "--exclude a"),
        Remedy("Replace those", save_case),
    ),
    "truncated": (
        lambda: (save_case(), truncate_file(ROOT / "images/a.nii")),
        Remedy("Copy or export it again", save_case),
    ),
    "broken link": (
        lambda: (save_case(), (ROOT / "images/c.nii").symlink_to("absent.nii")),
        Remedy("remove it", (ROOT / "images/c.nii").unlink),
    ),
    "repeated case id": (
        lambda: (
            save_subjects("a", "b", "c"),
            save_manifest("file,subject,case", "a.nii,s,x", "b.nii,t,x", "c.nii,u,s/x"),
        ),
        Remedy(
            "Rename one in a manifest",
            lambda: save_manifest("file,subject,case", "a.nii,s,x", "b.nii,t,x", "c.nii,u,y"),
        ),
    ),
    "folds of one subject": (
        lambda: (save_case(), save_manifest("file,subject,fold", "a.nii,s,1", "b.nii,s,2")),
        Remedy(
            "distinguish them",
            lambda: save_manifest("file,subject,fold", "a.nii,s,1", "b.nii,t,2"),
        ),
    ),
    "unmatched pattern": (
        lambda: (save_case(), "--subject '(z)'"),
        Remedy("Correct the pattern", r"--subject '(\w)\.nii'"),
    ),
    "complex": (
        lambda: save_case(IMAGE.astype(np.complex64)),
        Remedy("Save it as real numbers", save_case),
    ),
    "huge label": (
        lambda: save_case(mask=MASK.astype(np.uint32) << 31),
        Remedy("Number the classes from 1", save_case),
    ),
    "Analyze header alone": (
        lambda: (save_volumes(ROOT, ".hdr"), (ROOT / "images/a.img").rename("a.img")),
        Remedy("Copy both files", lambda: Path("a.img").rename(ROOT / "images/a.img")),
    ),
    "existing store": (lambda: (save_case(), Path("s.h5").touch()), Remedy("--overwrite")),
    "contours of several series": (
        lambda: save_contours(series_count=2),
        Remedy("--images REGEX", "--images series1"),
        Remedy("subject and series", lambda: save_manifest("subject,series", "SC-01,series1")),
    ),
    "contour without a slice": (
        lambda: save_contours(instances=(1, 9)),
        Remedy("remove the contour", (CONTOURS / "IM-0001-0009-icontour-manual.txt").unlink),
    ),
}
ROWS = [
    pytest.param(save_files, remedy, id=f"{name}: {remedy.printed}")
    for name, (save_files, *remedies) in ERRORS.items()
    for remedy in remedies
]


@cache
def get_command():
    return typer.main.get_command(app)


def run_import(arguments):
    """`arguments` are split as by a shell, in which # starts a comment."""
    words = shlex.split(f"import {ROOT} s.h5 {arguments}", comments=True)
    get_command().main(words, standalone_mode=False)


def get_arguments(result):
    """The arguments among what a function of the table returns."""
    results = result if isinstance(result, tuple) else [result]
    return " ".join(each for each in results if isinstance(each, str))


@pytest.mark.parametrize(("save_files", "remedy"), ROWS)
def test_the_remedy_makes_the_import_succeed(tmp_path, monkeypatch, save_files, remedy):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(image_loader, "MAX_VALUES", 10**6)
    arguments = get_arguments(save_files())
    with pytest.raises(DataError) as error:
        run_import(arguments)
    match = re.search(remedy.printed, str(error.value))
    assert match, str(error.value)
    added = get_arguments(remedy.action()) if callable(remedy.action) else remedy.action or match[0]
    run_import(f"{arguments} {added}")
    with Store("s.h5") as store:
        assert any(case.foreground_pixels for case in store.catalog.cases)
