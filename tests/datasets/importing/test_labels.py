"""What a file or a data set declares about its labels decides their meaning."""

import json
import re
import shlex

import nibabel
import numpy as np
import pytest
import SimpleITK
from phantom_scans import (
    CLASS_1_PIXELS,
    CLASS_2_PIXELS,
    assert_masks_match_images,
    create_phantom,
    read_truths,
)
from PIL import Image
from scans import AFFINE, create_scan, get_import_error, import_and_open, save_scan, save_series
from scipy.ndimage import binary_dilation

from normsweep.datasets.catalog import IGNORE_INDEX

MASK = create_phantom(0, 2)[1]
VOID = binary_dilation(MASK[0] > 0, np.ones((3, 3))) & (MASK[0] == 0)
VOC_PALETTE = np.zeros((256, 3), np.uint8)
VOC_PALETTE[[1, 2, 255]] = (128, 0, 0), (0, 128, 0), (224, 224, 192)
INVERTING_LUT = np.repeat(np.arange(255, -1, -1, dtype=np.uint8)[:, None], 3, axis=1)
BORDER_OBJECT = np.pad(np.ones((20, 20), np.uint8), ((0, 20), (0, 28)))


def save_segmentation(root, index, voxels, segments):
    """`segments` holds (name, layer, value). A layer of None is Slicer's format before 4.11."""
    root.mkdir(exist_ok=True)
    image = SimpleITK.GetImageFromArray(create_phantom(index, 2)[0])
    SimpleITK.WriteImage(image, root / f"p{index}.nrrd")
    mask = SimpleITK.GetImageFromArray(voxels.astype(np.uint8), isVector=voxels.ndim == 4)
    for number, (name, layer, value) in enumerate(segments):
        mask.SetMetaData(f"Segment{number}_Name", name)
        if layer is not None:
            mask.SetMetaData(f"Segment{number}_Layer", str(layer))
            mask.SetMetaData(f"Segment{number}_LabelValue", str(value))
    SimpleITK.WriteImage(mask, root / f"p{index}.seg.nrrd")
    return root


def save_renumbered(root, value_pairs, names=("liver", "tumor")):
    for index, values in enumerate(value_pairs):
        segments = [(name, 0, value) for name, value in zip(names, values, strict=True)]
        save_segmentation(root, index, np.array([0, *values])[MASK], segments)
    return root


def parse_segment_hint(message):
    return shlex.split(re.search(r"--segment .*", message)[0])[1::2]


def save_slices(root, mask, extension=".png", **options):
    for index in (1, 2):
        save_scan(root / f"p{index}/0.png", create_phantom(index, 2)[0][0].astype(np.uint8))
        save_scan(root / f"p{index}/0_mask{extension}", mask, **options)
    return root


def apply_palette(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette.tobytes())
    return image


def test_segments_are_matched_by_name(tmp_path):
    store = import_and_open(save_renumbered(tmp_path / "data", [(1, 2), (2, 1), (1, 3)]))
    assert store.catalog.labels == (0, 1, 2)
    assert_masks_match_images(store)
    for truth in read_truths(store):
        assert np.bincount(truth.ravel())[1:].tolist() == [648, 576]


@pytest.mark.parametrize("seed", range(4))
def test_any_numbering_of_segments_gives_one_class_per_name(tmp_path, seed):
    rng = np.random.default_rng(seed)
    root = save_renumbered(tmp_path / "data", [rng.permutation(4)[:2] + 1 for _ in range(4)])
    first, *others = read_truths(import_and_open(root))
    assert sorted(np.bincount(first.ravel())[1:]) == [576, 648]
    np.testing.assert_array_equal(others, [first] * 3)


def test_consistent_segments_keep_their_values(tmp_path):
    root = save_renumbered(tmp_path / "data", [(255, 1), (255, 1)])
    assert import_and_open(root).catalog.labels == (0, 1, 255)


@pytest.mark.parametrize("layers", [(0, 1), (None, None)])
def test_segments_in_layers(tmp_path, layers):
    segments = [("liver", layers[0], 1), ("Tumor", layers[1], 1)]
    root = save_renumbered(tmp_path / "data", [(1, 2)])
    save_segmentation(root, 1, np.stack([MASK == 1, MASK == 2], axis=-1), segments)
    assert_masks_match_images(import_and_open(root))
    save_segmentation(root, 1, np.stack([MASK > 0, MASK == 2], axis=-1), segments)
    assert "Segments overlap" in get_import_error(root)
    assert import_and_open(root, segment=["tumor=0"]).catalog.labels == (0, 1)


