"""Running a fit's stages as NNI trials. It imports no torch: a tuner has ten seconds to connect."""

import itertools
import logging
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, Queue
from typing import Any

import nni
from nni.runtime.msg_dispatcher_base import MsgDispatcherBase
from nni.runtime.tuner_command_channel import CommandType

from ..common.files import read_json
from ..errors import NadsError
from ..run.closing import closing_words
from ..run.folder import ASSEMBLE, SEARCH, Run
from ..settings import Settings
from .gpus import check_local_gpus
from .hosts import Hosts
from .manager import NO_LIMIT, Manager, escaped, parameters_in, unescaped

log = logging.getLogger("nni.nads")  # NNI sends its own loggers to dispatcher.log

ATTEMPTS = 2


def architectures_file(run: Run) -> Path:
    """Return the file in which the search's trial leaves the architecture of each member."""
    return run.folder / SEARCH / "members.json"


class StagingTuner(MsgDispatcherBase):
    """Runs named tasks as trials, each once the tasks before it are done, and then ends.

    It speaks NNI's protocol directly, as NNI's own Hyperband does. A plain `Tuner` cannot end an
    experiment with a cause, and never hears of the end of a trial that was resumed.
    """

    def __init__(self, **arguments: Any) -> None:
        # NNI would show an error raised here only as "did not connect", so checking waits.
        super().__init__()
        self.arguments = arguments
        self.locks = ExitStack()  # until the experiment ends
        self._lock = threading.Lock()  # the ends of trials arrive on a second thread
        self._ids = itertools.count()
        self._running: dict[int, str] = {}
        self._over: set[int] = set()  # the trials that have ended
        self._succeeded: set[str] = set()
        self._failures: Counter[str] = Counter()
        self._ended = False

    def start(self, base: Path) -> None:
        """Check the arguments, with relative paths taken from `base`."""
        raise NotImplementedError

    def ready(self, succeeded: set[str]) -> list[str]:
        """Return the tasks that may run now. An empty list means that the work is done."""
        raise NotImplementedError

    def parameters(self, task: str) -> dict[str, Any]:
        """Return the JSON values that the task's trial is given."""
        raise NotImplementedError

    def failure(self, task: str) -> Path:
        """Return the file in which the task's trial leaves the cause of its failure."""
        raise NotImplementedError

    def final_message(self) -> str:
        raise NotImplementedError

    def run(self) -> None:
        with self.locks:  # after a stop too: locks cannot be released once Python shuts down
            super().run()

    def command_queue_worker(self, command_queue: Queue) -> None:
        """Process commands as NNI does, but notice a stop at once and not after three seconds."""
        while not self.stopping:
            with suppress(Empty):
                self.process_command(*command_queue.get(timeout=0.1))

    def process_command(self, command: CommandType, data: Any) -> None:
        with self._lock:
            try:
                if not self._ended:
                    super().process_command(command, data)
            except Exception as error:  # left to NNI, it would hang the experiment
                self._ended = True
                self.locks.close()
                log.error(error, exc_info=not isinstance(error, NadsError))
                self.report_error(str(error))  # nnictl prints it

    def handle_initialize(self, data: Any) -> None:
        self.manager = Manager.of_this_tuner()
        self._hosts = Hosts(self.manager)
        if self.manager.is_local:
            check_local_gpus(self.manager.config)
        self.start(self.manager.code_directory)
        self.manager.limit_trials(NO_LIMIT)  # users should not have to count stages and retries
        self.send(CommandType.Initialized, "")

    def handle_add_customized_trial(self, data: list[dict[str, Any]]) -> None:
        """Track the interrupted trials that the manager itself restarts after `nnictl resume`."""
        for trial in data:
            # On a busy machine, one may have ended before the manager tells of its start.
            if isinstance(trial["parameter_id"], int) and trial["parameter_id"] not in self._over:
                self._running[trial["parameter_id"]] = unescaped(trial["parameters"])["task"]
        self._ids = itertools.count(
            1 + max([*self._running, *self._over, len(self.manager.trials())])
        )

    def handle_request_trial_jobs(self, data: int) -> None:
        self._advance()

    def handle_trial_end(self, data: dict[str, Any]) -> None:
        if isinstance(number := nni.load(data["hyper_params"])["parameter_id"], int):
            self._over.add(number)
        if (task := self._running.pop(number, None)) is None:
            return
        if data["event"] == "SUCCEEDED":
            self._succeeded.add(task)
        elif data["event"] == "USER_CANCELED" and self._hosts.lost:
            log.warning(f"{task} was lost with its host, and starts again.")
        else:
            self._failures[task] += 1
            log.warning(f"{task} failed: {self._cause(task, data['event'])}")
            if self._failures[task] >= ATTEMPTS:
                raise NadsError(f"{task} failed twice: {self._cause(task, data['event'])}")
        self._advance()

    def handle_ping(self, data: Any) -> None:
        """Check the remote hosts. The manager sends a ping every few seconds."""
        if self._running:
            self._hosts.check_if_due()

    def handle_report_metric_data(self, data: Any) -> None:
        """Ignore metrics, which are for the web UI. The trials' results are passed in files."""

    def handle_update_search_space(self, data: Any) -> None:
        """Ignore NNI's search space, since architectures are searched inside a trial."""

    def handle_import_data(self, data: Any) -> None:
        """Ignore the earlier trials of a resumed experiment, since all state is on disk."""

    def _advance(self) -> None:
        """Submit the tasks that are ready, or end the experiment if none is left."""
        ready = self.ready(self._succeeded)
        waiting = [task for task in ready if task not in self._running.values()]
        # The manager queues them, and runs `trialConcurrency` at a time. From its queue, a trial
        # could go to a host that is gone, so those for hosts wait here.
        if self._hosts.alive:
            waiting = waiting[: max(0, self.manager.concurrency() - len(self._running))]
        if waiting:
            self._hosts.check_now()
        for task in waiting:
            self._running[number := next(self._ids)] = task
            common = {"task": task, "manager": self.manager.url_for_trials}
            trial = {
                "parameter_id": number,
                "parameter_source": "algorithm",
                "parameter_index": 0,
                "parameters": escaped(common | self.parameters(task)),
            }
            self.send(CommandType.NewTrialJob, nni.dump(trial))
        if not ready and not self._running:
            self._ended = True
            log.info(self.final_message())
            with suppress(OSError):  # the terminal that started nnictl may be gone
                print(self.final_message(), flush=True)
            self.locks.close()
            self.manager.limit_trials(len(self.manager.trials()))

    def _cause(self, task: str, event: str) -> str:
        if self.failure(task).exists():
            return self.failure(task).read_text(encoding="utf-8")
        return f"its trial ended as {event} and left no cause. See the trial's stderr."


