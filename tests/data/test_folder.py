import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from nni_nads.data.reader import open_data
from nni_nads.errors import NadsError

from .formats import made, write_image


def pixels(data):
    """The one image of `data` as `(H, W, C)` integers."""
    source = open_data(data)
    values, errors = source.read([0], source.shape)
    assert not errors
    return values[0].permute(1, 2, 0).numpy().astype(int)


def test_order_names_groups_and_labels(images, tmp_path):
    names = ["cat/2 größe, 猫.PNG", "cat/burst/1.JpG", "dog/0.webp", "loose.tif"]
    for name in [*names[::-1], ".hidden.png", ".cache/a.png", "__MACOSX/cat/b.png"]:
        write_image(tmp_path / name, images[0])
    for name in "Thumbs.db", "notes.txt", "cat/._2.png", "dog/report.pdf", "png":
        made(tmp_path / name).write_text("not an image")
    source = open_data(tmp_path)
    assert list(source.names) == names
    assert list(source.groups) == ["cat", "cat/burst", "dog", "loose.tif"]
    assert source.labels.tolist() == [0, 0, 1, -1]
    assert not source.read(range(4), (3, 8, 8)).errors
    assert open_data(tmp_path / "dog").labels is None


def test_numbered_subfolders_are_their_own_labels(images, tmp_path):
    for name in "10", "2", "7":
        write_image(tmp_path / name / "a.png", images[0])
    assert list(open_data(f"{tmp_path}@7-10").names) == ["10/a.png", "7/a.png"]


def test_a_name_that_is_not_utf8(images, tmp_path):
    write_image(tmp_path / os.fsdecode(b"caf\xe9.png"), images[0])
    assert np.array_equal(pixels(tmp_path), images[0])
    assert len(open_data(tmp_path).fingerprint()) == 64


def test_links_are_followed_without_looping(images, tmp_path):
    for name in "data/a.png", "archive/b.png", "neighbour/c.png":
        write_image(tmp_path / name, images[0])
    links = {"old": "../archive", "old/back": "../data", "up": "..", "z.png": "a.png", "me": "me"}
    for link, target in links.items():
        (tmp_path / "data" / link).symlink_to(target)
    assert list(open_data(tmp_path / "data").names) == ["a.png", "old/b.png", "z.png"]


def test_a_drive_that_reports_no_inodes(images, tmp_path, monkeypatch):
    def without_inode(*arguments, stat=os.stat, **options):
        mode, _, *others = stat(*arguments, **options)
        return os.stat_result((mode, 0, *others))

    for name in "a.png", "b/c.png", "d/e.png":
        write_image(tmp_path / name, images[0])
    (tmp_path / "d/loop").symlink_to(tmp_path)
    monkeypatch.setattr(os, "stat", without_inode)
    assert list(open_data(tmp_path).names) == ["a.png", "b/c.png", "d/e.png"]


@pytest.mark.parametrize("suffix", ["png", "bmp", "tiff", "webp", "ppm"])
def test_lossless_formats(suffix, images, tmp_path):
    path = write_image(tmp_path / f"a.{suffix}", images[0], lossless=True)
    assert np.array_equal(pixels(path), images[0])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation(suffix, orientation, turns, images, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = pixels(write_image(tmp_path / f"plain.{suffix}", images[0]))
    path = write_image(tmp_path / f"turned.{suffix}", images[0], exif=exif)
    with Image.open(path) as image:
        for data in path, image:
            assert np.array_equal(pixels(data), np.rot90(stored, turns))


@pytest.mark.parametrize("name", ["<u2.png", "<u2.tiff", ">u2.tiff", "<u2.pgm"])
def test_sixteen_bits_are_scaled_not_clipped(name, images, tmp_path):
    grey = images[0, :, :, 0]
    path = write_image(tmp_path / name, (grey.astype(int) * 257).astype(name[:3]))
    assert np.array_equal(pixels(path)[..., 0], grey)


def test_other_modes(tmp_path):
    palette = Image.new("P", (2, 2), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    palette.putpixel((1, 1), 0)
    for name, image, options, expected in [
        ("palette.png", palette, {}, [10, 20, 30]),
        ("clear.gif", palette, {"transparency": 1}, [255, 255, 255]),
        ("padded.png", Image.new("RGBA", (2, 2), (10, 20, 30, 0)), {}, [10, 20, 30]),
        ("alpha.png", Image.new("RGBA", (2, 2), (0, 255, 55, 51)), {}, [204, 255, 215]),
        ("grey-alpha.png", Image.new("LA", (2, 2), (0, 51)), {}, [204, 204, 204]),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), {}, [0, 255, 255]),
        ("bilevel.png", Image.new("1", (2, 2), 1), {}, [255]),
        ("float.tiff", Image.new("F", (2, 2), 0.2), {}, [51]),
    ]:
        image.save(tmp_path / name, **options)
        assert pixels(tmp_path / name)[0, 0].tolist() == expected, name


