"""COCO and LabelMe annotations give the pixels that their own tools give."""

import base64
import io
import json

import numpy as np
import pycocotools.mask
import pytest
from phantom_scans import create_phantom, read_truths
from PIL import Image
from pycocotools.coco import COCO
from scans import get_import_error, import_and_open, save_scan

from normsweep import import_store
from normsweep.datasets import Store
from normsweep.datasets.catalog import IGNORE_INDEX
from normsweep.datasets.importing import overlaps
from normsweep.datasets.readers.coco import decode_counts

HEIGHT, WIDTH = 40, 48
SUBJECT = r"(p\d+)"
SQUARE = [[4, 4, 14, 4, 14, 14, 4, 14]]  # COCO fills rows and columns 4 to 13
# pycocotools.mask.decode converts its result in a way that NumPy 2 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def save_image(path, seed=0, **options):
    return save_scan(path, create_phantom(seed)[0][0].astype(np.uint8), **options)


def encode_mask(mask):
    encoding = pycocotools.mask.encode(np.asfortranarray(mask, np.uint8))
    return encoding | {"counts": encoding["counts"].decode()}


def count_runs(mask):
    flat = np.concatenate([[0], mask.T.ravel()])
    return np.diff([0, *np.flatnonzero(np.diff(flat)), mask.size]).tolist()


def save_coco(root, annotations, categories=("cell", "nucleus"), first_id=1, name="coco.json"):
    """`annotations` has a list of (category index, segmentation) for each image."""
    document = {"images": [], "annotations": []}
    document["categories"] = [{"id": n, "name": c} for n, c in enumerate(categories, first_id)]
    for index, entries in enumerate(annotations):
        save_image(root / f"images/p{index}.png", index)
        document["images"].append(
            {"id": index, "file_name": f"p{index}.png", "height": HEIGHT, "width": WIDTH}
        )
        for category, segmentation in entries:
            document["annotations"].append(
                {
                    "id": len(document["annotations"]),
                    "image_id": index,
                    "category_id": category + first_id,
                    "segmentation": segmentation,
                    "iscrowd": int(isinstance(segmentation, dict)),
                }
            )
    (root / name).write_text(json.dumps(document))
    return root


def save_labelme(root, shapes, stem="p1", **fields):
    """`shapes` holds (label, shape type, points) and, for a mask, its base64 text."""
    save_image(root / f"{stem}.png", len(stem))
    keys = ("label", "shape_type", "points", "mask")
    document = {
        "shapes": [dict(zip(keys, shape, strict=False)) for shape in shapes],
        "imagePath": f"{stem}.png",
        "imageHeight": HEIGHT,
        "imageWidth": WIDTH,
    }
    (root / f"{stem}.json").write_text(json.dumps(document | fields))
    return root


def create_box(top, bottom, left, right):
    mask = np.zeros((1, HEIGHT, WIDTH), bool)
    mask[0, top:bottom, left:right] = True
    return mask