def test_a_segment_named_background_is_no_class(tmp_path):
    root = save_renumbered(tmp_path / "data", [(1, 2)], names=("liver", "Background"))
    np.testing.assert_array_equal(read_truths(import_and_open(root)), [MASK == 1])


def test_possible_synonyms_are_an_error_that_segment_resolves(tmp_path):
    root = save_renumbered(tmp_path / "data", [(1, 2), (1, 2)])
    save_segmentation(root, 2, MASK, [("left lobe", 0, 1), ("tumor", 0, 2)])
    message = get_import_error(root)
    assert "p2.seg.nrrd: left lobe=1" in message
    assert import_and_open(root, segment=parse_segment_hint(message)).catalog.labels == (0, 1, 2, 3)
    assert_masks_match_images(import_and_open(root, segment=["liver=1", "left lobe=1"]))
    assert "They declare" in get_import_error(root, segment=["kidney=4"])


def test_synonyms_with_different_values_are_an_error(tmp_path):
    root = save_renumbered(tmp_path / "data", [(1, 2)])
    save_segmentation(root, 1, np.array([0, 2, 1])[MASK], [("liver", 0, 2), ("tumour", 0, 1)])
    assert "'tumor' and 'tumour' share no file" in get_import_error(root)
    assert_masks_match_images(import_and_open(root, segment=["liver=1", "tumor=2", "tumour=2"]))


def test_default_segment_names_do_not_renumber(tmp_path):
    root = save_renumbered(tmp_path / "data", [(1, 2), (2, 1)], ("Segment_1", "Segment_2"))
    message = get_import_error(root)
    assert "'segment_1' is a default name" in message
    assert_masks_match_images(import_and_open(root, segment=parse_segment_hint(message)))


def test_selecting_a_renumbered_segment_by_value_needs_the_values(tmp_path):
    root = save_renumbered(tmp_path / "data", [(1, 2), (2, 1)])
    store = import_and_open(
        root, label=[1], segment=parse_segment_hint(get_import_error(root, label=[1]))
    )
    np.testing.assert_array_equal(read_truths(store), [MASK == 1] * 2)


def test_masks_without_names_among_renumbered_ones(tmp_path):
    root = save_renumbered(tmp_path / "data", [(1, 2), (2, 1)])
    save_segmentation(root, 2, MASK, [])
    message = get_import_error(root)
    assert "p2.seg.nrrd declares no segment names" in message
    assert_masks_match_images(import_and_open(root, segment=parse_segment_hint(message)))


def save_arrays(root, encode_mask, axis, image_channels=3, index=0):
    for seed in (1, 2):
        image = create_phantom(seed, 2)[0][index]
        channels = np.stack([image + offset for offset in range(image_channels)], axis)
        save_scan(root / f"images/p{seed}/0.npy", channels if image_channels > 1 else image)
        save_scan(root / f"masks/p{seed}/0.npy", np.moveaxis(encode_mask(MASK[index]), -1, axis))
    return root


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("image_channels", [1, 2, 3])
@pytest.mark.parametrize(
    ("index", "table"),
    [(0, np.eye(3, dtype=np.uint8)), (0, np.eye(3) * 255), (slice(None), np.eye(3, dtype=bool))],
)
def test_one_hot_arrays(tmp_path, axis, image_channels, index, table):
    store = import_and_open(
        save_arrays(tmp_path / "data", table.__getitem__, axis, image_channels, index)
    )
    assert (store.catalog.channels, store.catalog.labels) == (image_channels, (0, 1, 2))
    assert_masks_match_images(store)
    get_counts = np.bincount(read_truths(store)[0][0].ravel())
    assert get_counts[1:].tolist() == [CLASS_1_PIXELS, CLASS_2_PIXELS]


