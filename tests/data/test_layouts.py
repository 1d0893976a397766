import numpy as np
import pytest
from PIL import Image

from nni_nads import NadsError
from nni_nads.data.layouts import open_normal, open_photos, recognised
from nni_nads.data.masks import packed_region, read_mask, region_at
from nni_nads.data.reader import open_data

from .formats import made, write_image

MASK = np.pad(np.full((2, 3), 255, np.uint8), ((1, 7), (2, 7)))


def test_mvtec(images, tmp_path):
    root = tmp_path / "bottle"
    for name in (
        "train/good/0",
        "train/good/1",
        "test/good/0",
        "test/cut/0",
        "test/cut/1",
        "test/hole/0",
    ):
        write_image(root / f"{name}.png", images[0])
    for name in "cut/1_mask.png", "hole/0/000.png", "hole/0/001.png":
        write_image(root / "ground_truth" / name, MASK)
    layout = recognised(root)
    assert str(layout).endswith(
        "2 good photos to fit on. To evaluate on: 1 good, 2 cut, 1 hole; 2 masks."
    )
    assert layout.known.bad["cut"].masks == {"1.png": [root / "ground_truth/cut/1_mask.png"]}
    assert len(layout.known.bad["hole"].masks["0.png"]) == 2
    assert open_normal(root).path(1) == root / "train/good/1.png"
    with pytest.raises(NadsError, match=r"Name one, such as .*bottle"):
        open_normal(tmp_path)


def test_visa_with_and_without_its_split(images, tmp_path):
    root = tmp_path / "pcb1"
    for k in range(20):
        write_image(root / f"Data/Images/Normal/{k:04}.JPG", images[0])
    write_image(root / "Data/Images/Anomaly/000.JPG", images[1])
    mask = write_image(root / "Data/Masks/Anomaly/000.png", MASK // 255 * 3)  # a defect's number
    assert list(recognised(root).known.good.names) == ["0009.JPG", "0019.JPG"]
    made(tmp_path / "split_csv/1cls.csv").write_text(
        "object,split,label,image,mask\npcb1,test,normal,pcb1/Data/Images/Normal/0003.JPG,\n"
        "pcb2,test,normal,pcb2/Data/Images/Normal/0004.JPG,\n"
    )
    layout = recognised(root)
    assert (list(layout.known.good.names), len(layout.training)) == (["0003.JPG"], 19)
    assert layout.known.bad["Anomaly"].masks == {"000.JPG": [mask]}
    assert np.array_equal(read_mask(mask), MASK > 0)


def test_masks_among_photos_are_noticed_and_twins_are_not(images, tmp_path):
    for name in "a.jpg", "b.png", "c.jpg", "c.png", "raw/d.png", "e_mask.png":
        write_image(tmp_path / name, images[0])
    for name, pixels in {"a.png": 0 * MASK, "b_mask.png": MASK, "masks/z.png": MASK}.items():
        write_image(tmp_path / name, pixels)
    source, masks = open_photos(tmp_path)
    assert list(source.names) == ["a.jpg", "b.png", "c.jpg", "c.png", "e_mask.png", "raw/d.png"]
    assert masks == {"a.jpg": [tmp_path / "a.png"], "b.png": [tmp_path / "b_mask.png"]}
    assert list(open_normal(tmp_path, ["*.PNG"]).names) == ["a.jpg", "c.jpg"]
    assert "raw/d.png" not in open_normal(tmp_path, ["raw/"]).names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_list_of_files_however_it_was_saved(encoding, images, tmp_path):
    paths = [write_image(tmp_path / name, images[0]) for name in ("größe 1.png", "b/2.png")]
    listing = tmp_path / "list.txt"
    listing.write_bytes(f'"{paths[0]}"\r\n\r\n b/2.png \r\n'.encode(encoding))
    assert [open_data(listing).path(k) for k in range(2)] == paths
    paths[1].unlink()
    with pytest.raises(NadsError, match=r"2\.png, which is not a file"):
        open_data(listing)


@pytest.mark.parametrize("name", ["90°.png", "пыль/шип.png", "検査/良品.png", "a+b-1.png"])
def test_a_list_is_utf8_and_nothing_else(name, images, tmp_path):
    path, listing = write_image(tmp_path / name, images[0]), tmp_path / "list.txt"
    for encoding in "utf-8", "utf-8-sig":
        listing.write_text(f"{name}\n", encoding)
        assert open_data(listing).path(0) == path
    for encoding in "utf-16", "utf-16-le", "shift_jis":
        listing.write_text(f"{name}\n90°.png\n", encoding)
        with pytest.raises(NadsError, match=r"not UTF-8 text\. Save"):
            open_data(listing)


def with_palette(path, indices, *colours, **options):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette([value for colour in colours for value in colour])
    image.save(path, **options)
    return path


BLACK, WHITE, RED, NAVY = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 0, 64)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
@pytest.mark.parametrize(
    "colours",
    [(BLACK, RED, NAVY), (WHITE, RED, BLACK), (NAVY, BLACK, BLACK), (BLACK, (40,) * 3, WHITE)],
)
def test_a_palette_mask_is_read_by_index(colours, suffix, images, tmp_path):
    labels = MASK // 255 + 2 * (MASK[::-1] // 255)
    mask = with_palette(tmp_path / f"a.{suffix}", labels, *colours)
    assert np.array_equal(read_mask(mask), labels > 0)
    write_image(tmp_path / "a.jpg", images[0])
    assert open_photos(tmp_path).masks == {"a.jpg": [mask]}
    assert not read_mask(with_palette(mask, 0 * labels, *colours)).any()


@pytest.mark.parametrize("painted", [MASK > 0, MASK == 0], ids=["little", "most"])
def test_what_is_painted_white_counts_at_any_index(painted, tmp_path):
    path = tmp_path / "a.png"
    for indices, colours, options in [
        (painted, (BLACK, WHITE), {}),
        (~painted, (WHITE, BLACK), {}),
        (2 - painted, (RED, WHITE, BLACK), {}),
        (~painted, (WHITE, WHITE), {"transparency": 1}),
    ]:
        with_palette(path, indices, *colours, **options)
        assert np.array_equal(region_at(packed_region(path)), painted)
        assert np.array_equal(read_mask(path), painted)
