"""Nothing is lost, and nothing is silently mixed up."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from nni.nas.space import model_context
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nni_nads import Detector, NadsError
from nni_nads.common import hardware
from nni_nads.common.files import read_json, write_json
from nni_nads.errors import DivergedError
from nni_nads.figures.board import Board
from nni_nads.method.members import learned_distribution
from nni_nads.method.plan import build_space
from nni_nads.pipeline.planning import read_plan
from nni_nads.pipeline.stages import fit, run_stage
from nni_nads.run.closing import closing_words
from nni_nads.run.folder import Run
from nni_nads.search.distribution import ArchitectureDistribution
from nni_nads.settings import Settings

DATA = "digits:train@0"


@pytest.fixture
def new_run(tiny, tmp_path):
    def make(name="run", **settings):
        return Run(
            Settings.parse(
                tiny | {"data": DATA, "objective": "likelihood", "out": tmp_path / name} | settings
            )
        )

    return make


def weights(run):
    return (run.detector / "weights.safetensors").read_bytes()


class Interrupted(Exception):
    pass


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"estimator": "relaxed", "warm_start": False, "optimizer": "adam"},
        {"strategy": "darts"},
        {"strategy": "gumbel-darts"},
    ],
    ids=str,
)
def test_a_run_interrupted_in_every_stage_ends_as_an_undisturbed_one(new_run, settings):
    tasks = (
        ["search", "shared", "member-0"]
        if settings.get("warm_start", True)
        else ["search", "member-0"]
    )
    steps = {"search_steps": 15, "member_steps": 15 * (len(tasks) - 1), "shared_training": 0.5}
    settings = settings | steps | {"members": 1}
    fit(calm := new_run("calm", **settings))
    seen = []

    def interrupt_once(progress):
        seen.append((progress.task, progress.done))
        if progress.figures and progress.done == 10 and seen.count(seen[-1]) == 1:
            raise Interrupted

    troubled = new_run("troubled", **settings)
    for _ in tasks:
        with pytest.raises(Interrupted):
            fit(troubled, watch=interrupt_once)
    fit(troubled, watch=interrupt_once)
    assert weights(troubled) == weights(calm)
    assert (
        troubled.weights("search", "pixels").read_bytes()
        == calm.weights("search", "pixels").read_bytes()
    )
    assert all(seen.count((f"{task} pixels", 5)) == 1 for task in tasks)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("stored").glob("format-*")), ids=lambda p: p.name
)
def test_half_done_runs_of_every_released_format_end_as_they_would_have(
    folder, tmp_path, needs_backbone_of, monkeypatch
):
    needs_backbone_of(folder / "plan.json")
    # As when the figures were pinned. A run stores none of these, and goes on with today's.
    monkeypatch.setattr("nni_nads.training.evaluator._MIN_WARM_UP", 1)
    monkeypatch.setattr("nni_nads.training.soap._FIRST_STEPS", 0)
    monkeypatch.setattr(
        "nni_nads.extractors.pixels.Pixels.default_scores", ("typicality", "likelihood")
    )
    run, progress = Run.open(shutil.copytree(folder, tmp_path / "run")), []
    fit(run, watch=progress.append)
    expected = json.loads((folder / "expected.json").read_text())
    resumed = next(p for p in progress if p.figures)
    assert [resumed.task, resumed.done] == expected["first_round"]
    assert resumed.figures["bits_per_dim"] == pytest.approx(expected["bits_per_dim"], abs=2e-3)
    detector = Detector.load(run.folder)
    for data, scores in expected.get("scores", {}).items():
        np.testing.assert_allclose(detector.score_samples(data), scores, 1e-2)
    # Where `typicality` decides the default, it magnifies the last digit that training spreads.
    for data, nats in expected.get("likelihoods", {}).items():
        np.testing.assert_allclose(detector.score_samples(data, "likelihood"), nats, atol=1)


def test_a_run_whose_steps_shared_their_cells_keeps_its_search(tmp_path):
    folder = Path(__file__).with_name("stored") / "shared-cells"
    shared = json.loads((folder / "search/pixels.json").read_text())["distribution"]
    fit(run := Run.open(shutil.copytree(folder, tmp_path / "run")))
    detector = Detector.load(run.folder)
    learned = detector.ensemble_.spec.ensembles["pixels"].distribution
    assert len(learned) == 10
    for label, choice in learned.items():
        assert choice["probabilities"] == pytest.approx(
            shared["level0" + label[-7:]]["probabilities"]
        )
    assert (detector.predict("digits:test@1") == -1).mean() > 0.9


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_fit_fails_and_the_same_command_resumes_it(how, new_run, tiny, nads):
    fit(calm := new_run("calm", member_steps=100))
    killed = new_run("killed")
    flags = [
        f"--{key.replace('_', '-')}={value}"
        for key, value in (tiny | {"member_steps": 100, "objective": "likelihood"}).items()
    ]
    words = ["fit", DATA, "--out", str(killed.folder), *flags]
    process = subprocess.Popen(
        [sys.executable, "-c", "from nni_nads.cli import main; main()", *words]
    )
    while not killed.checkpoint("member-0", "pixels").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    assert "Another process is working" in nads(*words)[2]
    process.send_signal(how)
    process.send_signal(signal.SIGCONT)
    assert process.wait() in (-how, 128 + how)
    assert not killed.detector.exists()
    assert nads(*words)[0] == 0
    assert weights(killed) == weights(calm)


def test_a_full_disk_is_named_and_the_run_resumes_after_it(new_run, monkeypatch):
    fit(calm := new_run("calm", members=1, member_steps=10))
    run, fsync = new_run(members=1, member_steps=10), os.fsync
    for failing in (2, 1, 3, 3):  # the plan, the cache, and files of the stages
        calls = iter(range(1000))

        def full(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        with monkeypatch.context() as patch, pytest.raises(NadsError, match="No space left"):
            patch.setattr(os, "fsync", full)
            fit(run)
    with (run.cache / "pixels.bin").open("r+b") as cache:
        cache.truncate(1000)  # in the middle of a row
    fit(run)
    assert weights(run) == weights(calm)


def test_a_finished_run_repeats_nothing_and_refuses_other_data_or_settings(digits_run, tmp_path):
    run = Run.open(shutil.copytree(digits_run, tmp_path / "moved"))
    progress = []
    fit(run, watch=progress.append)
    assert progress == []

    def changed(**settings):
        return Run(Settings.parse(run.settings.given() | settings))

    assert list(fit(changed(outliers="digits:test@7"))["outliers"]) == ["digits:test@7"]
    with pytest.raises(NadsError, match="started with members=2, not 3"):
        fit(changed(members=3))
    with pytest.raises(NadsError, match="data has changed"):
        fit(changed(data="digits:train@2-3"))
    assert weights(run) == weights(Run.open(digits_run))


def test_a_folder_of_other_files_is_not_taken_over(new_run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(NadsError, match="not empty"):
        fit(new_run("."))


def test_a_nan_loss_is_named_and_finished_stages_stay(new_run):
    run = new_run(strategy="uniform", learning_rate=1e4)
    with pytest.raises(DivergedError, match="lower learning_rate"):
        fit(run)
    assert run.is_done("search")


def test_darts_gives_seeds_of_one_architecture_and_nads_gives_several(new_run, digits_run):
    fit(darts := new_run(strategy="darts", member_steps=5))
    first, second = Detector.load(darts.folder).ensemble_.spec.ensembles["pixels"].members
    assert first == second
    assert len({darts.weights(stage, "pixels").read_bytes() for stage in darts.members}) == 2
    first, second = Detector.load(digits_run).ensemble_.spec.ensembles["pixels"].members
    assert first != second


def test_the_papers_weights_are_normalised_probabilities(new_run):
    metrics = fit(run := new_run(weighting="probability", members=3, member_steps=5))
    spec = Detector.load(run.folder).ensemble_.spec.ensembles["pixels"]
    table = learned_distribution(run, "pixels").probabilities
    p = np.array(
        [
            np.prod([table[k][v] for k, v in a.items()])
            for a in [flow.architecture for flow in spec.members]
        ]
    )
    assert spec.weights == pytest.approx(p / p.sum())
    assert metrics["views"]["pixels"]["effective_size"] == pytest.approx(p.sum() ** 2 / (p @ p))


def test_tensorboard_has_every_picture_and_curve(digits_run):
    def tags(stage):
        found = EventAccumulator(str(digits_run / "tensorboard" / stage)).Reload().Tags()
        return {
            tag for kind in ("scalars", "images", "histograms", "tensors") for tag in found[kind]
        }

    curves = {"mean_bits_per_dim", "temperature", "entropy_nats"}
    assert tags("search/pixels") >= {f"2_search/{name}" for name in curves}
    assert tags("search/pixels") >= {"operation_probabilities", "likeliest_cells"}
    assert "likeliest_architecture/text_summary" in tags("search/pixels")
    assert min(tags("member-1/pixels")).startswith("1_main/")
    assert "1_main/held_out_bits_per_dim" in tags("member-1/pixels")
    assert tags("assemble") >= {"samples", "4_scores/waic/inliers"}
    assert "5_precision_and_recall/waic/outliers 0 digits:test@2-9" in tags("assemble")

    def last(stage, tag):
        return EventAccumulator(str(digits_run / "tensorboard" / stage)).Reload().Scalars(tag)[-1]

    searched = last("search/pixels", "1_main/waic_bits_per_dim").value
    assert read_json(digits_run / "search/done.json")["waic"] == pytest.approx(searched)  # NNI's
    assert -4.5 < searched < last("assemble", "3_final/held_out_waic_bits_per_dim").value < 0
    assert (
        EventAccumulator(str(digits_run / "tensorboard/assemble"))
        .Reload()
        .PluginTagToContent("hparams")
    )


def test_a_run_ends_with_its_figures_and_an_architecture_that_nni_can_build(digits_run):
    run = Run.open(digits_run)
    architecture = read_json(run.architecture("pixels"))
    plan = read_plan(run)
    with model_context(architecture):
        flow = build_space(plan.flows["pixels"], plan.input.shape)
    assert not flow.simplify()
    text, metrics = closing_words(run), read_json(run.metrics_file)
    (scores,) = metrics["outliers"].values()
    assert f"{scores['default']['auroc']:.3f}" in text and f"{metrics['held_out_waic']:.3f}" in text
    assert all(operation in text for operation in architecture.values())


def test_recomputing_starts_by_itself_when_memory_is_short(new_run, monkeypatch):
    chosen = []
    monkeypatch.setattr(
        "nni_nads.flow.chain._Replay.__del__", lambda _: chosen.append(1), raising=False
    )
    for name, memory in (("roomy", 2**34), ("tight", 2**16)):
        monkeypatch.setattr(hardware, "memory", lambda memory=memory: memory)
        monkeypatch.setattr("nni_nads.method.limits.check_memory", lambda *_: None)
        with (run := new_run(name)).claimed():
            run_stage(run, "search")
        assert bool(chosen) == (name == "tight")


DDP = """
import torch
from nni_nads import Detector
from nni_nads.method import fit

