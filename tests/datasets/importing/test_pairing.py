"""Names, path patterns and manifests give the same pairs, and never a wrong one."""

import csv
import itertools
import random
import shutil

import numpy as np
import pytest
from layouts import check_pairs, find_draft, list_option_values, save_layout, save_pair
from scans import get_import_error, import_and_open, list_cases, save_array_file, save_scan
from threshold_models import write_threshold_model

from normsweep import evaluate, import_store
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.listing import SourceRoot, list_files
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.pairing import classify_scans
from normsweep.datasets.importing.path_pattern import PathPattern
from normsweep.datasets.importing.predicted_files import list_slice_sources
from normsweep.datasets.importing.unlabelled_images import find_images, read_case
from normsweep.datasets.importing.unpaired_labels import detect_masks
from normsweep.datasets.readers.raster import RasterScan
from normsweep.utils.errors import DataError

STRUCTURES = "{s}/segmentations/liver.nii + {s}/segmentations/spleen.nii"
SEQUENCES = "{s}/{s}_flair.nii + {s}/{s}_t1.nii + {s}/{s}_t1ce.nii"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def write_manifest(root, text):
    (path := root.parent / "pairs.csv").write_text(text)
    return path


@pytest.mark.parametrize(
    ("images", "masks", "options"),
    [
        ("{s}_DE.nii", "{s}_DE_manual.nii", {"subject": "p."}),
        ("images/{s}.nii", "labels/{s}_liver.nii", {}),
        ("scans/{s}.nii", "drawn/{s}.nii", {}),
        ("{s}_t1.nii", "{s}_seg.nii", {"subject": "p."}),
        ("{s}/ct.nii", "{s}/liver.nii", {}),
        ("c0t2lge/{s}.nii", "c0gt/{s}_manual.nii", {}),
        ("lge/{s}.nii", "drawn/{s}_manual.nii", {}),
        ("left/train/{s}/{z}_a.png", "fine/train/{s}/{z}_b.png", {"masks": "fine"}),
        ("{s}/ct.nii", "{s}/segmentations/liver.nii", {}),
        ("{s}/3 Ax T2.nii", "{s}/Segmentation-Segment_1-label.nii", {}),
        ("{s}/T2w.nii", "{s}/T2w_label-SC_seg.nii", {}),
        ("images/{s}/ct.nii", "labels/{s}/liver.nii", {}),
        ("{s}/dicom/", "{s}/liver_seg.nii", {}),
        ("{s}/frames/{z}.png", "{s}/drawn/{z}.png", {"masks": "drawn"}),
        ("{s}/study/ct.nii", "{s}/roi/liver.nii", {"masks": "roi"}),
        ("a/img_{s}.nii", "b/lab_{s}.nii", {"masks": "b", "subject": r"p\d"}),
        ("{s}/ct.nii", "{s}/liver.nii", {"masks": "liver.nii"}),
        ("{s}/a{z}.png", "{s}/b{z}.png", {"images": "{subject}/a*", "masks": "{subject}/b*"}),
        (
            "{s}-{z}.png",
            "x/00{z}.{s}.png",
            {"images": "{subject}-{slice}.png", "masks": "x/{slice}.{subject}.png"},
        ),
        ("seg/{s}.nii", "{s}.npy.nii", {"images": "seg/{subject}", "masks": "{subject}.npy.nii"}),
        ("{s}/ct/", "{s}/drawn/", {"images": "{subject}/ct", "masks": "{subject}/drawn"}),
    ],
)
def test_masks_that_are_not_named_as_their_images(root, images, masks, options):
    check_pairs(
        import_and_open(
            save_layout(root, images, masks, slices="1 2" if "{z}" in images else "0"), **options
        )
    )


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("p1/frame01.nii", "p1/frame02_gt.nii"),
        ("p1/ED.nii", "p1/ES_gt.nii"),
        ("p1/eye_left.nii", "p1/eye_right_mask.nii"),
        ("p1/ct.nii", "p2/liver_seg.nii"),
        ("p1.nii", "p10_seg.nii"),
        ("case1.nii", "case1_2_mask.nii"),
        ("images/001.nii", "masks/002.nii"),
        ("t1/a.nii + t1/b.nii", "t2_masks/a.nii + t2_masks/b.nii"),
        ("train/a.nii + train/b.nii", "val_masks/a.nii + val_masks/b.nii"),
        ("ann.nii + bob.nii", "eve_seg.nii"),
        ("images/cat_1.nii + images/cat_2.nii", "masks/dog_1.nii + masks/dog_2.nii"),
        ("p1.nii + p2_post.nii", "p1_post_seg.nii + p2_post_seg.nii"),
        ("p1/ct.nii + p1/pet.nii", "p1/liver_seg.nii"),
        ("p1/ct.nii", "p1/rater1.nii + p1/rater2.nii"),
    ],
)
def test_doubtful_pairs_are_rejected_with_a_draft(root, images, masks):
    save_pair(root, images, masks, 0)
    draft = find_draft(get_import_error(root, subject="(.)")).read_text()
    assert all(path in draft for path in f"{images} + {masks}".split(" + "))


