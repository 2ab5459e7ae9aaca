"""The tuned constants of the detector, chosen on simulated orbits: see `docs/benchmarks.md`."""

FALSE_ALARM_RATE = 1e-4
"""The probability that one test flags a healthy channel with Gaussian noise. Thresholds derive from it."""

MIN_SPIKE, MIN_STEP = 8.0, 5.0
"""The smallest heights that are faults, in units of the channel's noise. `MIN_STEP` also applies to ramps."""
MIN_LEVEL_RATIO = 3.0
"""The smallest ratio of two levels of noise, or of random walk, that is a fault."""
HEALTHY_WALK = 0.35
"""The minimum of the rms that is assumed for a healthy channel's random walk, in units of its noise."""
SMALL_RAMP_ERROR, MAX_TAIL_RATIO = 2.0, 2.5
"""Where channels typically walk further than `HEALTHY_WALK`, or a ramp's height has a larger error than
this, a few channels do far worse than the rest. The ramp's threshold grows in proportion, up to the ratio."""

PEER_COUNT = 24
"""The number of adjacent channels that predict one. It bounds the fit's rank."""
WEIGHT_SIGMA = 1.5
"""The prior standard deviation of the nearest channel's weight. It falls as 1 over the distance."""
MAX_MISFIT, MAX_PEER_RATIO = 4.0, 2.5
"""The largest error of the prediction at a jump of the orbit: in standard deviations of its posterior, and
over the largest jump of a peer. The second finds a step that an orbit feedback spreads to its neighbours."""
BUMP_FRACTION = 0.2
"""Adjacent channels form a local bump if each jumps by at least this fraction of the other."""
SUSPECT_FRACTION, SUSPECT_SCORE = 0.2, 0.4
"""The second fit excludes up to this fraction of the channels: those above this fraction of the limits."""

STEP_SAMPLES, NOISE_SAMPLES = 4, 32
"""The samples in the means before and after a step, and the minimum in a measurement of the noise."""
DRIFT_COSINES = 16
"""The number of the slowest cosines in which drifts and wanders are tested."""
MIN_CHANNELS = 6
"""With fewer working channels, a change of the common motion is indistinguishable from a fault."""
