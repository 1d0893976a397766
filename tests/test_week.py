"""docs/week.md as printed, but on a toy backbone."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

from nni_nads import Detector

ROOT = Path(__file__).parents[1]


def test_the_tutorial(nads, toy_backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/week.md").read_text(), re.DOTALL)
    first, *commands = [shlex.split(line) for block in blocks for line in block.splitlines()]
    monkeypatch.setattr(sys, "argv", first[1:])
    runpy.run_path(str(ROOT / first[1]), run_name="__main__")

    small = ["--features", toy_backbone, "--strategy=fixed", "--members=1", "--member-steps=5"]
    told = []
    for _, *words in commands:
        code, out, messages = nads(*words, *small * (words[0] == "fit"))
        assert code == 0, messages
        told.append(out + messages)
    assert "Recognised the MVTec layout" in told[0] and "AUPRO" in told[1]
    assert len(list(Path("masks").iterdir())) == len(list(Path("overlays").iterdir())) == 13
    assert len(json.loads(Path("thursday.json").read_text())["items"]) == 15
    assert Detector.load("runs/friday").ensemble_.spec.updates[0].normal == 12