def test_all_routes_give_one_store_of_channels_and_classes(root):
    save_layout(root, SEQUENCES, STRUCTURES, are_classes=True)
    images = "{subject}/{subject}_{channel}.nii"
    store = import_and_open(root, images=images, masks="{subject}/segmentations/{label}.nii")
    check_pairs(store, channels=3)
    assert store.catalog.class_names == {1: "liver", 2: "spleen"}
    assert store.catalog.reading.channel_names == ("flair", "t1", "t1ce")
    assert list_slice_sources(store.catalog.cases[0], store.catalog) == ["p1/p1_flair.nii"]

    def format_rows(row):
        return "".join(f"{row.format(s=s)}\n" for s in ("p1", "p2"))

    wide = format_rows(f"{SEQUENCES} + {STRUCTURES}".replace(" + ", ","))
    long = "".join(
        format_rows(f"{{s}}_{channel}.nii,{channel},{{s}}/segmentations/{label}.nii,{label},{{s}}")
        for channel in ("flair", "t1", "t1ce")
        for label in ("liver", "spleen")
    )
    for text in [
        f"image_flair,image_t1,image_t1ce,mask_liver,mask_spleen\n{wide}",
        f"Image,Image,Image,Liver mask,Spleen mask\n{wide}",
        f"image,channel,mask,label,subject\n{long}",
    ]:
        assert import_and_open(root, manifest=write_manifest(root, text)).hash == store.hash
    assert import_and_open(root, images=images, masks="segmentations").hash == store.hash


def test_generated_layouts_pair_alike_by_pattern_and_manifest(tmp_path):
    rng = random.Random(0)
    for index in range(4):
        root, templates = tmp_path / f"data{index}", []
        for word, field in (("a", "{channel}"), ("b", "{label}")):
            parts = rng.sample([word * 3, "{subject}", field], 3)
            templates.append(
                "{}{}{}{}{}.nii".format(
                    parts[0], rng.choice("/-"), parts[1], rng.choice("/-"), parts[2]
                )
            )
        images, masks = (
            " + ".join(text.format(subject="{s}", channel=n, label=n) for n in names)
            for text, names in zip(
                templates, (["t1", "t2"], ["left_lung", "right_lung"]), strict=True
            )
        )
        save_layout(root, images, masks, "la_1 la_10", are_classes=True)
        rows = "".join(f"{s},{images},{masks}\n".format(s=s) for s in ("la_1", "la_10"))
        text = f"subject,image,image,mask_a,mask_b\n{rows}".replace(" + ", ",")
        for options in (
            {"images": templates[0], "masks": templates[1]},
            {"manifest": write_manifest(root, text)},
        ):
            check_pairs(import_and_open(root, **options), "la_1 la_10", 2)


