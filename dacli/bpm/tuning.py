"""The tuned constants of the turn-by-turn tests. One set serves all machines.

A docstring below several names explains them in order. Its last word says how the values were chosen:

- Derived: from the statistics or the physics that the entry names.
- Hardware: to separate the behaviour of working monitors from faults that a technician would fix.
- Empirical: on the simulated and the measured kicks of `benchmarks/monitors.py`.
"""

# ---- All tests

FALSE_ALARM_RATE = 0.003
"""The probability that one test flags any monitor of a healthy plane with Gaussian noise. Empirical."""
FAULT_SIGMAS = 4.5
"""The limit on a quantity whose scatter is measured: one of 500 exceeds it at FALSE_ALARM_RATE. Derived."""
OUTLIER_SIGMAS, PEAK_SIGMAS = 3.5, 6
"""The limit on a value that a robust fit keeps; and on a maximum, whose tail is longer. Empirical."""
ERROR_MARGIN = 1.2
"""A factor on a limit that is itself estimated from the data. Empirical."""
PEER_RATIO = 4
"""Healthy monitors see the same motion at amplitudes that differ by less than this factor. Hardware."""
SAMPLE_SIZE = 1024
"""Enough turns for a median, which is then accurate to 4%, and enough monitors for the modes. Derived."""
MIN_MONITORS = 4
"""Two monitors determine an oscillation, a third detects a fault, and a fourth locates it. Derived."""
SMALL_RING_SIZE = 40
"""With fewer monitors, the modes cannot represent all beam motion, so spectra are used too. Empirical."""
NOISE_FLOOR, NONLINEAR_FRACTION = 2e-3, 0.01
"""Fractions of the motion: the minimum noise, for noise-free tracking data; and what nonlinear motion may
leave in a residual. Empirical."""

# ---- Assignment of channels to planes

SINGLE_PLANE_FRACTION = 0.2
"""If this fraction of the monitors is empty in one plane only, they are single-plane monitors. Faults empty
under 1% of the LHC's; a ring of single-plane monitors has 50%. Hardware."""
SECOND_PLANE_FRACTION = 0.25
"""The fraction of an array's monitors that must have a second tune to form a second plane. Hardware."""

# ---- Turns with beam

BLANK_FRACTION, BLANK_END_FRACTION = 0.9, 0.25
"""A turn is excluded if this fraction of the monitors has no reading. At either end of the record, the second
fraction applies. Empirical."""
MAX_PADDING, MAX_SHARED_PADDING = 0.1, 0.5
"""The fraction of the record that a healthy monitor may lack at its ends: alone; if another monitor lacks
exactly the same turns. Hardware."""
BEAM_WINDOW = 8
"""Turns in which noise is distinguished from oscillation. Two tunes span four of these dimensions, and leave
the rest to the noise. Derived."""
NO_BEAM_RATIO = 4.0
"""By over this factor, a kick raises the motion, and a beam loss raises the noise or lowers the orbit.
Empirical."""
COHERENT_RATIO = 3.0
"""The rms over the noise in a block that oscillates. Noise alone gives up to 2. Empirical."""

# ---- Common motion

MAX_MODES, MAX_REFITS = 20, 5
"""Singular modes kept, and fits without the suspect monitors. Empirical."""
SINGLE_PRECISION_NOISE = 0.03
"""With more noise than this fraction of the rms, rounding to single precision hides no mode. Derived."""
MODE_FRACTION = 1 / 8
"""The fraction of the monitors that must share a mode. Betatron motion involves over a third. Empirical."""
MIN_PARTICIPATION, UNCORRELATED_PARTICIPATION = 2.5, 6
"""Monitors in a mode: more than two with the same fault; more if the mode resembles noise. Empirical."""
MIN_AUTOCORRELATION = 0.4
"""Any sinusoid has 0.5 or more at a lag of 1, 2 or 3 turns, and noise near 0. Derived."""
SYNCHROTRON_PEAK = 0.3
"""The minimum fraction of the power in one bin, for a slow mode that oscillates. Empirical."""
MIN_TRUSTED_FRACTION = 1 / 3
"""A refit keeps this fraction of the monitors. Empirical."""
MAX_LEVERAGE, LEVERAGE_PENALTY = 0.9, 2
"""The leverage at which a monitor dominates a mode, and its residual is corrected no further. Leverage hides
noise, so refits multiply that score by 1 + the second value × leverage. Empirical."""
ENVELOPE_TURNS, MAX_ENVELOPE_DEGREE = 32, 8
"""With too few monitors for modes: turns per degree of the line's envelope, and its top degree. Empirical."""