@pytest.mark.parametrize(("axis", "name"), [(0, "first"), (-1, "last")])
@pytest.mark.parametrize("scale", [1, 255])
def test_planes_without_a_background_plane_are_ambiguous(tmp_path, axis, name, scale):
    table = np.eye(4, dtype=np.uint8)[:, 1:] * np.uint8(scale)
    root = save_arrays(tmp_path / "data", table.__getitem__, axis)
    assert (
        f"one-hot encoding) or slices. For channels, pass --channel-axis {name}"
        in get_import_error(root)
    )
    assert_masks_match_images(import_and_open(root, channel_axis=name))
    assert import_and_open(root, axis=axis % 3).catalog.cases[0].slices == 3


def test_a_grey_mask_repeated_over_the_colours_of_an_array(tmp_path):
    root = save_arrays(tmp_path / "data", lambda mask: np.dstack([mask] * 3), -1)
    assert "--channel-axis last" in get_import_error(root)
    assert_masks_match_images(import_and_open(root, channel_axis="last"))


def test_a_last_axis_of_three_is_ambiguous_for_any_dtype(tmp_path):
    image, mask = create_phantom(0, shape=(3, 40, 48))
    save_scan(tmp_path / "data/p1.npy", np.moveaxis(image, 0, -1))
    save_scan(tmp_path / "data/p1_seg.npy", np.moveaxis(mask, 0, -1))
    assert "for slices, --axis 2" in get_import_error(tmp_path / "data")
    np.testing.assert_array_equal(read_truths(import_and_open(tmp_path / "data", axis=2)), [mask])


def test_one_hot_png_and_nifti(tmp_path):
    one_hot = np.eye(3, dtype=np.uint8)[MASK]
    assert_masks_match_images(import_and_open(save_slices(tmp_path / "png", one_hot[0])))
    save_scan(tmp_path / "nifti/p1.nii", create_phantom(0, 2)[0])
    save_scan(tmp_path / "nifti/p1_seg.nii", np.moveaxis(one_hot, -1, 0))
    assert_masks_match_images(import_and_open(tmp_path / "nifti"))


def test_the_last_of_four_one_hot_planes_is_no_alpha(tmp_path):
    one_hot = np.eye(4, dtype=np.uint8)[np.array([0, 1, 3])[MASK[0]]]
    store = import_and_open(save_slices(tmp_path / "data", one_hot, ".tif", photometric="rgb"))
    assert store.catalog.labels == (0, 1, 3)
    assert_masks_match_images(store)


def test_a_one_hot_array_with_a_png_image(tmp_path):
    assert_masks_match_images(
        import_and_open(save_slices(tmp_path / "data", np.eye(3)[MASK[0]], ".npy"))
    )


@pytest.mark.parametrize("extension", [".tif", ".nii", ".nrrd"])
def test_one_hot_planes_are_not_read_as_slices(tmp_path, extension):
    save_scan(tmp_path / f"data/p1{extension}", create_phantom(0)[0][:5])
    planes = np.moveaxis(np.eye(5, dtype=np.uint8)[MASK[0]], -1, 0)
    save_scan(tmp_path / f"data/p1_seg{extension}", planes)
    message = get_import_error(tmp_path / "data")
    assert "one-hot encoded" in message and f"p1_seg{extension} has 5 planes" in message


def test_one_hot_arrays_with_unlabelled_pixels(tmp_path):
    root = save_arrays(tmp_path / "data", lambda mask: np.eye(3)[mask] * ~VOID[..., None], -1)
    assert "set in no plane" in get_import_error(root, channel_axis="last")


def test_monochrome1_does_not_invert_labels(tmp_path):
    save_series(tmp_path / "data/p1/dicom", create_phantom(0, 2)[0])
    save_series(tmp_path / "data/p1/mask", MASK, PhotometricInterpretation="MONOCHROME1")
    assert_masks_match_images(import_and_open(tmp_path / "data", subject="p1"))


@pytest.mark.parametrize("padding", [((3, 3), (4, 4)), ((0, 8), (0, 8))])
def test_a_white_border_at_palette_index_0_is_ambiguous(tmp_path, padding):
    mask = np.pad(np.ones((40 - sum(padding[0]), 40), np.uint8), padding)
    root = save_slices(tmp_path / "data", apply_palette(mask, INVERTING_LUT[[0, 255]]))
    assert "--background 255; if it is a class, --large-label 255" in get_import_error(root)
    np.testing.assert_array_equal(read_truths(import_and_open(root, background=255))[0][0], mask)