@pytest.mark.parametrize("images", [None, "{subject}.nii"])
def test_a_label_may_contain_the_separator(root, images):
    masks = "m/{s}_left_kidney.nii + m/{s}_right_kidney.nii"
    save_layout(root, "{s}.nii", masks, "la_001 la_002", are_classes=True)
    store = import_and_open(root, images=images, masks="m/{subject}_{label}.nii")
    check_pairs(store, "la_001 la_002")
    assert store.catalog.class_names == {1: "left_kidney", 2: "right_kidney"}


def test_overlapping_classes_need_a_priority(root):
    save_layout(root, "{s}/ct.nii", STRUCTURES, are_classes=True)
    shutil.copy(root / "p1/segmentations/liver.nii", root / "p1/segmentations/spleen.nii")
    assert str(3 * 4 * 8) in get_import_error(root, masks="segmentations")
    store = import_and_open(root, masks="segmentations", priority="spleen")
    assert np.unique(store.truth(store.catalog.cases[0])).tolist() == [0, 2]


def test_patterns_may_start_outside_source_and_are_recorded_relative(root):
    save_layout(root, "scans/{s}.nii", "drawn/{s}-liver.nii")
    patterns = {
        "images": f"{root}/scans/{{subject}}.nii",
        "masks": root / "drawn/{subject}-{label}",
    }
    store = import_and_open(root / "scans", **patterns)
    check_pairs(store)
    recorded = store.catalog.provenance.options
    assert recorded == {"images": "{subject}.nii", "masks": "../drawn/{subject}-{label}"}
    assert import_and_open(root / "scans", **recorded).hash == store.hash


def test_patterns_match_below_splits_and_in_archives(root):
    save_layout(root, "{s}/ct.nii", "{s}/liver.nii", "train/p1 test/p2")
    archive = root.parent / shutil.make_archive(root, "zip", root.parent, root.name)
    store = import_and_open(archive, images="{subject}/ct.nii", masks="{subject}/liver.nii")
    check_pairs(store)
    assert store.catalog.holdout_subjects == ["p2"]


def test_a_pattern_does_not_take_a_visit_for_a_subject(root):
    save_layout(root, "{s}/v{z}/ct.nii", "{s}/v{z}/seg.nii", slices="1 2")
    message = get_import_error(root, images="{subject}/ct.nii")
    assert list_option_values(message, "--images")[-1] == "**/{subject}/ct.nii"
    check_pairs(import_and_open(root, images="**/{subject}/ct.nii", subject="p."))
    store = import_and_open(root, images="{subject}/{case}/ct.nii")
    check_pairs(store)
    assert [case.id for case in store.catalog.cases] == ["p1/v1", "p1/v2", "p2/v1", "p2/v2"]


def test_an_ambiguous_subject_field_is_rejected(root):
    save_layout(root, "{s}_{z}_05.nii", "{s}_{z}_05_seg.nii", slices="2021 2022")
    message = get_import_error(root, images="{subject}_{case}.nii")
    assert "p1 or p1_2021" in message and "{subject:*_*}" in message and "{case:*_*}" in message
    check_pairs(import_and_open(root, images="{subject}_{case:*_*}.nii"))
    assert len(import_and_open(root, images="{subject:*_*}_{case}.nii").catalog.subject_ids) == 4


@pytest.mark.parametrize(("images", "channels"), [("t1c", 1), ("{subject}/*-{channel}.nii", 2)])
def test_brats_time_points_are_one_subject(root, images, channels):
    ids = "BraTS-GLI-00000-000 BraTS-GLI-00000-001 BraTS-GLI-00002-000"
    save_layout(root, "{s}/{s}-t1c.nii + {s}/{s}-t2f.nii", "{s}/{s}-seg.nii", ids)
    store = import_and_open(root, images=images)
    check_pairs(store, "BraTS-GLI-00000 BraTS-GLI-00002", channels)
    assert len(store.catalog.cases) == 3