# ---- Betatron line

MIN_TUNE, MAX_SLOW_TUNE = 0.01, 0.06
"""Slower lines are orbit drift or synchrotron motion: always; if all monitors move in phase. Hardware."""
IN_PHASE_DISCOUNT, IN_PHASE_FRACTION = 0.99, 0.9
"""The fraction of the in-phase power that the tune search ignores; and the fraction of a line's power above
which it counts as in phase. Empirical."""
TUNE_TOLERANCE = 0.02
"""The distance of the betatron line from a stated tune. Hardware."""
LINE_WIDTH = 0.005
"""The half width in tune of a line that decoheres within some tens of turns. Empirical."""
MIN_MODE_VARIANCE = 3e-3
"""Modes below this fraction of the line's variance do not shape it. Empirical."""
NO_SIGNAL_FRACTION, WEAK_FRACTION = 0.04, 0.15
"""Bounds on the fraction of the median amplitude below which a monitor has no beam signal. Hardware."""
IN_LINE_FRACTION, MIN_TUNE_GAP = 0.95, 0.15
"""A monitor has a different tune if less than this fraction of its rms is in the common line, and its
strongest line is this many FFT bins away. Empirical."""
MIN_DISTORTION = 0.05
"""A smaller rms phase slip in radians, or relative flattening of the peaks, is harmless. Hardware."""
SIGNAL_LOSS_FADE = 0.4
"""The relative rms change of amplitude that is a loss of signal, and not a gain drift. Hardware."""

# ---- Noise, spikes and jumps

NOISY_RATIO, MAX_NOISY_RATIO, NOISE_SIGMAS = 3.2, 6.4, 4
"""Multiples of the median noise. Healthy LHC monitors reach 2.3, and faulty ones start at 4. Between the two,
the limit is this many standard deviations of the healthy monitors' log noise. Hardware."""
NOISE_PRIOR_MONITORS = 10
"""The monitor count at which the limit on noise widens half as far, on a log scale. Empirical."""
MAX_PEAK_RATIO = 3
"""In heavy-tailed noise, the limit on peaks is at most this multiple of the median monitor's. Empirical."""
SPIKE_LEAK_FRACTION = 0.7
"""Spikes under this fraction of the largest on their turn have leaked through the modes. Empirical."""
JUMP_BLOCK, MIN_JUMP = 8, 3.0
"""Turns averaged on each side of a jump, and its minimum over the noise. Less may be drift. Empirical."""
MIN_NON_GAUSSIAN = 0.9
"""The skewness and excess kurtosis of repeated jumps. Empirical."""

# ---- Repeated readings

MIN_REPEATS = 4
"""Equal readings that trigger the tests. Fewer occur by chance in single precision. Empirical."""
MIN_QUANTIZATION, STEP_MARGIN = 0.1, 2
"""The minimum step over the noise, as a calibration may split a level into many close ones; and the width
of a level in steps, which is 2 at zero if the readings are truncated. Hardware."""
MARKER_ODDS = 30
"""On healthy, rounded readings, P(log likelihood ratio of a given level > t) < exp(−t) / 30. Empirical."""
PILE_UP_RATIO = 3
"""The count at the extreme level over that at the next, which is 2.4 for a sinusoid. Derived."""

# ---- Features for the published outlier detectors

MIN_TUNE_ERROR, TUNE_FEATURE_SCALE = 0.1, 5
"""The minimum tune error times turns^1.5, and the multiple of the error above which that feature is
compressed. Empirical."""

# ---- Spurious lines and drift

INTERFERENCE_SNR = 3**0.5
"""The rms of a line or a drift over the monitor's noise, at which it doubles the rms error. Derived."""
NEAR_BEAM_POWER, MIN_UNABSORBED_POWER = 0.8, 0.01
"""If the modes leave less than the first fraction of a sinusoid's power, it is near a line of the beam; below
the second, it is that line. Empirical."""
DRIFT_EXCESS = 3
"""A drift with the orbit's shape must be this multiple of its 95th percentile, or 6 σ. Derived."""
DRIFT_DEGREE, MIN_LINE_CYCLES = 4, 2.0
"""The degree of the drift polynomial, and the cycles that it can follow. More cycles are a line. Derived."""

# ---- Phase against the model

