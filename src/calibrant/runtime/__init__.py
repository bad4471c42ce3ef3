"""Load and apply a saved calibrator, with NumPy as the only dependency."""

from calibrant.runtime.api import SavedCalibrator, load

__all__ = ["SavedCalibrator", "load"]
