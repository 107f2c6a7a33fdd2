"""Recognizing COCO and LabelMe files among a data set's JSON files."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from normsweep.datasets.readers.coco import list_coco_scans
from normsweep.datasets.readers.labelme import open_labelme
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.readers.text import MAX_JSON_BYTES, read_text
from normsweep.datasets.readers.validation import wrap_decode_errors

# Also found in a truncated file, which must not be taken for a sidecar and skipped.
_ANNOTATION_KEY = re.compile(r'"(shapes|segmentation|file_name)"\s*:')


def read_json_masks(path: Path, name: str) -> Sequence[Scan]:
    """One mask for each image that the file annotates. Empty if it has another format."""
    text = read_text(path, MAX_JSON_BYTES).text
    if not _ANNOTATION_KEY.search(text):
        return []
    with wrap_decode_errors(path):
        content = json.loads(text)
    match content:
        case {"shapes": _, "imagePath": _}:
            return [open_labelme(path, name, content)]
        case {"images": _, "annotations": [*annotations]}:
            # Captions, boxes and panoptic annotations have no segmentation.
            if any(isinstance(each, dict) and each.get("segmentation") for each in annotations):
                return list_coco_scans(path, name, content)
    return []
