"""Tuned constants for rank estimation, beam moments, hot pixels, novelty and the surrogate's limits.

A constant without a derivation was chosen on the development cases of benchmarks/camera.py.
"""

# Rank estimation
ERROR_TOLERANCE = 0.01
"""The smallest rank is chosen whose cross-validated squared error is within this fraction of the minimum."""
MIN_SHARED_VARIANCE = 0.05
"""A column is independent if the others predict a smaller fraction of its variance."""
NEGLIGIBLE_VARIANCE = 1e-5
"""The fraction of the variance that may stay unexplained in noise-free data."""

# Moments
WINDOW_SIGMAS = 4.0
"""The half-width of the window around the beam. It biases a Gaussian's rms size by 0.05%."""
PEAK_SIGMAS = 6.0
"""The signal-to-noise ratio at which a peak is a beam. Gaussian noise reaches it in one frame of 10⁶."""
MIN_BEAM_FRACTION = 0.25
"""A data set shows a beam if this fraction of its rows has a peak, and no dip of a quarter of its height."""
MIN_GREY_LEVELS = 20
"""A frame with at most this many distinct values can have a flat top without being saturated."""

# Hot pixels
HOT_SIGMAS = 6.0
"""The minimum excess of a hot pixel in units of the frame's noise, as for `PEAK_SIGMAS`."""
HOT_RANGES = 4.0
"""Its additional excess in units of its neighbours' range. A Gaussian spot of 0.7 pixels rms stays below."""
HOT_FRAME_FRACTION = 1 / 3
"""A pixel that is hot in this fraction of the frames is replaced in all, even where the beam covers it."""

# Novelty
REFERENCE_ROWS = 500
"""The training rows that a model stores for comparison. The time to score a row grows with this."""
RARE_FRACTION = 0.05
"""A group of up to this fraction of the training rows can be unusual. A larger one is a regime."""
TAIL_WIDTHS = 5.0
"""A score's limit is its median plus this many times the distance to its 90% quantile. Beyond it lie
10⁻¹⁰ of a normal distribution, 0.02% of an exponential one, and 0.4% of a log-normal one with σ = 1."""
MIN_DISTANCE_RATIO = 2.5
"""A row can be unusual only if its distance is this many times that of its neighbours."""
MIN_SPACING = 0.1
"""A floor on the distance between rows, which may repeat, in units of their rms distance from the mean."""
MIN_INPUT_SPACING = 0.3
"""The same for a surrogate's inputs, so that a value between two of three scan steps is not unusual."""
RIDGE = 1e-5
"""A floor on the variance of any direction in the Mahalanobis distance, as a fraction of the largest."""
MOMENT_TAILS = 4.0
"""A moment's margin beyond the `RARE_FRACTION` quantile is this many times the distance from the quartile,
and at least the interquartile range. That is 5.5 σ in a normal distribution, and less in a bounded one."""
MIN_CENTROID_SHIFT = 0.15
"""A floor on the margin of a centroid, in rms sizes."""
MIN_RELATIVE_CHANGE = 0.2
"""A floor on the relative margin of an intensity or size."""
NO_BEAM_FRACTIONS = (0.02, 0.25)
"""The no-beam intensity is 3 σ below the median, clipped to these fractions of the median."""
BRIGHT_SIGMAS = 20.0
"""If 90% of the peaks exceed this signal-to-noise ratio, a shot without a peak has no beam."""
MAX_SATURATED_FRACTION = 1 / 3
"""If a larger fraction of the training rows has a flat top, saturation is not tested."""
SMALL_SAMPLE_ROWS = 10
"""Limits from the quantiles of n rows are widened by the factor 1 + this / n, as they are uncertain."""

# Rows excluded from a fit
TAIL_FACTOR = 3.0
"""If n rows have a novelty of 1 to 2, the tail ends at this times √n. Even a tail that falls as the inverse
square, and has no finite variance, is expected to have only 0.15 rows beyond."""
MIN_CLASS_ROWS = 3
CLASS_RADIUS = 3.0
"""A rare class has `MIN_CLASS_ROWS` rows within this many times the rms radius of the ordinary rows."""
CLASS_WIDTH = 0.2
"""Or within this fraction of their distance from those rows, if they differ in more than one column."""

# A surrogate's limits
RANGE_ROWS = 4
"""An input may exceed its training range by the span of this many outermost values: 4% for 100 uniform."""
RANGE_MARGIN = 0.05
"""A floor on that margin, as a fraction of the range."""
LATENT_MARGIN = 0.25
"""A component of compressed inputs may exceed its range by this fraction of the widest range."""
ERROR_NEIGHBOURS = 10
"""The local error at an input is the mean over this many nearest pairs."""
MIN_LOCAL_ERROR = 0.3
"""A floor on the local error, as a fraction of the mean over all pairs."""
ERROR_MARGIN = 1.5
"""An inversion's error ratio to the local error may be this many times the largest of any ordinary pair."""
MIN_ERROR_LIMIT = 0.01
"""A floor on the error limit, as a fraction of the outputs' standard deviation."""