FORKED = {"start_method": "forkserver"}

class SaveLogits(fit.OrderLogits):
    def on_train_end(self, trainer, module):
        torch.save(module.sampler.logits.data.cpu(), f"logits{trainer.global_rank}.pt")

if __name__ == "__main__":
    # A fork server's ranks get their work by pickle too, and the six share one import of torch.
    start = torch.multiprocessing.start_processes
    torch.multiprocessing.set_forkserver_preload(["nni_nads.method.fit", "search_spaces.glow"])
    torch.multiprocessing.start_processes = lambda *a, **k: start(*a, **k | FORKED)
    fit.OrderLogits = SaveLogits
    Detector(out="run", devices=2, features="none", **SETTINGS).fit("digits:train@0")
"""


def test_ddp_on_two_processes_keeps_the_logits_equal(tiny, tmp_path):
    (tmp_path / "ddp.py").write_text(f"SETTINGS = {tiny | {'members': 1, 'recompute': True}}{DDP}")
    on_the_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "ddp.py"], cwd=tmp_path, env=on_the_cpu, check=True)
    first, second = (torch.load(tmp_path / f"logits{rank}.pt") for rank in range(2))
    assert torch.equal(first, second)
    assert first.abs().max() > 0.01
    stored = learned_distribution(Run.open(tmp_path / "run"), "pixels").probabilities
    for choice, logits in zip(stored.values(), first, strict=True):
        np.testing.assert_allclose([*choice.values()], logits[: len(choice)].softmax(0), 1e-4)
    member = json.loads((tmp_path / "run/member-0/done.json").read_text())
    final = json.loads((tmp_path / "run/metrics.json").read_text())["views"]["pixels"]
    assert final["bits_per_dim"] == pytest.approx(member["held_out_bits_per_dim"], abs=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_detector_trained_on_a_gpu_scores_alike_on_a_cpu(new_run, precision, monkeypatch):
    torch.cuda.reset_peak_memory_stats()
    fit(run := new_run(precision=precision))
    assert torch.cuda.max_memory_allocated() > 0
    on_gpu = Detector.load(run.folder).score_samples("digits:test", "likelihood")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_cpu = Detector.load(run.folder).score_samples("digits:test", "likelihood")
    assert np.corrcoef(on_gpu, on_cpu)[0, 1] > 0.999


def test_a_damaged_run_is_not_taken_for_a_finished_one(digits_run, tmp_path):
    run = Run.open(shutil.copytree(digits_run, tmp_path / "run"))
    (run.detector / "weights.safetensors").write_bytes(weights(run)[:-100])
    with pytest.raises(NadsError, match=r"weights\.safetensors is missing or damaged"):
        fit(run)
    run.plan_file.unlink()
    with pytest.raises(NadsError, match=r"plan\.json is missing"):
        fit(run)


def test_a_full_disk_under_tensorboard_is_named(tmp_path):
    board = Board(tmp_path)
    board.path = Path("/dev/full")
    with pytest.raises(NadsError, match="No space left"):
        board.scalars({"loss": 1.0}, 0)


def test_too_many_devices_are_refused_while_that_can_be_corrected(new_run):
    with pytest.raises(NadsError, match="devices is 5000"):
        fit(run := new_run(devices=5000))
    assert not run.plan_file.exists()


def test_members_that_train_apart_differ_while_other_architectures_are_likely(new_run):
    with (
        run := new_run(members=4, depth=1, member_steps=1, strategy="uniform", space="glow")
    ).claimed():
        run_stage(run, "search")
        # One edge is open, so four independent draws would repeat more often than not.
        uniform = learned_distribution(run, "pixels").values
        logits = {k: [0] + [-1e4 * (n > 0)] * 8 for n, k in enumerate(uniform)}
        narrow = ArchitectureDistribution(uniform, logits)
        write_json(run.result("search", "pixels"), {"distribution": narrow.to_json()})
        for stage in reversed(run.members):
            run_stage(run, stage)
    drawn = [read_json(run.result(stage, "pixels"))["member"] for stage in run.members]
    assert len({str(member["architecture"]) for member in drawn}) == 4