def test_a_missing_channel_and_its_remedies(root):
    save_layout(root, SEQUENCES, "{s}/{s}_seg.nii")
    (root / "p2/p2_t1ce.nii").unlink()
    message = get_import_error(root, images="{subject}/*_{channel}.nii")
    assert "p2_flair.nii: flair, t1" in message and "{channel:flair|t1}" in message
    check_pairs(import_and_open(root, images="{subject}/*_{channel:flair|t1}.nii"), channels=2)
    check_pairs(import_and_open(root, images="{subject}/*_{channel}.nii", exclude="p2"), "p1", 3)


def test_other_labels_do_not_become_a_channel(root):
    save_layout(root, "{s}/t1.nii + {s}/t2.nii", "{s}/ann.nii + {s}/bob.nii")
    assert "{channel:t1|t2}" in get_import_error(root, images="*/{channel}.nii", masks="ann.nii")
    assert (
        import_and_open(root, images="*/{channel:t1|t2}.nii", masks="ann.nii").catalog.channels == 2
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"images": "{subjet}.nii"}, "got {subjet}"),
        ({"images": "{label}.nii"}, "got {label}"),
        ({"masks": "{channel}.nii"}, "got {channel}"),
        ({"images": "{channel:a|A}.nii"}, "distinct channel names"),
        ({"masks": "{subject}/spleen.nii"}, "matches no file. The paths are p1/ct.nii"),
        ({"masks": "drawn"}, "no such file or directory"),
    ],
)
def test_invalid_patterns(root, options, expected):
    assert expected in get_import_error(save_layout(root, "{s}/ct.nii", "{s}/seg.nii"), **options)


@pytest.mark.parametrize("text", ["a+b (1)", "[x]", "a.b", "$^"])
def test_other_characters_of_a_pattern_are_literal(text):
    pattern = PathPattern(f"{text}/{{subject}}.nii")
    assert pattern.search(f"{text}/p1.nii").fields == {"subject": "p1"}
    assert pattern.search("axb/p1.nii") is None


def test_a_second_lesion_is_merged_by_each_remedy(root):
    save_layout(root, "benign/b ({s}).png", "benign/b ({s})_mask.png", "1 2 3")
    save_pair(root, "benign/b (2).png", "benign/b (2)_mask.png + benign/b (2)_mask_1.png", 1)
    message = get_import_error(root, subject=r"\d")
    assert "several masks" in message
    for options in (
        {"manifest": find_draft(message)},
        {"masks": list_option_values(message, "--masks")[-1]},
    ):
        store = import_and_open(root, subject=r"\d", **options)
        check_pairs(store, "1 2 3")
        assert [case.foreground_pixels for case in store.catalog.cases] == [32, 64, 32]


def test_several_masks_are_chosen_or_become_classes(root):
    save_layout(root, "{s}/a.png", "{s}/a_rater1.png + {s}/a_rater2.png", are_classes=True)
    message = get_import_error(root)
    first, classes, merged = list_option_values(message, "--masks")
    for options in ({"manifest": find_draft(message)}, {"masks": classes}):
        check_pairs(store := import_and_open(root, **options))
        assert store.catalog.class_names == {1: "rater1", 2: "rater2"}
    for masks, pixel_count in ((first, 32), (merged, 64)):
        catalog = import_and_open(root, masks=masks).catalog
        assert (catalog.labels, catalog.cases[0].foreground_pixels) == ((0, 255), pixel_count)


def test_several_images_are_chosen_or_become_channels(root):
    message = get_import_error(save_layout(root, "{s}/ct.nii + {s}/pet.nii", "{s}/liver_seg.nii"))
    assert "fit several images" in message
    for images, channels in zip(list_option_values(message, "--images"), (1, 2), strict=True):
        check_pairs(import_and_open(root, images=images), channels=channels)
    check_pairs(import_and_open(root, manifest=find_draft(message)), channels=2)


