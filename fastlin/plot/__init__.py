"""Pictures of fits. Each function takes `ax=`, returns the axes, and never calls `show()`.

Each call takes the next colour of matplotlib's cycle, so models on the same axes can be told
apart. `title`, `xlabel` and `ylabel` set those texts, and stay plain text. Further keywords,
such as `color`, `label` or `alpha`, are passed to `Axes.plot`.
"""

from fastlin.plot.curves import cv, loss, path
from fastlin.plot.estimates import coefficients
from fastlin.plot.fits import fit, qq, residuals

__all__ = ["coefficients", "cv", "fit", "loss", "path", "qq", "residuals"]
