"""The tuned constants of the ensemble.

Those that affect forecasts were chosen by the error and the interval score on the development sets of
docs/benchmarks.md. `python -m benchmarks.forecast_ablation` measures the contribution of each component.
"""

import numpy as np

# Sampling of curves. Round values: finer or longer sampling costs time and gains nothing.

KNOTS_PER_DECADE = 10
DECADE_COUNT = 6
FIRST_TURN = 30
"""Losses before this turn carry little information about later ones."""
MIN_SEED_COUNT = 3
"""Fewer training seeds give no estimate of the scatter between seeds."""
GROUP_SIZE_RATIO = 1.5
"""An earlier horizon gets its own training group if this many times more seeds are tracked to it."""

# The prior of the Gaussian processes. Each range is sampled log-uniformly, and was widened until the error
# stopped falling. Variances are relative to that of the Ornstein-Uhlenbeck term.

CORRELATION_TIMES = 0.35, 3
LEVEL_VARIANCES = 0.2, 150
WALK_VARIANCES = 3e-4, 100
TREND_VARIANCES = 3e-5, 15
TREND_LENGTH = 9
"""The correlation time of the slope of a seed's deviation."""
LEVEL_GROWTH = 0.06
"""The typical rate at which the level grows or shrinks with time."""
TIME_PER_LOSS, TIME_PER_E_FOLD = 0.54, 0.06
"""The processes' time per typical loss of the mean curve in an e-fold of turns, and per e-fold itself."""

# The weights of the components, chosen for minimum error.

EVIDENCE_DECAY = 0.8
"""The e-folds of turns over which the evidence of early turns decays."""
PROCESS_ODDS = 10
"""The prior odds of the processes' own forecast against all reservoir corrections together."""

# The reservoir, chosen for minimum error on the Hénon map.

LEAK, SPECTRAL_RADIUS, INPUT_SCALING, BIAS_SCALING = 0.4, 0.8, 1.3, 1.2
INPUT_KNOT_COUNT = 25
RIDGES = np.append(np.inf, np.geomspace(1e-4, 1e2, 13))
"""As fractions of the states' variance. The first gives no correction."""

# The minimum over angles, by regression on the development rings.

WEIBULL_MODULUS = 10
"""The order of the soft minimum. A ray's later border scatters by about a tenth."""
SOFT_MINIMUM_WEIGHT = 0.5
"""The fraction of the gap to the soft minimum that closes."""

# Intervals, by the interval score of each seed and of the minimum over seeds.

KERNEL_SEEDS = 4
"""The weight of the kernels' variance, in training seeds."""
SCATTER_EXPONENT, MAX_SCATTER_RATIO = 4, 1.25
"""A seed's scatter grows as this power of its DA, up to this multiple of the mean DA."""
SKEWNESS = 0.5
"""A drop's skewness divided by its coefficient of variation, capped at 1. A Poisson count has 1."""
SLOPE_VARIANCE = 0.2
"""The variance of the slope of the error on a seed's level, both in standard deviations."""
MAX_SELECTION_ERROR = 1.6
"""The maximum error from training on the lowest seeds, in standard deviations of the scatter."""
SELECTION_SLOPE = 0.5
"""That error as a fraction of a seed's height above the highest training seed."""
SELECTION_BIAS = 0.25
"""The fraction of that error by which the forecast of a seed beyond `SELECTION_Z_SCORE` is too high."""
SELECTION_Z_SCORE = 3
"""The z-score, among the training seeds, above which a level or a past drift suggests such a selection."""
FALLBACK_SCATTER = 0.3
"""The scatter assumed with fewer than `MIN_SEED_COUNT` seeds, as a fraction of the drop."""

# Extrapolation, chosen for minimum error with no long seed, and for coverage on every development set.

TURN_SCALE = 1e-4
"""N_s of the law. The plain law's N_s = 1 flattens too early, which overestimates the DA."""
SLOPE_DECAY, NOISE_DECAY = 0.8, 1.5
"""The e-folds of turns over which a curve's slope, and the size of its steps, are averaged."""
KAPPA_MEAN, KAPPA_STD = 0.6, 0.6
"""A loss of 7 ± 7% per decade. It matters only for a curve too short to show its own slope."""
LAW_ERROR_FRACTION, LAW_DOF = 0.45, 10
"""The error of the law as a fraction of the drop, common to all seeds, and its degrees of freedom."""
STEP_VARIANCE_FRACTION = 0.5
"""The fraction of the variance of a curve's past steps that enters its interval."""
MIN_STEP_VARIANCE = 2e-4
"""The minimum variance of ln D per unit of ln ln N: even a curve that was flat so far may step down."""

# Outlier thresholds: wide enough to accept the seeds of one machine, narrow enough to separate the LHC beams.

MAX_LOG_RATIO = np.log(2)
"""The maximum expected difference in ln D between two seeds of one machine."""
LEVEL_Z_SCORE, SHAPE_Z_SCORE = (6, 60), (4, 14)
"""(a, b): an outlier has a z-score above a + b / seeds, since few seeds underestimate the spread."""
LEVEL_FLOOR, SHAPE_FLOOR = 0.15, 0.025
"""Differences in ln D that never make an outlier, however similar the training seeds are."""
FALLBACK_FLOOR_FACTOR = 4
"""The factor on those floors with fewer than `MIN_SEED_COUNT` training seeds."""
SEPARATION_Z_SCORE, SEPARATION_FLOOR = 2, 0.005
"""The gap that separates two machines: in standard deviations of their seeds, and its minimum in ln D."""
MIN_SEPARATION_SEEDS = 8
"""The number of seeds needed to estimate the spread against which that gap is measured."""