@pytest.mark.parametrize(
    "labels",
    ["1st_manual/{s}_manual1.gif", "manual1/{s}_training.png", "images/{s}_training_1stHO.png"],
)
def test_labels_beside_field_of_view_masks(root, labels):
    save_layout(root, "images/{s}_training.png", labels, "21 22 23")
    for number in (21, 22, 23):
        save_scan(
            root / f"mask/{number}_training_mask.png",
            np.pad(np.ones((16, 16), np.uint8), [(4,), (8,)]),
        )
    true, other = list_option_values(get_import_error(root, subject=r"\d+"), "--masks")
    check_pairs(import_and_open(root, subject=r"\d+", masks=true), "21 22 23")
    assert (
        import_and_open(root, subject=r"\d+", masks=other).catalog.cases[0].foreground_pixels == 256
    )


def test_pairs_by_a_shared_number_need_confirmation(root):
    save_layout(root, "images/{s}_training.png", "labels/{s}_manual1.png", "21 22")
    message = get_import_error(root, subject=r"\d+")
    check_pairs(import_and_open(root, manifest=find_draft(message)), "21 22")
    assert list_option_values(message, "--masks") == ["labels"]
    check_pairs(import_and_open(root / "images", masks=root / "labels", subject=r"\d+"), "21 22")


def test_inferred_pairs_are_reported(root):
    result = import_store(save_layout(root, "{s}/ct.nii", "{s}/liver.nii"), root.parent / "s.h5")
    notes = " ".join(result.notes)
    assert "taken for masks: p1/liver.nii" in notes and "p1/liver.nii with p1/ct.nii" in notes


def test_a_draft_for_subjects_is_filled_in_and_never_replaced(root):
    save_layout(root, "={s}_{z}.nii", "={s}_{z}_seg.nii", "ann bob", "wet dry")
    draft = find_draft(get_import_error(root))
    assert find_draft(get_import_error(root)) == draft
    assert "subjects are ambiguous" in get_import_error(root, manifest=draft)
    header, *rows = csv.reader(draft.read_text("utf-8-sig").splitlines())
    assert header[:3] == ["image", "mask", "subject"] and rows[0][0] == "./=ann_dry.nii"
    lines = [",".join(header), *(f"{image},{mask},{image[3:6]}" for image, mask, *_ in rows)]
    draft.write_text("\n".join(lines).removesuffix("bob"))
    assert "line 5: ./=bob_wet.nii" in get_import_error(root, manifest=draft)
    draft.write_text("\n".join(lines))
    assert find_draft(get_import_error(root)) != draft
    check_pairs(import_and_open(root, manifest=draft), "ann bob")


def test_a_draft_holds_no_dicom_id_and_keeps_the_manifests_folds(root):
    save_layout(root, "{s}/dicom/", "{s}/a_seg.nii + {s}/b_seg.nii", are_classes=True)
    folds = write_manifest(root, "subject,fold\np1,2\np2,1\n")
    draft = find_draft(get_import_error(root, manifest=folds))
    assert ",p1," not in draft.read_text()
    check_pairs(store := import_and_open(root, manifest=draft))
    assert [case.fold for case in store.catalog.cases] == [2, 1]


