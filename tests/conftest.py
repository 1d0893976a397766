import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def perturb():
    """Move a new model off its start, where every coupling is the identity and hides its cell."""

    def apply(model, scale=0.05):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(scale * torch.randn_like(parameter))
        return model

    return apply


@pytest.fixture
def at_random():
    """A `choose` that picks any operation."""

    def choose(label, candidates):
        return list(candidates.values())[int(torch.randint(len(candidates), ()))]()

    return choose


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
