"""Fit a cluster profile to nccl-tests output, or to timings of the running job."""

from redist.calibration.profile import Fit, fit_live, fit_logs

__all__ = ["Fit", "fit_live", "fit_logs"]
