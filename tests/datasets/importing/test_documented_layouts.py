"""Each command in the table of docs/data.md imports the layout that it stands for."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pytest
from dicom_files import create_grid, save_ct, save_rtstruct, save_seg
from layouts import check_pairs, create_labels, save_layout
from scans import save_array_file, save_scan, save_series
from typer.testing import CliRunner

from normsweep.cli import app
from normsweep.datasets import Store

PAGE = Path(__file__).parents[3] / "docs" / "data.md"
COMMANDS = re.findall(r"^\|.*\| `normsweep (import .*)` \|$", PAGE.read_text(), re.M)
BRATS_IDS = "BraTS-GLI-00000-000 BraTS-GLI-00000-001 BraTS-GLI-00002-000"
BLOCK = [[2, 5], [9, 5], [9, 8], [2, 8]]  # the corner pixels of create_labels(0, 1)


def create_image(seed, class_count=1):
    labels = create_labels(0, class_count)
    return np.random.default_rng(seed).integers(0, 40, labels.shape, np.uint8) + 60 * labels, labels


def save_each(save_subject):
    """From a function of a subject's directory, image and labels."""
    return lambda root: [save_subject(root / f"p{n}", *create_image(n)) for n in (1, 2)]


def save_tumor(directory, image, labels):
    tumor = labels * (np.arange(32) < 5).astype(np.uint8)
    save_scan(directory / "ct.nii", image + 60 * tumor)
    save_scan(directory / "segmentations/liver.nii", labels)
    save_scan(directory / "segmentations/tumor.nii", tumor)


def save_cine(directory, image, labels):
    directory.mkdir(parents=True)
    for name, frames in {"sa": [image + 1, image], "sa_gt": [0 * labels, labels]}.items():
        volume = nibabel.Nifti1Image(np.stack(frames * 3).T, np.eye(4))
        volume.to_filename(directory / f"{directory.name}_{name}.nii.gz")


def save_export(directory, image, labels):
    series = save_ct(directory / "ct", create_grid(image), patient=f"id-{directory.name}")
    if directory.name == "p1":
        save_rtstruct(directory / "RS.dcm", series, {"liver": labels})
    else:
        save_seg(directory / "seg.dcm", series, series.place_array(labels), {1: "liver"})


def save_contours(directory, image, _):
    save_series(directory / "CINESAX_300", image[:1], ["IM-0003-0020.dcm"], [20])
    (contours := directory.parent / "contours" / directory.name / "contours-manual").mkdir(
        parents=True
    )
    (contours / "IM-0001-0020-icontour-manual.txt").write_text(
        "2.5 5.5\n10.5 5.5\n10.5 9.5\n2.5 9.5"
    )


def save_labelme(directory, image, _):
    save_scan(directory / "0.png", image[0])
    shape = {"label": "cell", "points": BLOCK, "shape_type": "polygon"}
    fields = {"shapes": [shape], "imagePath": "0.png", "imageHeight": 24, "imageWidth": 32}
    (directory / "0.json").write_text(json.dumps(fields))


def save_coco(root):
    fields = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "cell"}]}
    for n in (1, 2):
        save_scan(root / f"images/p{n}.png", create_image(n)[0][0])
        fields["images"].append({"id": n, "file_name": f"p{n}.png", "height": 24, "width": 32})
        polygon = [[2, 5, 10, 5, 10, 9, 2, 9]]
        fields["annotations"].append(
            {"id": n, "image_id": n, "category_id": 1, "segmentation": polygon}
        )
    (root / "instances.json").write_text(json.dumps(fields))


def save_unsorted(root):
    save_layout(root, "{s}.nii", "x{s}x.nii", "7 8")
    Path("pairs.csv").write_text("image,mask,subject\n7.nii,x7x.nii,p1\n8.nii,x8x.nii,p2\n")


