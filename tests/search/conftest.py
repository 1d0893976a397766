import pytest
from nni.nas.experiment import NasExperiment
from nni.tools.nnictl.config_utils import Experiments


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Run NNI's own experiment. Gives the best architecture, or a list of the `top_k` best."""
    # NNI lists each experiment in the home folder that it saw on import, and parses the list often.
    monkeypatch.setattr(Experiments.__init__, "__defaults__", (str(tmp_path),))
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(space, evaluator, strategy, top_k=None):
        experiment = NasExperiment(space, evaluator, strategy)
        experiment.config.experiment_working_directory = str(tmp_path)
        try:
            experiment.run()
            best = experiment.export_top_models(top_k or 1, formatter="dict")
        finally:
            experiment.stop()
        return best if top_k else best[0]

    return run
