"""Small scans in every format, each written by its field's own library."""

from pathlib import Path

import h5py
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
from PIL import Image
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, MRImageStorage, generate_uid

from normsweep import import_store
from normsweep.datasets import DataError, Store
from normsweep.datasets.readers.raster import RasterScan

AFFINE = np.array([[-1.25, 0, 0, 30], [0, -1.5, 0, 40], [0, 0, 5, -10], [0, 0, 0, 1.0]])


def create_scan(seed, shape=(3, 20, 24), dtype=np.uint8, classes=1):
    """An image of noise and an asymmetric mask, both (z, y, x)."""
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 250 if dtype == np.uint8 else 3000, shape).astype(dtype)
    mask = np.zeros(shape, np.uint8)
    for z in range(shape[0]):
        for label in range(1, classes + 1):
            top, left = 4 * label, 5 + z % 4
            mask[z, top : top + 4, left : left + 6 + seed % 3] = label
    return image, mask


def save_scan(path, array, affine=AFFINE, **options):
    """Write a (z, y, x) volume or a 2D image, in the format of its extension."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    name = path.name.lower()
    if isinstance(array, Image.Image):
        array.save(path, **options)
    elif name.endswith((".nii", ".nii.gz")):
        nibabel.Nifti1Image(array.T, affine, dtype=array.dtype).to_filename(path)
    elif name.endswith(".hdr"):
        nibabel.AnalyzeImage(array.T, affine).to_filename(path)
    elif name.endswith((".nrrd", ".nhdr", ".mha", ".mhd")):
        volume = SimpleITK.GetImageFromArray(array)
        lps = np.diag([-1, -1, 1, 1]) @ affine
        spacing = np.linalg.norm(lps[:3, :3], axis=0)
        volume.SetSpacing(spacing)
        volume.SetDirection((lps[:3, :3] / spacing).ravel())
        volume.SetOrigin(lps[:3, 3])
        SimpleITK.WriteImage(volume, path, **options)
    elif name.endswith(".tif"):
        tifffile.imwrite(path, array, **{"photometric": "minisblack"} | options)
    elif name.endswith(".npy"):
        np.save(path, array)
    else:
        Image.fromarray(array).save(path, **options)
    return path


def save_array_file(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def save_raster_images(root, mask_form=lambda mask: mask, classes=1, extension=".png", **options):
    """Subjects p1 and p2 as images/SUBJECT/Z.png and masks/SUBJECT/Z.png."""
    for seed, subject in enumerate(("p1", "p2")):
        for z, (image, mask) in enumerate(zip(*create_scan(seed, classes=classes), strict=True)):
            save_scan(root / f"images/{subject}/{z}.png", image)
            save_scan(root / f"masks/{subject}/{z}{extension}", mask_form(mask), **options)
    return root


def save_volumes(root, extension=".nii.gz", subjects="ab", classes=1):
    for seed, subject in enumerate(subjects):
        image, mask = create_scan(seed, dtype=np.int16, classes=classes)
        save_scan(root / f"images/{subject}{extension}", image)
        save_scan(root / f"labels/{subject}{extension}", mask)
    return root


def save_series(directory, volume, names=None, instances=None, compress=None, **tags):
    """A DICOM series on the grid of AFFINE. Names and instance numbers run against position."""
    directory.mkdir(parents=True, exist_ok=True)
    series, count = generate_uid(), len(volume)
    for z, plane in enumerate(volume):
        file = pydicom.Dataset()
        file.file_meta = pydicom.dataset.FileMetaDataset()
        file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        file.SOPClassUID = CTImageStorage if tags.get("Modality") == "CT" else MRImageStorage
        file.SeriesInstanceUID, file.Modality = series, "MR"
        file.InstanceNumber = instances[z] if instances else count - z
        file.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        file.ImagePositionPatient = [-30, -40, -10 + 5 * z]
        file.PixelSpacing = [1.5, 1.25]
        file.set_pixel_data(plane, "MONOCHROME2", 8 * plane.itemsize)
        for keyword, value in tags.items():
            setattr(file, keyword, value)
        if compress:
            compress(file, plane)
        name = names[z] if names else f"{count - z}.dcm"
        file.save_as(directory / name.format(uid=file.SOPInstanceUID), enforce_file_format=True)
    return directory


def import_and_open(source, **options):
    """Import into a store beside `source`, and open that."""
    path = source.parent / f"{source.name}.store.h5"
    import_store(source, path, overwrite=True, **options)
    return Store(path)


def get_import_error(source, **options):
    """The message of an import that must fail, and leave at most a draft manifest."""
    before = set(source.parent.iterdir())
    with pytest.raises(DataError) as error:
        import_store(source, source.parent / "rejected.h5", **options)
    assert set(source.parent.iterdir()) - before <= set(source.parent.glob("rejected.draft*.csv"))
    return str(error.value)


def list_cases(store):
    """Each case's id, subject and number of slices."""
    return [(case.id, case.subject, case.slices) for case in store.catalog.cases]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def read_raster(path):
    """(frames, channels, height, width), as the importer reads an image."""
    return RasterScan(path, path.name).read_layers().select_channels(None)
