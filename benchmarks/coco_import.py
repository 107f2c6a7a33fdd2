"""Time `import` on a generated COCO data set against a plain pycocotools and h5py loop.

python benchmarks/coco_import.py --images 2000
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import h5py
import numpy as np
from importing import time_jobs
from PIL import Image
from pycocotools.coco import COCO

from normsweep import import_store
from normsweep.datasets import Store

HEIGHT, WIDTH, CATEGORY_COUNT = 480, 640, 3


def write_dataset(directory: Path, image_count: int, object_count: int) -> None:
    """JPEG images, each with `object_count` polygons of 24 vertices on average."""
    rng = np.random.default_rng(0)
    images, annotations = [], []
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    for index in range(image_count):
        pixels = rng.integers(0, 256, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
        name = f"{index:06}.jpg"
        Image.fromarray(pixels.repeat(8, 0).repeat(8, 1)).save(directory / name)
        images.append({"id": index, "file_name": name, "height": HEIGHT, "width": WIDTH})
        for _ in range(rng.poisson(object_count)):
            radii = rng.uniform(10, 90) * rng.uniform(0.7, 1, (len(angles), 1))
            points = rng.uniform(0, (WIDTH, HEIGHT)) + radii * np.c_[np.cos(angles), np.sin(angles)]
            annotations.append(
                {
                    "id": len(annotations),
                    "image_id": index,
                    "category_id": int(rng.integers(CATEGORY_COUNT)) + 1,
                    "segmentation": [points.round(2).ravel().tolist()],
                }
            )
    categories = [{"id": n + 1, "name": f"class {n + 1}"} for n in range(CATEGORY_COUNT)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "instances.json").write_text(json.dumps(document))


def convert_serially(directory: Path, store: Path) -> None:
    """A conversion script: no checks, no hash, no fsync and, like a store, no compression."""
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(directory / "instances.json")
    with h5py.File(store, "w") as file:
        for image in coco.imgs.values():
            mask = np.zeros((image["height"], image["width"]), np.uint8, order="F")  # as decoded
            for each in sorted(coco.imgToAnns[image["id"]], key=lambda a: -a["category_id"]):
                np.copyto(mask, each["category_id"], where=coco.annToMask(each).view(bool))
            group = file.create_group(Path(image["file_name"]).stem)
            group["image"] = np.asarray(Image.open(directory / image["file_name"]))
            group["mask"] = mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--objects", type=int, default=7, help="per image; COCO 2017 has 7")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, store, plain = (Path(scratch, name) for name in ("data", "store.h5", "plain.h5"))
        source.mkdir()
        write_dataset(source, args.images, args.objects)
        options = {"subject": r"(\d+)\.jpg", "priority": ["1", "2", "3"]}
        jobs = {
            "plain pycocotools loop": lambda: convert_serially(source, plain),
            "import": lambda: import_store(source, store, **options),
        }
        loop, ours = time_jobs(jobs, args.rounds, store)
        print(f"import is {loop.wall / ours.wall:.2f} times as fast as the loop")
        print(f"import takes {ours.cpu / loop.cpu:.2f} times its CPU time")
        with Store(store) as opened, h5py.File(plain) as file:
            cases = opened.catalog.cases
            differences = sum(int((opened.truth(c) != file[c.id]["mask"][:]).sum()) for c in cases)
        print(f"{differences} of {len(cases) * HEIGHT * WIDTH:,} mask pixels differ")


if __name__ == "__main__":
    main()
