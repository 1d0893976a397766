"""`nads update --review`, on photos."""

import json

import pytest
from PIL import Image

from nni_nads import Detector
from nni_nads.data.review import file_digest


@pytest.fixture
def review(photos, spotted, tmp_path):
    marked = []
    for mark, image in zip(("good", "defective"), spotted(photos(2, 5)), strict=True):
        Image.fromarray(image if mark == "good" else 255 - image).save(
            path := tmp_path / f"{mark}.png"
        )
        marked.append({"path": str(path), "digest": file_digest(path), "mark": mark})
    (tmp_path / "review.json").write_text(json.dumps({"format": 1, "photos": marked}))
    return tmp_path / "review.json"


def test_only_the_photo_marked_good_is_learned_as_good(nads, run, review, tmp_path):
    code, out, _ = nads("update", run, "--review", review, "--out", tmp_path / "new")
    assert code == 0 and "1 good items and 1 defects" in out and "flags 1 of the 1" in out
    old, new = (Detector.load(own) for own in (run, tmp_path / "new"))
    assert new.score_samples(tmp_path / "good.png") > old.score_samples(tmp_path / "good.png")
    assert new.predict(tmp_path / "defective.png") == -1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda path: path.with_name("defective.png").replace(path.with_name("good.png")),
            "no longer the photo",
        ),
        (lambda path: path.with_name("good.png").unlink(), "good.png cannot be read"),
        (
            lambda path: path.write_text(path.read_text().replace('"defective"', '"bad"')),
            "photos 1 mark",
        ),
        (lambda path: path.write_text('{"format": 1, "photos": []}'), "No photo is marked"),
        (lambda path: path.write_text("good.png"), "is damaged"),
    ],
)
def test_a_review_that_does_not_hold_is_refused(change, message, nads, run, review, tmp_path):
    change(review)
    code, _, messages = nads("update", run, "--review", review, "--out", tmp_path / "new")
    assert code == 1 and message in messages and not (tmp_path / "new").exists()
