"""A small client for the REST interface of NNI's manager, for our tuners and trials."""

import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import requests

NO_LIMIT = 1_000_001  # maxTrialNumber while a tuner has work left: no number that a user would set


def escaped(parameters: dict[str, Any]) -> dict[str, Any]:
    """Percent-encode a trial's parameters, since NNI's parser hangs on // and # in them."""
    return _recoded(parameters, lambda text: quote(text, safe="/ ").replace("//", "/%2F"))


def unescaped(parameters: dict[str, Any]) -> dict[str, Any]:
    return _recoded(parameters, unquote)


def _recoded(value: Any, recode: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {recode(key): _recoded(item, recode) for key, item in value.items()}
    if isinstance(value, list):
        return [_recoded(item, recode) for item in value]
    return recode(value) if isinstance(value, str) else value


def parameters_in(trial: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters under which the manager has filed a trial."""
    return unescaped(json.loads(trial["hyperParameters"][0])["parameters"])


def url_of(port: int, prefix: str | None) -> str:
    return f"http://localhost:{port}/{(prefix or '').strip('/')}".rstrip("/")


class Manager:
    def __init__(self, url: str) -> None:
        self.url = url
        self.session = requests.Session()
        self.session.trust_env = False  # no proxy stands between us and the manager
        self.config = self._request("GET", "experiment").json()["params"]

    @classmethod
    def of_this_tuner(cls) -> "Manager":
        channel = os.environ["NNI_TUNER_COMMAND_CHANNEL"]
        return cls(channel.replace("ws://", "http://").removesuffix("/tuner"))

    @property
    def is_local(self) -> bool:
        return self.config["trainingService"]["platform"] == "local"

    @property
    def url_for_trials(self) -> str:
        if self.is_local:
            return self.url
        return self.url.replace("localhost", self.config["trainingService"]["nniManagerIp"], 1)

    @property
    def code_directory(self) -> Path:
        """The config's `trialCodeDirectory`, at which relative paths in the settings start."""
        return Path(self.config["trialCodeDirectory"])

    @property
    def trials_sharing_cores(self) -> int:
        return self.config["trialConcurrency"] if self.is_local else 1

    def parameters_of(self, trial_id: str) -> dict[str, Any]:
        return parameters_in(self._request("GET", f"trial-jobs/{trial_id}").json())

    def concurrency(self) -> int:
        """Return the current `trialConcurrency`, which the web UI can change at any time."""
        return self._request("GET", "experiment").json()["params"]["trialConcurrency"]

    def trials(self) -> list[dict[str, Any]]:
        return self._request("GET", "trial-jobs").json()

    def latest_metrics(self) -> dict[str, str]:
        """Return each trial's final metric or else its latest, by its id and still encoded."""
        metrics = self._request("GET", "metric-data-latest").json()  # the final ones come first
        return {metric["trialJobId"]: metric["data"] for metric in reversed(metrics)}

    def limit_trials(self, count: int) -> None:
        """Set `maxTrialNumber`. An experiment is DONE only at this limit or its time limit."""
        self._request(
            "PUT",
            "experiment",
            params={"update_type": "MAX_TRIAL_NUM"},
            json={"params": {"maxTrialNumber": count}},
        )

    def drop_connection(self, worker: int) -> None:
        """Disconnect a remote worker, by opening and closing a new connection on its channel."""
        from websockets.sync.client import connect

        url = urlsplit(self.url)
        direct = socket.create_connection((url.hostname, url.port))  # past any proxy
        with connect(f"ws://{url.netloc}{url.path}/platform/remote/{worker}", sock=direct):
            pass

    def _request(self, method: str, path: str, **arguments: Any) -> requests.Response:
        url = f"{self.url}/api/v1/nni/{path}"
        response = self.session.request(method, url, timeout=30, **arguments)
        response.raise_for_status()
        return response