@pytest.mark.parametrize(
    "text",
    [
        "image,mask\nimages/a.nii,labels/b.nii\nimages/b.nii,labels/a.nii\nimages/c.nii,\n",
        "image;label\na.nii;b.nii\nb.nii;a.nii\n",
        "Image path,Mask file,mask_area\ndata/images/a.nii,data/labels/b.nii,1.5\nb.nii,a,2\n",
        "file,seg\nD:\\x\\images\\A.nii,D:\\x\\labels\\b.nii\n./images/b.nii,ROOT/labels/a.nii\n",
    ],
)
def test_a_manifest_overrides_the_names(root, text):
    for seed, (image, mask) in enumerate(["ab", "ba", "cc"]):
        save_pair(root, f"images/{image}.nii", f"labels/{mask}.nii", seed)
    manifest = write_manifest(root, text.replace("ROOT", str(root)))
    check_pairs(import_and_open(root, manifest=manifest), "a b")


def test_a_manifest_names_series_arrays_and_masks_outside_source(root):
    save_pair(root, "scans/x/", "drawn/y.nii", 0)
    save_pair(root, "scans/z.npy", "drawn/w.npy", 1)
    for row in ("x,../drawn/y.nii", "x/2.dcm,data/drawn/y.nii", "z.npy,../drawn/w.npy"):
        manifest = write_manifest(root, f"image,mask,subject\n{row},p1\n")
        check_pairs(
            import_and_open(root / "scans", manifest=manifest, axis=0 if "npy" in row else None),
            "p1",
        )


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("p1/ct.nii,p3/seg.nii,,", "name no scan in SOURCE"),
        ("ct.nii,p1/seg.nii,,", "ct.nii: p1/ct.nii, p2/ct.nii"),
        (",p1/seg.nii,,", "have no image"),
        ("p1/ct.nii,p1/ct.nii,,", "both image and mask"),
        ("p1/ct.nii,p1/seg.nii,,\np2/ct.nii,p1/seg.nii,,", "have the same mask"),
        ("p1/ct.nii,p1/seg.nii,a,\np1/ct.nii,p2/seg.nii,b,", "disagree"),
        ("p1/ct.nii,p1/seg.nii,a,t1\np2/ct.nii,p2/seg.nii,b,t2", "each of the channels t1, t2"),
    ],
)
def test_invalid_manifest_rows(root, rows, expected):
    save_layout(root, "{s}/ct.nii", "{s}/seg.nii")
    manifest = write_manifest(root, f"image,mask,subject,channel\n{rows}\n")
    assert expected in get_import_error(root, manifest=manifest)


@pytest.mark.parametrize("slices", ["slices/{s}_slice_{z}.h5", "volumes/{s}_{z}.h5", "{s}/{z}.npz"])
def test_a_source_with_volumes_and_their_slices(root, slices):
    for seed, name in enumerate(["patient001_frame01", "patient002_frame01"]):
        image = np.random.default_rng(seed).integers(0, 99, (2, 12, 12))
        mask = np.pad(np.ones((2, 4, 4), np.uint8), [(0,), (4,), (4,)])
        save_array_file(root / f"volumes/{name}.h5", image=image, label=mask)
        for z in range(2):
            save_array_file(root / slices.format(s=name, z=z), image=image[z], label=mask[z])
    message = get_import_error(root)
    assert "\n" not in message
    for regex, is_volume in zip(
        list_option_values(message, "--images"), (True, False), strict=True
    ):
        store = import_and_open(root, images=regex)
        assert [case[1:] for case in list_cases(store)] == [("patient001", 2), ("patient002", 2)]
        assert store.catalog.cases[0].volume == is_volume


def test_new_images_are_joined_in_the_stores_channel_order(root):
    save_layout(root, "scans/{s}/t2.nii + scans/{s}/t1.nii", "scans/{s}/seg.nii")
    reading = import_and_open(root, images="scans/{subject}/{channel:t2|t1}.nii").catalog.reading
    new = save_layout(root.parent / "new", "{s}/t2.nii + {s}/t1.nii + {s}/adc.nii", "", "p8 p9")

    def list_differences(source, manifest=None, **changes):
        settings, diagnostics = reading.model_copy(update=changes), ImportDiagnostics()
        with find_images(source, settings, 2, diagnostics, manifest=manifest) as cases:
            return [np.unique(np.diff(read_case(case, 2), axis=1)).item() for case in cases]

    assert list_differences(new) == list_differences(new, images="*/{channel}.nii") == [1, 1]
    assert list_differences(new / "p9") == [1]
    with pytest.raises(DataError, match="columns image_t2, image_t1"):
        list_differences(new, images=None)
    manifest = write_manifest(root, "image_t1,image_t2\np8/t1.nii,p8/t2.nii\n")
    assert list_differences(new, manifest, images=None) == [1]


