import re
import subprocess
import sys
import time

import requests

from nni_nads.figures.board import Board


def test_tensorboard_shows_the_descriptions_when_started_as_the_docs_say(tmp_path):
    Board(tmp_path / "search").scalars({"1_main/bits_per_dim": 2.0}, 1)
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", tmp_path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as board:
        try:
            url = next(
                m[0] for line in board.stderr if (m := re.search(r"http://localhost:\d+", line))
            )
            for _ in range(600):
                if tags := requests.get(f"{url}/data/plugin/scalars/tags").json():
                    break
                time.sleep(0.1)
        finally:
            board.terminate()
    assert "Lower is better" in tags["search"]["1_main/bits_per_dim"]["description"]