@pytest.mark.parametrize("is_rgb", [False, True])
@pytest.mark.parametrize(
    ("options", "classes"),
    [({}, MASK[0]), ({"threshold": 1}, MASK[0] > 0), ({"ignore_label": 7}, MASK[0])],
)
def test_voc_void_is_ignored(tmp_path, is_rgb, options, classes):
    mask = apply_palette(np.where(VOID, 255, MASK[0]), VOC_PALETTE)
    root = save_slices(tmp_path / "data", mask.convert("RGB") if is_rgb else mask)
    truth = read_truths(import_and_open(root, **options))[0][0]
    np.testing.assert_array_equal(truth, np.where(VOID, np.uint8(IGNORE_INDEX), classes))


def test_voc_void_with_label(tmp_path):
    root = save_slices(tmp_path / "data", apply_palette(np.where(VOID, 255, MASK[0]), VOC_PALETTE))
    catalog = import_and_open(root, label=[2]).catalog
    assert (catalog.labels, catalog.ignore_label) == ((0, 2), 255)
    assert import_and_open(root, label=[1, 255]).catalog.labels == (0, 1, 255)


def test_255_beside_small_labels_is_ambiguous_without_a_palette(tmp_path):
    root = save_slices(tmp_path / "data", np.where(VOID, np.uint8(255), MASK[0]))
    message = get_import_error(root)
    assert "--ignore-label 255" in message and "--label 1 --label 2 --label 255" in message
    assert import_and_open(root, ignore_label=255).catalog.labels == (0, 1, 2)
    assert import_and_open(root, label=[1, 2, 255]).catalog.labels == (0, 1, 2, 255)
    spread = save_slices(tmp_path / "spread", np.array([0, 128, 255], np.uint8)[MASK[0]])
    assert import_and_open(spread).catalog.labels == (0, 128, 255)


@pytest.mark.parametrize("options", [{}, {"threshold": 1}])
@pytest.mark.parametrize(
    ("mask", "extension", "save_options"),
    [
        (apply_palette(255 * BORDER_OBJECT, INVERTING_LUT), ".png", {}),
        (apply_palette(255 * BORDER_OBJECT, INVERTING_LUT), ".bmp", {}),
        (apply_palette(255 * BORDER_OBJECT, INVERTING_LUT), ".tif", {}),
        (255 * BORDER_OBJECT, ".tif", {"photometric": "miniswhite"}),
        (BORDER_OBJECT.astype(np.uint16), ".tif", {"photometric": "miniswhite"}),
        (BORDER_OBJECT > 0, ".tif", {"photometric": "miniswhite"}),
    ],
)
def test_an_inverted_display_does_not_invert_labels(
    tmp_path, mask, extension, save_options, options
):
    store = import_and_open(
        save_slices(tmp_path / "data", mask, extension, **save_options), **options
    )
    np.testing.assert_array_equal(read_truths(store)[0][0], BORDER_OBJECT)


def test_inverted_masks_whose_object_touches_the_border(tmp_path):
    root = save_slices(tmp_path / "data", 255 - 255 * BORDER_OBJECT)
    assert "--background 255; if it is a class, --large-label 255" in get_import_error(root)
    np.testing.assert_array_equal(
        read_truths(import_and_open(root, background=255))[0][0], BORDER_OBJECT
    )
    store = import_and_open(root, large_label=[255])
    np.testing.assert_array_equal(read_truths(store)[0][0], 1 - BORDER_OBJECT)


def test_masks_without_background(tmp_path):
    thirds = np.repeat(np.array([[1, 2, 3]], np.uint8), [10, 20, 18], axis=1).repeat(40, axis=0)
    root = save_slices(tmp_path / "data", thirds)
    assert "No mask has background (0). If 2 is the background" in get_import_error(root)
    assert import_and_open(root, background=2).catalog.cases[0].foreground_pixels == 28 * 40
    assert import_and_open(root, large_label=[2]).catalog.labels == (0, 1, 2, 3)


def save_task(root, labels, masks):
    for index, mask in enumerate(masks):
        save_scan(root / f"imagesTr/p{index}.nii", create_phantom(index, 2)[0])
        save_scan(root / f"labelsTr/p{index}.nii", mask.astype(np.uint8))
    (root / "dataset.json").write_text(json.dumps({"modality": {"0": "MR"}, "labels": labels}))
    return root