def test_evaluate_rejects_another_channel_order(root):
    save_layout(root, "{s}/t1.nii + {s}/t2.nii", "{s}/seg.nii")
    reading = {"channel_names": ["t2", "t1"]}
    model = write_threshold_model(
        root.parent / "model", channels=2, reading=reading, labels=[0, 255]
    )
    with pytest.raises(DataError, match=r"order \(t1, t2\).*{channel:t2\|t1} in --images"):
        evaluate(model, import_and_open(root, images="{subject}/{channel}.nii").path)
    store = import_and_open(root, images="{subject}/{channel:t2|t1}.nii")
    assert len(evaluate(model, store.path, cpus=1, quiet=True))


@pytest.mark.parametrize(("column", "channels"), [("channel", 2), ("case", 1)])
def test_images_that_share_a_mask_are_channels_or_cases(root, column, channels):
    save_pair(root, "a.nii + b.nii", "m.nii", 0)
    text = "image,mask,subject,{}\na.nii,m.nii,p1,x\nb.nii,m.nii,p1,y\n"
    assert column in get_import_error(root, manifest=write_manifest(root, text.format("note")))
    store = import_and_open(root, manifest=write_manifest(root, text.format(column)))
    check_pairs(store, "p1", channels)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("CXR/{s}_b.png", "Manual/{s}/lung/{s}_a.png"),
        ("{s}/{s}_Dermoscopic/{s}.png", "{s}/{s}_lesion/{s}_lesion.png"),
        ("train25/a_{s}_C0.nii", "train25_gd/a_{s}_gd.nii"),
        ("1. Original Images/a_{s}.png", "2. All Groundtruths/1. Exudates/a_{s}_EX.png"),
        ("{s}/anon/i00{z},0000b.png", "{s}/Ground/liver_GT_0{z}.png"),
    ],
)
def test_paths_that_share_only_their_ids(root, images, masks):
    save_layout(root, images, masks, slices="1 2" if "{z}" in images else "0")
    (option,) = list_option_values(get_import_error(root, subject=r"p\d"), "--masks")
    check_pairs(import_and_open(root, subject=r"p\d", masks=option))


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("a/p1/1.png + a/p2/1.png", "b/x/p1/1_gd.png + b/x/p9/1_gd.png"),
        (
            "a/ann/1.png + a/bob/1.png + a/joe/1.png",
            "b/x/ann/1.png + b/x/bob/1.png + b/x/eve/1.png",
        ),
        ("a/1_2.png + a/1_1.png", "b/x/2_1_gd.png + b/x/1_1_gd.png"),
        ("p1/t1.nii + p1/t2.nii", "p1/b/rater1.nii + p1/b/rater2.nii"),
        ("p1.png + p11.png + p12.png", "b/p1_mask1.png + b/p1_mask2.png"),
    ],
)
def test_a_number_in_another_role_makes_no_pair(root, images, masks):
    save_pair(root, images, masks, 0)
    assert find_draft(get_import_error(root, masks="b", subject="(.*)"))


@pytest.mark.parametrize(
    "names",
    ["kidney_left kidney_right", "liver vertebrae_T1", "19cd4e1ab3cee893 29cd4e1ab3cee893"],
)
def test_structure_names_do_not_conflict_with_their_image(root, names):
    masks = " + ".join(f"{{s}}/masks/{name}.nii" for name in names.split())
    save_layout(root, "{s}/3 ct.nii", masks)
    check_pairs(import_and_open(root, masks="*/masks/*.nii"))


