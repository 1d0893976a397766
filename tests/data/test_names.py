import subprocess
import sys

import pytest

from nni_nads.data.names import resolve
from nni_nads.errors import NadsError


def test_paths_become_absolute_and_keep_their_filter(tmp_path, monkeypatch):
    (tmp_path / "my photos").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert resolve("my photos", tmp_path) == f"{tmp_path}/my photos"
    assert resolve("my photos@0-4,7", tmp_path) == f"{tmp_path}/my photos@0-4,7"
    assert resolve("~/my photos@1", tmp_path / "elsewhere") == f"{tmp_path}/my photos@1"


@pytest.mark.parametrize("text", ["digits", "digits:test@1,3,5", "fashion-mnist:train", "lsun:val"])
def test_set_names_stay(text, tmp_path):
    assert resolve(text, tmp_path) == text


@pytest.mark.parametrize("name", ["digits", "shots@2"])
def test_a_path_that_exists_as_typed_wins(name, tmp_path):
    (tmp_path / name).mkdir()
    assert resolve(name, tmp_path) == str(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mnsit:test", "Did you mean mnist:train or mnist:test"),
        ("cifar-10:test", "Did you mean cifar10:train"),
        ("mnist", "mnist:train or mnist:test"),
        ("svhn:val", "svhn:extra"),
        ("photos/line 1", "Looked for .*photos/line 1"),
        ("digits@cat", "class filter looks like"),
        ("", "empty"),
        ("x" * 5000, "no file, folder or data set"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_say_what_to_type(text, message, tmp_path):
    with pytest.raises(NadsError, match=message):
        resolve(text, tmp_path)


def test_light_modules_import_nothing_heavy(tmp_path):
    script = """
import sys
import nni_nads.data.names
print(sorted({"torch", "numpy"} & set(sys.modules)))
from PIL import Image
import nni_nads.backbones.backbone
from nni_nads.data.reader import open_data
Image.new("RGB", (4, 4)).save("a.png")
open_data(".").read([0], (3, 8, 8))
heavy = {"torchvision", "sklearn", "scipy", "timm", "transformers", "nni", "pytorch_lightning"}
print(sorted(heavy & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"[]\n[]\n"