class NadsTuner(StagingTuner):
    """An NNI tuner that fits a detector, with one trial for each stage of the fit.

    It runs the search, then the members side by side, and then their assembly into a detector.
    NNI constructs it from the config's `classArgs`, and relative paths in those start at
    `trialCodeDirectory`.

    Args:
        data: The normal items: a folder, an array file or a named set such as "digits:train".
        out: The run folder, by default "runs/nads". The same settings resume it.
        **settings: Any other key of docs/settings.md, such as `members` or `false_alarm_rate`.

    Example:
        This is the config of a YAML file, in Python. `nni.Experiment(config).run(8080)` runs it.

        >>> from nni.experiment import CustomAlgorithmConfig, ExperimentConfig
        >>> config = ExperimentConfig("local", search_space={}, trial_concurrency=2)
        >>> config.trial_command = "python -m nni_nads.experiment.trial"
        >>> config.tuner = CustomAlgorithmConfig(
        ...     class_name="nni_nads.NadsTuner",
        ...     code_directory=".",
        ...     class_args={"data": "digits:train", "out": "runs/digits", "members": 2},
        ... )
        >>> Run(Settings.parse(config.tuner.class_args)).members  # each gets a trial
        ['member-0', 'member-1']
    """

    def start(self, base: Path) -> None:
        settings = Settings.parse({"out": "runs/nads"} | self.arguments).anchored(base)
        if settings.data is None:
            raise NadsError("Name the normal images with the setting `data`.")
        self.nads = Run(settings)
        self.locks.enter_context(self.nads.claimed())
        log.info(f"The run folder is {self.nads.folder}.")
        before = (parameters_in(t) for t in self.manager.trials() if t["status"] == "SUCCEEDED")
        if self.nads.is_done(SEARCH) and any(trial["task"] == SEARCH for trial in before):
            self._succeeded.add(SEARCH)  # this experiment is resumed, and has checked its data

    def ready(self, succeeded: set[str]) -> list[str]:
        members = [stage for stage in self.nads.members if not self.nads.is_done(stage)]
        # With members left, even a finished search has its trial: that checks the data.
        if members or not self.nads.is_done(SEARCH):
            return members if SEARCH in succeeded else [SEARCH]
        return [] if ASSEMBLE in succeeded else [ASSEMBLE]

    def parameters(self, task: str) -> dict[str, Any]:
        peers = min(self.manager.trials_sharing_cores, len(self.nads.members))
        given = {"run": str(self.nads.folder), "peers": peers if task in self.nads.members else 1}
        drawn = read_json(path) if (path := architectures_file(self.nads)).exists() else {}
        return given | ({"architecture": drawn[task]} if task in drawn else {})

    def failure(self, task: str) -> Path:
        return self.nads.failure(task)

    def final_message(self) -> str:
        return closing_words(self.nads)