@pytest.mark.parametrize("seed", range(8))
def test_compressed_counts(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((300, 200)) < rng.choice([0, 1e-4, 0.01, 0.5, 0.9999, 1])
    assert decode_counts(encode_mask(mask)["counts"].encode()).tolist() == count_runs(mask)


def test_coco_agrees_with_pycocotools(tmp_path):
    rng = np.random.default_rng(0)

    def create_segmentation():
        mask = rng.random((HEIGHT, WIDTH)) < 0.05
        polygons = [rng.uniform(-5, 53, 2 * rng.integers(3, 7)).tolist() for _ in range(2)]
        runs = {"size": [HEIGHT, WIDTH], "counts": count_runs(mask)}
        return [polygons, polygons[:1], encode_mask(mask), runs][rng.integers(4)]

    annotations = [[(n % 2, create_segmentation()) for n in range(i % 5)] for i in range(20)]
    root = save_coco(tmp_path / "data", annotations)
    result = import_store(root, tmp_path / "s.h5", subject=SUBJECT, priority=["nucleus"])
    assert any(note.startswith("4 images with an empty annotation") for note in result.notes)
    store, coco = Store(result.store), COCO(root / "coco.json")
    assert store.catalog.class_names == {1: "cell", 2: "nucleus"}
    assert len(store.catalog.cases) == 20
    for case in store.catalog.cases:
        expected = np.zeros((HEIGHT, WIDTH))
        for each in coco.imgToAnns[int(case.subject[1:])]:
            expected = np.maximum(expected, coco.annToMask(each) * each["category_id"])
        np.testing.assert_array_equal(store.truth(case)[0], expected)


def test_coco_category_0_is_a_class(tmp_path):
    root = save_coco(tmp_path / "data", [[(0, SQUARE)], [(1, SQUARE[0])]], first_id=0)
    store = import_and_open(root / "images", masks=root / "coco.json", subject=SUBJECT)
    assert store.catalog.class_names == {1: "cell", 2: "nucleus"}
    square = create_box(4, 14, 4, 14)
    np.testing.assert_array_equal(read_truths(store), [square, 2 * square])


@pytest.mark.parametrize("spelling", ["1.0", '"1"'])
def test_coco_ids_match_in_any_spelling(tmp_path, spelling):
    path = save_coco(tmp_path / "data", [[], [(0, SQUARE)]]) / "coco.json"
    path.write_text(path.read_text().replace('_id": 1', f'_id": {spelling}'))
    cases = import_and_open(path.parent, subject=SUBJECT).catalog.cases
    assert [case.foreground_pixels for case in cases] == [0, 100]


def test_a_coco_object_without_an_outline_does_not_become_background(tmp_path):
    root = save_coco(tmp_path / "data", [[(0, SQUARE)], [(0, SQUARE), (1, [])]])
    assert "'nucleus' in p1.png has a box" in get_import_error(root, subject=SUBJECT)
    assert len(import_and_open(root, subject=SUBJECT, segment="nucleus=0").catalog.cases) == 2
    assert len(import_and_open(root, subject=SUBJECT, exclude="p1").catalog.cases) == 1


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"width": 48', '"width": 96', "drawn on 40x96 pixels"),
        ('"category_id": 1', '"category_id": 7', "category_id 7"),
        ('"file_name"', '"url"', "images.0.file_name"),
        ('{"id": 2', '{"id": 1', "several categories with id 1"),
        ("[[4, 4", "[[4e9, 4", "far outside"),
        (str(SQUARE), "[[0.1, 0.1, 0.9, 0.1, 0.5, 0.9]]", "fractions of its size"),
        (str(SQUARE), "[[]]", "has a box but no segmentation"),
        ("[[4, 4", "[[NaN, 4", "far outside"),
        (str(SQUARE), '{"size": [40, 48], "counts": [5, 9000]}', "not 40x48"),
        (str(SQUARE), '{"size": [40, 48], "counts": "53"}', "not 40x48"),
        ('"iscrowd": 0}]', "", "truncated"),
    ],
)
def test_invalid_coco(tmp_path, old, new, expected):
    path = save_coco(tmp_path / "data", [[(0, SQUARE)]]) / "coco.json"
    path.write_text(path.read_text().replace(old, new))
    assert expected in get_import_error(path.parent, subject=SUBJECT)


def test_mask_files_outrank_the_annotations_beside_them(tmp_path):
    root = save_coco(tmp_path / "data", [[(0, SQUARE)]])
    save_scan(root / "masks/p0.png", create_box(1, 5, 1, 9)[0])
    store = import_and_open(root, subject=SUBJECT)
    np.testing.assert_array_equal(read_truths(store), [create_box(1, 5, 1, 9)])