def test_the_shape_of_a_mixed_folder(tmp_path):
    for i, shape in enumerate([(10, 50), (20, 30), (90, 40)]):
        write_image(tmp_path / f"{i}.png", np.zeros(shape, np.uint8))
    assert open_data(tmp_path).shape == (1, 20, 40)
    write_image(tmp_path / "1.png", np.full((20, 30, 3), [9, 0, 0], np.uint8))
    (tmp_path / "3.png").touch()
    assert open_data(tmp_path).shape == (3, 20, 40)


def claim_size(png, side):
    """A PNG whose header claims another size, so that decoding it would fail in another way."""
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.filterwarnings("error")
def test_unreadable_files_stay_items_with_their_cause(images, tmp_path):
    png = write_image(tmp_path / "good.png", images[0]).read_bytes()
    jpeg = write_image(tmp_path / "cut.jpg", images[0]).read_bytes()
    cases = {
        "cut.jpg": (jpeg[:-20], "truncated"),
        "cut.png": (png[:200], "truncated"),
        "empty.png": (b"", "empty"),
        "page.jpg": (b"<html>404</html>", "not an image"),
        "script.png": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        "large.png": (claim_size(png, 13_000), "150,000,000 pixels"),
        "larger.png": (claim_size(png, 60_000), "150,000,000 pixels"),
        "phone.HEIC": (b"ftypheic", "HEIC files are not supported"),
        "camera.nef": (png, "nef files are not supported"),
    }
    for name, (content, _) in cases.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "link.png").symlink_to("gone.png")
    os.mkfifo(tmp_path / "pipe.png")
    causes = {name: cause for name, (_, cause) in cases.items()}
    causes |= {"link.png": "link is broken", "pipe.png": "not a file"}

    source = open_data(tmp_path)
    values, errors = source.read(range(len(source)), (3, 10, 12))
    found = {source.names[position]: cause for position, cause in errors.items()}
    assert found.keys() == causes.keys()
    for name, cause in causes.items():
        assert cause in found[name]
    assert not values[list(errors)].any()
    assert np.array_equal(values[source.names.index("good.png")].permute(1, 2, 0), images[0])
    assert source.fingerprint() == open_data(tmp_path).fingerprint()


def test_folders_without_images(tmp_path):
    with pytest.raises(NadsError, match="holds no images"):
        open_data(tmp_path)
    np.save(tmp_path / "x.npy", np.zeros((2, 2)))
    with pytest.raises(NadsError, match=r"name its file, such as .*x\.npy"):
        open_data(tmp_path)
    (tmp_path / "a.png").touch()
    with pytest.raises(NadsError, match=r"a\.png: The file is empty"):
        open_data(tmp_path).shape  # noqa: B018


def test_the_fingerprint_follows_content_not_place_or_time(images, tmp_path):
    for i, image in enumerate(images):
        write_image(tmp_path / "a" / f"{i}.bmp", image)
    seen = [open_data(tmp_path / "a").fingerprint()]
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    os.utime(copy / "0.bmp", (0, 0))
    (copy / "notes.txt").write_text("hello")
    assert open_data(copy).fingerprint() == seen[0]

    images[5, 0, 0, 0] ^= 1
    for change in (
        lambda: write_image(copy / "5.bmp", images[5]),
        lambda: (copy / "5.bmp").rename(made(copy / "burst" / "5.bmp")),
        lambda: (copy / "0.bmp").unlink(),
    ):
        change()
        seen.append(open_data(copy).fingerprint())
    assert len(set(seen)) == 4