@pytest.mark.parametrize(
    "labels", [{"0": "background", "1": "liver"}, {"background": 0, "whole liver": [1]}]
)
def test_a_value_that_dataset_json_does_not_declare(tmp_path, labels):
    root = save_task(tmp_path / "data", labels, [MASK == 1, MASK])
    message = get_import_error(root)
    assert "label 2, and dataset.json declares only 1" in message and "p0.nii" not in message
    assert import_and_open(root, ignore_label=2).catalog.labels == (0, 1)
    assert import_and_open(root, label=[1, 2]).catalog.labels == (0, 1, 2)


@pytest.mark.parametrize(("name", "value"), [("void", 2), ("Ignored", 2), ("unlabeled", 255)])
def test_a_declared_void_label_is_no_class(tmp_path, name, value):
    labels = {"background": 0, "liver": 1, name: value}
    root = save_task(tmp_path / "data", labels, [np.array([0, 1, value])[MASK]])
    assert f"--ignore-label {value}" in get_import_error(root)
    assert import_and_open(root, ignore_label=value).catalog.labels == (0, 1)


def test_a_declared_void_label_is_not_merged_with_the_class(tmp_path):
    labels = {"background": 0, "liver": 1, "unlabeled": 255}
    root = save_task(tmp_path / "data", labels, [MASK == 1, 255 * (MASK == 2)])
    assert "--ignore-label 255" in get_import_error(root)


def test_the_nearest_dataset_json_applies(tmp_path):
    root = save_task(tmp_path / "data/a", {"background": 0, "liver": 1, "ignore": 2}, [MASK])
    (root / "backup").mkdir()
    (root / "backup/dataset.json").write_text('{"labels": {"background": 0, "liver": 2}}')
    assert import_and_open(root).catalog.ignore_label == 2
    save_task(tmp_path / "data/b", {"background": 0, "liver": 1, "tumor": 2}, [MASK])
    assert "declare different labels" in get_import_error(root.parent)


def test_declared_classes_1_and_255_are_not_merged(tmp_path):
    labels = {"background": 0, "liver": 1, "tumor": 255}
    root = save_task(tmp_path / "data", labels, [MASK == 1, 255 * (MASK == 2)])
    assert import_and_open(root).catalog.labels == (0, 1, 255)


@pytest.mark.parametrize("values", [(2, 0, 1), (2, 1, 0), (0, 1, 2)])
@pytest.mark.parametrize("options", [{}, {"ignore_label": 9}])
def test_declared_background_and_ignore_label(tmp_path, values, options):
    labels = dict(zip(map(str, values), ("Background", "liver", "ignore"), strict=True))
    store = import_and_open(
        save_task(tmp_path / "data", labels, [np.array(values)[MASK]]), **options
    )
    np.testing.assert_array_equal(read_truths(store), [np.array([0, 1, IGNORE_INDEX])[MASK]])


def test_labels_that_nibabel_quantized_with_a_scale_factor(tmp_path):
    save_scan(tmp_path / "data/p1.nii", create_phantom(0, 2)[0])
    path = tmp_path / "data/p1_seg.nii"
    nibabel.Nifti1Image(MASK.T.astype(float), AFFINE, dtype=np.uint8).to_filename(path)
    assert_masks_match_images(import_and_open(tmp_path / "data"))
    nibabel.Nifti1Image(MASK.T * 0.95, AFFINE, dtype=np.uint8).to_filename(path)
    assert "blurred" in get_import_error(tmp_path / "data")


def test_dataset_json_without_channel_names(tmp_path):
    root = save_task(tmp_path / "data", {}, [MASK])
    (root / "dataset.json").write_text('{"labels": {"background": 0, "liver": 1, "ignore": 2}}')
    assert import_and_open(root).catalog.ignore_label == 2
    (root / "dataset.json").write_text('{"labels": {"p0.nii": "benign"}}')
    assert import_and_open(root).catalog.labels == (0, 1, 2)


def test_a_jpeg_mask_cannot_hold_a_label_of_1(tmp_path):
    root, (image, mask) = tmp_path / "data", create_scan(0, (1, 40, 48))
    mask[0, 11:30, 13:35] = 1
    save_scan(root / "images/p1/0.png", image[0])
    save_scan(root / "masks/p1/0.jpg", mask[0])
    assert "blurred, as by resizing or JPEG" in get_import_error(root)