def test_labelme_shapes(tmp_path):
    patch, file = np.tri(4, 6, dtype=np.uint8), io.BytesIO()
    Image.fromarray(patch).save(file, "PNG")
    shapes = [
        ("a", None, [[2, 2], [9, 2], [9, 5], [2, 5]]),
        ("a", "polygon", [[0, 0], [40, 30]]),
        ("b", "rectangle", [[19.7, 5.2], [12, 2]]),
        ("c", "oriented_rectangle", [[25, 0], [28, 3], [25, 6], [22, 3]]),
        ("d", "mask", [[-1, 36], [4, 39]], base64.b64encode(file.getvalue()).decode()),
        ("e", "circle", [[30, 24], [36, 32]]),
    ]
    [[truth]] = read_truths(
        import_and_open(save_labelme(tmp_path / "data", shapes), subject=SUBJECT)
    )
    rows, columns = np.indices(truth.shape)
    np.testing.assert_array_equal(truth == 1, create_box(2, 6, 2, 10)[0])
    np.testing.assert_array_equal(truth == 2, create_box(2, 6, 12, 20)[0])
    np.testing.assert_array_equal(truth == 3, abs(rows - 3) + abs(columns - 25) <= 3)
    np.testing.assert_array_equal(truth == 4, np.pad(patch[:, 1:], ((36, 0), (0, 43))))
    distances = np.hypot(rows - 24, columns - 30)
    assert (truth[distances <= 10] == 5).all()
    assert (truth[distances > 11] != 5).all()


def test_labelme_background_and_ignore_shapes_erase_earlier_ones(tmp_path):
    boxes = [("a", 0, 19), ("_background_", 5, 14), ("__ignore__", 10, 29), ("a", 12, 12)]
    shapes = [(label, "rectangle", [[x0, 0], [x1, 9]]) for label, x0, x1 in boxes]
    store = import_and_open(save_labelme(tmp_path / "data", shapes), subject=SUBJECT)
    expected = np.repeat([1, 0, IGNORE_INDEX, 1, IGNORE_INDEX, 0], [5, 5, 2, 1, 17, 18])
    np.testing.assert_array_equal(read_truths(store)[0][0, 0], expected)
    assert store.catalog.class_names == {1: "a"}


def test_an_unknown_labelme_shape_can_be_dropped(tmp_path):
    shapes = [("a", "rectangle", [[1, 1], [5, 5]]), ("b", "cuboid", [[1, 1]] * 8)]
    root = save_labelme(tmp_path / "data", shapes)
    assert "'b' is a 'cuboid'" in get_import_error(root, subject=SUBJECT)
    assert import_and_open(root, subject=SUBJECT, segment="b=0").catalog.labels == (0, 1)


def test_a_renamed_labelme_file_labels_its_namesake(tmp_path):
    root = save_labelme(tmp_path / "data", [], "p1", imagePath="..\\data\\p22.png")
    save_labelme(root, [("a", "rectangle", [[1, 1], [5, 5]])], "p22", imagePath="p1.png")
    cases = import_and_open(root, subject=SUBJECT).catalog.cases
    assert [(case.id, case.foreground_pixels) for case in cases] == [("p1", 0), ("p22", 25)]


def test_labelme_coordinates_refer_to_the_upright_image(tmp_path):
    root = save_labelme(tmp_path / "data", [("a", "rectangle", [[1, 1], [5, 8]])])
    exif = Image.Exif()
    exif[274] = 3  # rotated by 180 degrees
    save_image(root / "p1.png", exif=exif)
    store = import_and_open(root, subject=SUBJECT)
    np.testing.assert_array_equal(read_truths(store), [create_box(1, 9, 1, 6)])


def test_labelme_image_data_replaces_a_missing_image(tmp_path):
    root, expected = tmp_path / "data", {}
    for index in range(3):
        path = save_image(root / f"p{index}/0.png", index + 2)
        expected[f"p{index}"] = np.asarray(Image.open(path))
        fields = {"imageData": base64.b64encode(path.read_bytes()).decode()}
        shapes = [("a", "rectangle", [[1, 1], [5, 8]])]
        save_labelme(path.parent, shapes, "0", imagePath="C:\\scans\\0.png", **fields)
        if index:
            path.unlink()
        else:  # the file outranks the embedded copy
            expected["p0"] = np.asarray(Image.open(path))
    store = import_and_open(root)
    assert [case.foreground_pixels for case in store.catalog.cases] == [40] * 3
    for case in store.catalog.cases:
        np.testing.assert_array_equal(store.image(case)[0, 0], expected[case.subject])
    save_labelme(root / "p1", [], "0", imageData="AAAA")
    (root / "p1/0.png").unlink()
    assert "p1/0.json" in get_import_error(root)


