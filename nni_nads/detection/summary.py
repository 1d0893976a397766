"""What a stored detector is, for `nads info` and the report."""

from typing import Any

from . import conformal
from .spec import DetectorSpec


def summary(spec: DetectorSpec) -> dict[str, Any]:
    """JSON values. What does not apply, or was not recorded, is None."""
    inspection, reading = spec.inspection, spec.input.reading
    calibration, rate = conformal.above_rounding(spec.calibration["default"]), spec.false_alarm_rate
    searched = inspection or spec.whole
    members = [str(member) for member in searched.members] if searched else []
    members += [f"{len(own.weights)} flows on {view}" for view, own in spec.ensembles.items()]
    return {
        "format": spec.format,
        "version": spec.version,
        "fitted": spec.fitted,
        "data": spec.settings.get("data"),
        "objective": "defects" if searched else "likelihood",
        "backbone": spec.input.backbone and spec.input.backbone.name,
        "shape": [3, *inspection.optics.typical] if inspection else list(spec.input.shape),
        "pixel_range": reading.levels and [reading.levels.low, reading.levels.high],
        "columns": reading.columns and list(reading.columns),
        "has_region": reading.region is not None,
        "smallest_defect": inspection and inspection.smallest_defect,
        "members": members,
        "scores": list(spec.calibration),
        "false_alarm_rate": rate,
        "threshold": conformal.threshold(calibration, rate),
        "calibration_items": spec.estimate.items if spec.estimate else len(calibration),
        "calibrated": spec.calibrated,
        "estimate": spec.estimate and spec.estimate.note,
        "updates": [update.model_dump() for update in spec.updates],
        "settings": spec.settings,
    }
