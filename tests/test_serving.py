"""`nads serve`, by real requests on loopback."""

import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import requests
from PIL import Image
from sklearn.datasets import load_digits

from nni_nads.data.snapshot import Snapshot
from nni_nads.serving.station import DRIFT_WINDOW, Station

DIGITS = np.rint(load_digits().images * 255 / 16).astype(np.uint8)


@pytest.fixture(scope="module")
def server(digits_run):
    words = ["serve", digits_run, "--port", "0", "--max-megabytes", "1"]
    command = [sys.executable, "-c", "from nni_nads.cli import main; main()", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.url = next(m for own in process.stderr if (m := re.search(r"http\S+", own)))[0]
            yield process
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 0


@pytest.fixture
def ask(server):
    def request(path, method="POST", **content):
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            return session.request(method, server.url + path, timeout=120, **content)

    return request


def test_it_listens_on_loopback_alone_and_is_healthy(server, ask, nads, digits_run):
    sockets = psutil.Process(server.pid).net_connections()
    assert [own.laddr.ip for own in sockets if own.status == "LISTEN"] == ["127.0.0.1"]
    health = ask("/health", "GET").json()
    facts = json.loads(nads("info", digits_run, "--json")[1])
    assert (health["status"], health["drift"]) == ("ok", None)
    assert all(health[key] == facts[key] for key in ("threshold", "false_alarm_rate", "fitted"))


def test_photos_posted_at_once_each_get_the_verdict_of_nads_score(ask, nads, digits_run, tmp_path):
    for k, image in enumerate(DIGITS[:24]):
        Image.fromarray(image).save(tmp_path / f"{k}.{('png', 'bmp', 'tif')[k % 3]}")
    expected = json.loads(nads("score", digits_run, tmp_path, "--json")[1])["items"]
    contents = [(tmp_path / own.pop("item")).read_bytes() for own in expected]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda content: ask("/score", data=content), contents))
    assert {own["outlier"] for own in expected} == {True, False}
    assert any(own["boxes"] for own in expected)
    for answer, own in zip(answers, expected, strict=True):
        assert answer.status_code == 200
        assert answer.json() == own | {"score": pytest.approx(own["score"], rel=1e-4)}


@pytest.mark.parametrize(
    ("content", "status", "why"),
    [
        ({"data": b""}, 422, "not an image"),
        ({"data": b"\x89PNG\r\n\x1a\n cut"}, 422, "image"),
        ({"files": {"photo": b"0"}}, 415, "--data-binary"),
    ],
)
def test_what_is_no_photo_is_never_passed(ask, content, status, why):
    answer = ask("/score", **content)
    assert (answer.status_code, answer.json()["outlier"]) == (status, True)
    assert why in answer.json()["error"]


def test_a_large_request_is_refused_whether_or_not_it_says_its_length(ask):
    assert ask("/score", data=bytes(10**6)).status_code == 422
    assert ask("/score", data=bytes(10**6 + 1)).status_code == 413
    assert ask("/score", data=iter([bytes(10**5)] * 11)).status_code == 413
    assert ask("/health", "GET").ok


def test_an_empty_host_is_not_taken_for_every_interface(nads):
    code, _, messages = nads("serve", "no-run", "--host", "")
    assert code == 1 and "--host is empty" in messages


def test_drift_is_told_of_the_last_window(digits_run):
    station, told = Station(digits_run), []
    for images in (255 - DIGITS, DIGITS[load_digits().target < 2]):
        for image in images[:DRIFT_WINDOW]:
            station.judge(Snapshot("digit", partial(np.atleast_3d, image)))
        told.append(station.drift)
    assert told[0] and told[1] is None