def test_roboflow_copies_of_one_image_have_one_subject(tmp_path):
    root = tmp_path / "data"
    for index, stem in enumerate(["a_jpg", "a_jpg", "b_jpg"]):
        save_labelme(root, [("a", "rectangle", [[1, 1], [5, 8]])], name := f"{stem}.rf.{index:032}")
        save_image(root / f"{name}.png", index)
    pattern = get_import_error(root, subject=r"(.*)\.").split("--subject '")[1].split("'")[0]
    assert f"2 subjects (a_jpg, b_jpg): --subject '{pattern}'" in get_import_error(root)
    cases = import_and_open(root, subject=pattern).catalog.cases
    assert [(case.subject, case.slices) for case in cases] == [("a_jpg", 2), ("b_jpg", 1)]


@pytest.mark.parametrize(
    ("document", "directory"),
    [
        ("annotations/instances_{}.json", "images/{}"),
        ("annotations/{}/instances.json", "images/{}"),
        ("{}/annotations/instances_default.json", "{}/images/default"),
    ],
)
def test_cvat_subsets_and_tasks_reuse_frame_names(tmp_path, document, directory):
    root = tmp_path / "data"
    for index, name in enumerate(["p1", "p10"]):
        path = save_coco(tmp_path / name, [[(index, SQUARE)], []]) / "coco.json"
        (target := root / document.format(name)).parent.mkdir(parents=True, exist_ok=True)
        target.write_text(path.read_text().replace('"file_name": "p', '"file_name": "frame%20'))
        for frame in range(2):
            save_image(root / directory.format(name) / f"frame {frame}.png", 2 * index + frame)
    truths = read_truths(import_and_open(root, subject=SUBJECT))
    assert [truth.max(axis=(1, 2)).tolist() for truth in truths] == [[1, 0], [2, 0]]


def test_an_annotation_without_its_image_takes_none_from_another_subject(tmp_path):
    root, shapes = tmp_path / "data", [("a", "rectangle", [[1, 1], [5, 8]])]
    save_labelme(root / "p1", shapes, "0")
    save_labelme(root / "p2", shapes, "11")
    (root / "p1/0.png").rename(root / "p2/0.png")
    assert "have no image" in get_import_error(root)


def test_overlaps_are_counted_in_every_image_of_a_coco_file(tmp_path, monkeypatch):
    annotations = [[(0, SQUARE), (1, SQUARE)], [(2, SQUARE), (3, SQUARE)]]
    root = save_coco(tmp_path / "data", annotations, "abcd")
    error = get_import_error(root, subject=SUBJECT)
    assert "overlap in 200 voxels" in error
    assert "--priority a --priority b --priority c --priority d" in error
    assert "coco.json (p1.png): c and d" in error
    monkeypatch.setattr(overlaps, "MAX_BOX_VOXELS", 150)
    assert "over 150 voxels" in get_import_error(root, subject=SUBJECT)
    assert import_and_open(root, subject=SUBJECT, segment=["a", "c"]).catalog.labels == (0, 1, 3)


def test_a_majority_of_empty_annotations_needs_a_choice(tmp_path):
    root = save_coco(tmp_path / "data", [[], [(0, SQUARE)], []])
    assert "pass --empty skip; if they show no object, --empty keep" in get_import_error(
        root, subject=SUBJECT
    )
    for empty, expected in {"skip": [100], "keep": [0, 100, 0]}.items():
        cases = import_and_open(root, subject=SUBJECT, empty=empty).catalog.cases
        assert [case.foreground_pixels for case in cases] == expected
