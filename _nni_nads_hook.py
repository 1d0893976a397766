"""An import hook that makes NNI start our experiments, and no others, on loopback alone.

NNI's manager listens before it starts a tuner, and NNI loads no plugin earlier. So a .pth file (see
setup.py) imports this module as Python starts. It stands outside the package and imports nothing,
so that other programs neither wait for `nni_nads` nor find it imported.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


# Imports a module as NNI's dispatcher does, and prints whether it has nothing to do with nni_nads.
_PROBE = """
import importlib, inspect, sys
sys.path.append(sys.argv[1])
module = importlib.import_module(sys.argv[2])
print("foreign:", "nni_nads" not in sys.modules and "nni_nads" not in inspect.getsource(module))
"""


def _is_ours(config: "Any") -> bool:
    """Tell whether the program has imported nni_nads, or the config or its tuner names it."""
    tuners = [tuner for tuner in (config.tuner, config.advisor) if tuner]
    if "nni_nads" in sys.modules or "nni_nads." in repr((tuners, config.trial_command)):
        return True
    config = config.canonical_copy()  # which holds an advisor as its tuner, with an absolute path
    return bool(config.tuner) and _may_use_us(config.tuner)


def _may_use_us(tuner: "Any") -> bool:
    """Tell whether a user's tuner builds on nni_nads, by importing it in another process.

    A tuner that cannot be imported counts as ours, since in doubt the port stays closed.
    """
    import subprocess

    from nni.tools.package_utils import get_algo_meta

    registered = tuner.name and get_algo_meta(tuner.name)
    if tuner.name and (not registered or registered.is_builtin):
        return False
    module = (registered or tuner).class_name.rpartition(".")[0]
    command = [sys.executable, "-P", "-c", _PROBE, str(tuner.code_directory or ""), module]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except subprocess.TimeoutExpired:
        return True
    return b"foreign: True" not in done.stdout


def _hook_experiment(module: "Any") -> None:
    start_manager = module.Experiment._start_nni_manager

    def start(experiment: "Any", port: int, *args: "Any", **kwargs: "Any") -> None:
        if not _is_ours(experiment.config):
            return start_manager(experiment, port, *args, **kwargs)
        from nni_nads.experiment.launch import on_loopback

        with on_loopback(experiment, port):
            start_manager(experiment, port, *args, **kwargs)

    module.Experiment._start_nni_manager = start


def _hook_nnictl(module: "Any") -> None:
    class Experiment(module.Experiment):
        def start(self, port: int, debug: bool, run_mode: "Any") -> None:
            if run_mode is not module.RunMode.Foreground or not _is_ours(self.config):
                return super().start(port, debug, run_mode)
            import atexit

            from nni_nads.experiment.outcome import wait_for_failure

            atexit.register(self.stop)
            super().start(
                port, debug, module.RunMode.Detach
            )  # which keeps the log off the terminal
            sys.exit(wait_for_failure(self))

    module.Experiment = Experiment


_HOOKS = {"nni.experiment.experiment": _hook_experiment, "nni.tools.nnictl.launcher": _hook_nnictl}


class _AfterImport:
    """An import finder that runs each of `_HOOKS` right after its module is imported."""

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name not in _HOOKS:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), _HOOKS[name](module))
        return spec


sys.meta_path.insert(0, _AfterImport())
for _name in _HOOKS.keys() & sys.modules.keys():
    _HOOKS[_name](sys.modules[_name])