def save_archive(path):
    root = save_layout(path.with_suffix(""), "imagesTr/{s}.nii.gz", "labelsTr/{s}.nii.gz")
    shutil.make_archive(root, "tar", root.parent, root.name)


def use_layout(images, masks, **options):
    return partial(save_layout, images=images, masks=masks, **options)


# By the first component of SOURCE: the function that writes it, and its subjects if not p1 and p2.
LAYOUTS = {
    "scans": [use_layout("images/{s}.nii.gz", "labels/{s}.nii.gz")],
    "slices": [use_layout("images/{s}/{z}.png", "masks/{s}/{z}.png", slices="0 1")],
    "sunnybrook-png": [
        use_layout("images/{s}-IM-1.png", "i_labels/{s}-IM-1.png", ids="SC-N-02 SC-N-03"),
        "SC-N-02 SC-N-03",
    ],
    "lge": [use_layout("{s}_DE.nii.gz", "{s}_DE_manual.nii.gz", ids="s1 s2"), "s1_DE s2_DE"],
    "clinic": [use_layout("{s}/ct.nii.gz", "{s}/liver.nii.gz")],
    "videos": [use_layout("{s}/frames/{z}.png", "{s}/drawn/{z}.png", slices="0 1")],
    "totalseg": [
        use_layout(
            "{s}/ct.nii.gz",
            "{s}/segmentations/liver.nii.gz + {s}/segmentations/spleen.nii.gz",
            are_classes=True,
        )
    ],
    "tumors": [save_each(save_tumor)],
    "brats": [
        use_layout("{s}/{s}-t1c.nii.gz + {s}/{s}-t2f.nii.gz", "{s}/{s}-seg.nii.gz", ids=BRATS_IDS),
        "BraTS-GLI-00000 BraTS-GLI-00002",
    ],
    "busi": [use_layout("benign/{s}.png", "benign/{s}_mask.png + benign/{s}_mask_1.png")],
    "drive": [
        use_layout("images/{s}_training.png", "1st_manual/{s}_manual1.gif", ids="21 22"),
        "21 22",
    ],
    "unsorted": [save_unsorted],
    "Task02_Heart.tar": [save_archive],
    "Dataset002_Heart": [
        use_layout("imagesTr/{s}_0000.nii + imagesTr/{s}_0001.nii", "labelsTr/{s}.nii")
    ],
    "ACDC": [
        use_layout(
            "database/{s}/{s}_frame{z}.nii.gz",
            "database/{s}/{s}_frame{z}_gt.nii.gz",
            ids="patient001 patient002",
            slices="01 12",
        ),
        "patient001 patient002",
    ],
    "cine": [save_each(save_cine)],
    "export": [save_each(save_export)],
    "patients": [use_layout("{s}/dicom/", "{s}/mask.nii.gz")],
    "sunnybrook": [save_each(save_contours)],
    "slicer": [use_layout("{s}/ct.nrrd", "{s}/Segmentation.seg.nrrd")],
    "coco": [save_coco],
    "labelme": [save_each(save_labelme)],
    "photos": [use_layout("images/{s}.png", "masks/{s}.png")],
    "arrays": [
        save_each(
            lambda path, t2, mask: save_array_file(
                path.with_suffix(".h5"), t2=t2, rater1=mask, rater2=0 * mask
            )
        )
    ],
}


def test_the_table_has_every_layout():
    assert {re.split("[ /]", command)[1] for command in COMMANDS} == set(LAYOUTS)


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_documented_command(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    source = re.split("[ /]", command)[1]
    save_files, *subjects = LAYOUTS[source]
    save_files(tmp_path / source)
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    with Store("s.h5") as store:
        if "--size" in command:
            assert (store.catalog.subject_ids, store.catalog.canvas_shape) == (
                ["p1", "p2"],
                (256, 256),
            )
        else:
            check_pairs(
                store, *subjects, channels=2 if re.search("channel|Dataset", command) else 1
            )
