"""A trial: fit a small NADS detector to the data named, and report its held-out WAIC."""

import sys

import nni

from nni_nads import Detector
from nni_nads.errors import DivergedError

# Short runs, on pixels: WAIC compares only between densities of the same input.
SMALL = {"features": "none", "members": 3, "search_steps": 30, "member_steps": 100}

settings = SMALL | nni.get_next_parameter()
try:
    detector = Detector(preset="quick", seed=0, **settings).fit(sys.argv[1])
except DivergedError as error:
    print(error, file=sys.stderr)
    nni.report_final_result({"default": float("nan"), "state": "diverged"})
else:
    nni.report_final_result(detector.metrics_["held_out_waic"])