MIN_COMPARED = 5
"""Fewer monitors are not compared with a model, since a local fit has up to four unknowns. Derived."""
MIN_PHASE_SCATTER, MAX_PHASE_SCATTER, MISFIT_PHASE_SCATTER = 0.06, 0.25, 0.45
"""Radians between adjacent monitors: from beta beating in any machine; the maximum that widens the
tolerance; and the value above which the model is of other optics. Empirical."""
UNEXPLAINED_PHASE = 0.6
"""Radians added to the phase tolerance if no known fault matches. Empirical."""
FIRST_JUMP_COST, LATER_JUMP_COST = 1.5, 5.0
"""The cost of a phase jump, in faulty monitors. Nearly every kick has one, at the monitor where its recorded
turn begins. Empirical."""
COMPARABLE_PHASE_ERROR, MAX_PHASE_ERROR = 0.1, 0.3
"""Radians: small enough to compare a phase despite a spike; too large to report a tune. Empirical."""
CLEAR_LINE_NOISE = 0.2
"""A noisy channel's gain and timing are still tested if its noise is under this fraction of its amplitude.
One outlier in 100 turns gives that much. Derived."""
MISFIT_COUNT, MISFIT_PHASE_FRACTION, MISFIT_GAIN_FRACTION = 3, 0.01, 0.15
"""A model is of other optics if more monitors than both the count and the fraction have an unexplained
phase, or a wrong gain. Empirical."""

# ---- Gain, roll and swapped cables

MIN_GAIN_ERROR, MIN_ROLL_DEGREES = 0.1, 2.8
"""Healthy gains scatter by 2% and rolls by 10 mrad, so these are 5 σ and 4.9 σ. Hardware."""
NEIGHBOUR_COUNT, KERNEL_WIDTHS = 24, (6.0, 1.5, 3.0, 12.0)
"""Monitors on each side that predict a monitor, and candidate distances at which their weight falls to 1/e.
The fit starts with the first, and keeps the one that predicts best. Empirical."""
ROBUST_ITERATIONS, INITIAL_SCATTER = 3, 0.02
"""Reweightings of a robust fit both before and after its width is chosen; initial scatter. Empirical."""
CONFLICT_SIGMAS = 2.0
"""A prediction is uncertain if its two sides, or its second quantity, deviate by more. Empirical."""
NEAREST_COUNT = 4
"""If three among this many monitors on each side also deviate, the model is wrong there. Empirical."""
SMALL_SAMPLE_CORRECTION = 6
"""Errors grow by this over the number of monitors, as Student's t does at 4.5 σ. Derived."""
OPTICS_PRIOR = 0.25
"""A wide prior on amplitude beating, and on the fraction of one plane's line in the other. Hardware."""
COUPLING_QUANTILE = 0.975
"""Without a ring order, this quantile of the coupling counts as two standard deviations. Empirical."""
MIN_SCATTER = 3e-3
"""The minimum error of a predicted phase, log amplitude or roll. Empirical."""
SWAP_MIN_CHI2_DROP, SWAP_MAX_CHI2 = 50.0, 12.0
"""A pair is swapped if that lowers its χ² by the first value, to under the second per channel. Empirical."""
SWAP_CLEAR_RATIO, MAX_SWAP_SUSPECTS = 100, 80
"""A swap that lowers χ² by this factor may leave a higher χ²; the monitors tried in pairs. Empirical."""
UNKICKED_FRACTION = 0.3
"""A plane was not kicked if it has the other plane's line at under this fraction of its height. Empirical."""
OTHER_PLANE_MODES, MIN_ORTHOGONAL_NORM = 6, 0.7
"""The other plane's strongest modes, which roll and coupling may add to any monitor; and the norm of one that
must be orthogonal to this plane's modes, which is half its power. Empirical."""

# ---- Pooling over kicks

POOLED_SIGMAS = 5.5
"""The limit on a mean score, in standard deviations between channels. For seven tests of 1,000 channels, 5
would suffice with Gaussian scatter. Empirical."""
MIN_POOLED_SCORE, MIN_POOLED_SPIKE, MIN_POOLED_NOISE = 1 / 3, 0.7, 0.8
"""A mean score must also exceed 1 / √kicks and the first value. For spikes it is the second, or 5 times the
noise; for noise the third, or 2.6 times the median, as healthy monitors reach 2.3 in every kick. Hardware."""
MARGINAL_SCORE = 0.7
"""A fault is permanent if a channel fails in some kicks and has this mean score in the others. Empirical."""
