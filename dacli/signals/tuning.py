"""The tuned constants of early warning, chosen on benchmarks/signals.py and SKAB's valve1 files."""

MIN_REFERENCE_ROWS, HORIZON_ROWS = 200, 1200
"""A reference's minimum length, and the length to which the slope and curvature of a shorter one extend."""
MIN_ROWS, FOLD_COUNT = 32, 4
"""The reference values that a signal needs, and the parts that are held out in turn."""
MAX_ORDER, ROWS_PER_ORDER, MAX_FIT_ROWS = 16, 5, 20_000
"""An autoregression's highest order, the complete rows that it needs per order, and the most that it uses."""
RIDGES, MIN_RELATION_GAIN = (1e-6, 1e-4, 1e-2, 1e-1, 1.0), 2.0
"""The penalties tried for a regression on other signals, and the factor by which it must cut the variance."""
TESTS, MAX_WINDOW = ((1, False), (4, False), (16, False), (16, True)), 16
"""Each test's window in rows, and whether it averages the magnitudes of increments, which finds noise."""
RELEASE_RATIO, MAX_HOLD_ROWS, FALSE_ALARM_ROWS = 0.4, 64, 8
"""An alarm ends at this fraction of its threshold, or after so many rows below it; a false one's length."""
MIN_SHIFT = 1.5
"""The lowest threshold of a mean, relative to the RMS of its terms. Healthy signals wander by less."""
CLIP_QUANTILE, CLIP_FACTOR = 0.99, 2.0
"""Windows clip their input at this multiple of this quantile, so that one spike cannot fill them."""
SAMPLE_COUNT_BIAS, MIN_DOF = 8.0, 3.0
"""What centring adds to a count of independent samples, and the fewest degrees of freedom: about 60 σ."""
MAX_DRIFT_SAMPLES, MIN_DRIFT_RATIO, MIN_PERIODIC_CORRELATION = 10.0, 2.0, 0.45
"""A drifting signal's window means have fewer independent samples, over this multiple of the variance of
white noise, and an autocorrelation that never returns to this value."""
RESOLUTION, MAX_SCORE = 1e-6, 1000.0
"""The fraction of a signal's scale that is rounding error, and the score of a change in a constant."""
PRIOR_ALARM_WEIGHT = 1.25
"""Of signals whose relation is broken, one that another test has just flagged is preferred by this factor."""
MIN_PAIR_CORRELATION = 0.9
"""Above this partial correlation of two signals, a note says that a departure may be either's."""