def test_instances_are_not_offered_as_classes(root):
    save_layout(root, "{s}/images/{s}.png", "{s}/masks/a{s}x.png + {s}/masks/b{s}x.png")
    assert "{label}" not in get_import_error(root)


def test_masks_that_are_not_chosen_do_not_become_images(root):
    save_layout(root, "{s}/scan_data/a.nii", "{s}/rois/stem.nii + {s}/rois/cord.nii")
    result = import_store(root, root.parent / "s.h5", masks="*/rois/stem.nii")
    assert result.catalog.cases[0].sources == ("p1/scan_data/a.nii",)


@pytest.mark.parametrize("image", ["ct", "{s}"])
def test_a_label_pattern_that_also_matches_the_image(root, image):
    save_layout(root, f"{{s}}/{image}.nii", "{s}/liver.nii + {s}/spleen.nii", are_classes=True)
    images = f"{{subject}}/{image.format(s='{subject}')}.nii"
    check_pairs(import_and_open(root, images=images, masks="{subject}/{label}.nii"))
    _, classes = list_option_values(get_import_error(root), "--masks")
    check_pairs(import_and_open(root, masks=classes))


def test_a_missing_class_file_is_counted(root):
    save_layout(root, "{s}/ct.nii", STRUCTURES, "p1 p2 p3")
    (root / "p2/segmentations/spleen.nii").unlink()
    notes = " ".join(import_store(root, root.parent / "s.h5", masks="segmentations").notes)
    assert "1 of 3 images" in notes and "background: spleen (1), in p2/ct.nii" in notes


@pytest.mark.parametrize("image", ["orig/3DT1", "orig/FLAIR"])
def test_labels_in_a_directory_above_a_face_mask_are_not_skipped(root, image):
    save_layout(root, f"{{s}}/pre/FLAIR.nii + {{s}}/{image}.nii", "{s}/wmh.nii", "a/p1 b/p2")
    for subject in ("a/p1", "b/p2"):
        save_pair(root, "", f"{subject}/orig/3DT1_mask.nii", 9)
    assert "wmh.nii" in get_import_error(root, subject="p.")
    check_pairs(import_and_open(root, subject=r"p\d", images="*/*/pre/FLAIR.nii"))


def test_detecting_masks_reads_few_files(root, monkeypatch):
    ids = " ".join(map("".join, itertools.product("abcdef", "abcdef")))
    diagnostics = ImportDiagnostics()
    save_layout(root, "{s}x.png", "{s}x_drawn.png", ids)
    inventory = classify_scans(
        list_files(SourceRoot(root), diagnostics), ImportOptions(), diagnostics
    )
    loaded, load = [], RasterScan.load_pixels
    monkeypatch.setattr(RasterScan, "load_pixels", lambda scan: loaded.append(scan) or load(scan))
    detect_masks(inventory, diagnostics)
    assert (len(inventory.masks), len(loaded)) == (36, 2)


def test_prediction_skips_masks_that_have_no_mask_word(root):
    reading = import_and_open(save_layout(root, "{s}/ct.nii", "{s}/liver.nii")).catalog.reading
    save_scan(root / "p3/blank.nii", np.zeros((3, 24, 32), np.uint8))
    with find_images(root, reading, 2, ImportDiagnostics()) as cases:
        names = [case.pairs[0].image.name for case in cases]
    assert names == ["p1/ct.nii", "p2/ct.nii", "p3/blank.nii"]


def test_a_subject_field_that_takes_each_file_is_reported(root):
    save_layout(root, "{s}_{z}.nii", "{s}_{z}_seg.nii", slices="OD OS")
    result = import_store(root, root.parent / "s.h5", images="{subject}.nii")
    assert "Each file is taken for one person" in " ".join(result.notes)
