"""Writers of tiny data sets in each real set's own format.

Each takes uint8 images, `(n, H, W)` or `(n, H, W, 3)`, and their labels. `root` is the folder that
NADS_DATA names.
"""

import gzip
import hashlib
import io
import pickle
import struct

import numpy as np
from PIL import Image

MNIST_FOLDERS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "kmnist": "KMNIST"}


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_image(path, pixels, **options):
    Image.fromarray(pixels).save(made(path), **options)
    return path


def write_idx(path, array):
    code = {"uint8": 0x08, "int32": 0x0C, "float32": 0x0D}[array.dtype.name]
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    content = header + array.astype(array.dtype.newbyteorder(">")).tobytes()
    made(path).write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_mnist(root, split, images, labels, name="mnist", suffix=""):
    raw, prefix = root / MNIST_FOLDERS[name] / "raw", {"train": "train", "test": "t10k"}[split]
    write_idx(raw / f"{prefix}-labels-idx1-ubyte{suffix}", np.asarray(labels, np.uint8))
    return write_idx(raw / f"{prefix}-images-idx3-ubyte{suffix}", images)


def write_cifar(root, train, test, monkeypatch, name="cifar10"):
    """`train` and `test` are `(images, labels)`, 32x32. The checksums hold in this process only."""
    from torchvision import datasets

    kind = getattr(datasets, name.upper())

    def write(file, content):
        packed = pickle.dumps(content, protocol=2)
        made(root / kind.base_folder / file).write_bytes(packed)
        return hashlib.md5(packed).hexdigest()

    for files, (images, labels) in (("train_list", train), ("test_list", test)):
        names = [file for file, _ in getattr(kind, files)]
        checksums = []
        for file, part in zip(names, np.array_split(range(len(images)), len(names)), strict=True):
            batch = {
                "data": images[part].transpose(0, 3, 1, 2).reshape(-1, 3072),
                "labels" if name == "cifar10" else "fine_labels": np.array(labels)[part].tolist(),
            }
            checksums.append([file, write(file, batch)])
        monkeypatch.setattr(kind, files, checksums)
    checksum = write(kind.meta["filename"], {kind.meta["key"]: list("abcdefghij")})
    monkeypatch.setitem(kind.meta, "md5", checksum)


def write_svhn(root, split, images, labels):
    from scipy.io import savemat

    stored = np.array([[label or 10] for label in labels], np.uint8)
    savemat(made(root / f"{split}_32x32.mat"), {"X": images.transpose(1, 2, 3, 0), "y": stored})


def write_celeba(root, split, images, labels=None):
    listing = made(root / "celeba" / "list_eval_partition.txt")
    part = ["train", "val", "test"].index(split)
    with listing.open("a") as file:
        for i, image in enumerate(images):
            write_image(listing.parent / "img_align_celeba" / f"{part}{i:05}.jpg", image)
            file.write(f"{part}{i:05}.jpg {part}\n")


def write_dtd(root, split, images, labels):
    folder = root / "dtd" / "dtd"
    with made(folder / "labels" / f"{split}1.txt").open("w") as file:
        for i, (image, label) in enumerate(zip(images, labels, strict=True)):
            name = f"texture{label:02}/{split}_{i:04}.jpg"
            write_image(folder / "images" / name, image)
            file.write(f"{name}\n")


def write_places365(root, split, images, labels):
    train = split == "train"
    folder = root / ("data_256_standard" if train else f"{split}_256")
    with made(root / f"places365_{'train_standard' if train else split}.txt").open("w") as file:
        for i, (image, label) in enumerate(zip(images, labels, strict=True)):
            name = f"/p/place{label}/{i:08}.jpg" if train else f"Places365_{split}_{i:08}.jpg"
            write_image(folder / name.lstrip("/"), image)
            file.write(f"{name}\n" if split == "test" else f"{name} {label}\n")


def write_lsun(root, split, images, labels):
    """Labels 0 to 2 are the first three scenes; the test split is one database without labels."""
    import lmdb

    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        scene = "" if split == "test" else ["bedroom_", "bridge_", "church_outdoor_"][label]
        encoded = io.BytesIO()
        Image.fromarray(image).save(encoded, "JPEG")
        folder = made(root / f"{scene}{split}_lmdb")
        with lmdb.open(str(folder), sync=False) as database, database.begin(write=True) as writer:
            writer.put(f"{i:040x}".encode(), encoded.getvalue())
