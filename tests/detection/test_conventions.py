"""`Detector` as scikit-learn expects it."""

import io
import pickle

import joblib
import numpy as np
import pandas
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from nni_nads import Detector, NadsError

FAST = {"objective": "likelihood", "members": 1, "member_steps": 1}
FAST |= {"depth": 1, "width": 16}
TOO_FEW = "It fits on fewer than the 19 rows that training, validation and calibration need."
OPEN_SETTINGS = "The settings beyond the first five come as **settings."
EXPECTED_FAILURES = {
    "check_no_attributes_set_in_init": OPEN_SETTINGS,
    "check_do_not_raise_errors_in_init_or_set_params": OPEN_SETTINGS,
    "check_n_features_in_after_fitting": TOO_FEW,
    "check_estimators_nan_inf": "A row with NaN is an unreadable item: left out, or an outlier.",
    "check_classifier_data_not_an_array": TOO_FEW,
    "check_fit2d_1sample": TOO_FEW,
    "check_fit2d_1feature": TOO_FEW,
    "check_dtype_object": "What is no number raises NadsError, a ValueError, and no TypeError.",
    "check_estimators_empty_data_messages": "An empty array is refused in our own words.",
}


@pytest.mark.cpu  # they allow a batch to change a score by 1e-7
@parametrize_with_checks(
    [Detector(false_alarm_rate=0.5, **FAST)], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_settings_are_attributes():
    detector = Detector(members=2)
    assert (detector.members, detector.depth) == (2, 4)
    detector.members, detector.depth = 3, 1
    assert detector.get_params().items() >= {"members": 3, "depth": 1}.items()
    assert not hasattr(detector, "memebers")


def test_columns_are_known_by_name_also_after_saving(tmp_path):
    frame = pandas.DataFrame(np.random.default_rng(0).normal(size=(120, 3)), columns=[*"abc"])
    Detector(false_alarm_rate=np.float32(0.01), **FAST).fit(frame).save(tmp_path)
    detector = Detector.load(tmp_path)
    assert detector.false_alarm_rate == 0.01
    assert detector.feature_names_in_.tolist() == [*"abc"]
    with pytest.raises(NadsError, match="must be in the same order"):
        detector.predict(frame[[*"cab"]])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert (detector.predict(frame.to_numpy()) == detector.predict(frame)).all()


@pytest.mark.parametrize("kept", [0, 5])
def test_an_empty_column_is_named(kept):
    frame = pandas.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=[*"abc"])
    frame.loc[kept:, "b"] = np.nan
    with pytest.raises(NadsError, match="Column 'b' is empty"):
        Detector(**FAST).fit(frame)


@pytest.mark.parametrize("objective", ["likelihood", "defects"])
def test_a_photo_detector_that_has_scored_can_be_pickled(objective, toy_backbone):
    images = np.random.default_rng(0).integers(0, 256, (20, 56, 56), np.uint8)
    settings = FAST | {"objective": objective, "features": toy_backbone, "size": 56}
    detector = Detector(false_alarm_rate=0.5, **settings).fit(images)
    expected = detector.score_samples(images[:3])
    for library in (pickle, joblib):
        library.dump(detector, file := io.BytesIO())
        file.seek(0)
        np.testing.assert_array_equal(library.load(file).score_samples(images[:3]), expected)


def test_without_nni_fit_says_why(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(NadsError, match="x86-64 only"):
        Detector().fit(np.zeros((50, 3)))
