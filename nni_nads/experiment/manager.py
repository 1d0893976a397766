"""The little that a tuner must ask of NNI's manager over its REST interface."""

from pathlib import Path
from typing import Any

import requests


class Manager:
    def __init__(self, channel_url: str) -> None:
        self.api = channel_url.replace("ws://", "http://").removesuffix("/tuner") + "/api/v1/nni"
        self.session = requests.Session()
        self.session.trust_env = False  # no proxy stands between us and localhost
        self.config = self._request("GET", "experiment").json()["params"]

    @property
    def code_directory(self) -> Path:
        """`trialCodeDirectory`: the YAML file's folder, unless the file names another."""
        return Path(self.config["trialCodeDirectory"])

    @property
    def trials_sharing_cores(self) -> int:
        is_local = self.config["trainingService"]["platform"] == "local"
        return self.config["trialConcurrency"] if is_local else 1

    def trial_count(self) -> int:
        return len(self._request("GET", "trial-jobs").json())

    def limit_trials(self, count: int) -> None:
        """An experiment reaches DONE only by this limit or by its duration."""
        self._request(
            "PUT",
            "experiment",
            params={"update_type": "MAX_TRIAL_NUM"},
            json={"params": {"maxTrialNumber": count}},
        )

    def _request(self, method: str, path: str, **arguments: Any) -> requests.Response:
        response = self.session.request(method, f"{self.api}/{path}", timeout=30, **arguments)
        response.raise_for_status()
        return response
