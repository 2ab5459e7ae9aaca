"""The tuned constants of the loss model and the planner. docs/methods.md has the equations.

They were chosen by replaying complete studies, on the log score of the true borders and on the error of a
seed's DA. docs/benchmarks.md names those studies and the held-out ones. Near these values, most constants
change the error by less than the replays can resolve.
"""

# Depth and time

REFERENCE_LOSS_COUNT = 2
"""A ray's reference amplitude is the mean of this many innermost losses of the short run."""
OFFSET = 0.05
"""Added to every depth, as a fraction of the median reference."""
LOG_STEP = 0.05
"""Log depths and log scales are quantized to levels this far apart. Level 0 is half the offset."""
DEPTH_LEVEL_COUNT = 150
SCALE_LEVELS = (8, 108)
"""The half-open range of scale levels: from no drop to a border at a sixth of the reference."""
PERIOD_COUNT = 4
"""The log turns after the short run are divided into this many periods, each with constant rates."""

# The prior loss rates, per period. ζ is the log of a depth over its ray's scale.

PEAK_RATE = 1.2
"""The rate far outside the front."""
STEEPNESS = 10.0
"""The slope of the log rate against ζ inside the front."""
FRONT_START = 0.9
"""The front moves from ζ = −FRONT_START to ζ = 0."""
TAIL_RATE, TAIL_DECAY = 0.01, 3.5
"""The rate of isolated losses at the front, and the slope of its logarithm against ζ."""
MIN_TAIL_DECAY = 2.5
"""The lower limit of the fitted slope. Without it, a few deep losses would raise the whole core's rate."""
KNOT_SPACING, FIRST_KNOT, LAST_KNOT = 0.2, -1.6, 0.4
"""The grid in ζ of the basis functions that correct the log rates."""
RATE_SPREAD = 0.7
"""The prior standard deviation of those corrections."""
RAMP_STARTS, RAMP_LENGTH, TAIL_SPREAD = (0.0, 0.4), 0.8, 1.5
"""Deeper in, only the slope is corrected: by ramps with these starts in ζ, length and standard deviation."""
ISOLATED_DEPTH = 0.35
"""Losses deeper than this ζ count as isolated losses."""
NEIGHBOUR_POWER = 12.0
"""Their rate grows with this power of the ray's front over its lower neighbour's."""
CORE_DECAY = 5.0
"""At c = log(floor / r) inside the study's lowest front, ζ grows by this times c²."""

# The prior of the log scales

DROP_WEIGHTS = (0.014, 1.05, 0.1)
"""The prior drop of the border per decade of turns weights three predictors: the median reference, its drop
in the last two thirds of the short run, and the reference times the fraction of rays at the scan's edge."""
COMMON_SPREAD = 0.5
"""The standard deviation of that prior. It sets the width of the intervals after the first pass."""
EFFECT_SPREAD, RAY_SPREAD = 0.12, 0.15
"""The prior standard deviation of each group of effects, and of the noise of a single ray."""
SPREAD_PRIOR_WEIGHT = 2.0
"""The weight of those two priors, in observations."""
DEGREES_OF_FREEDOM = 6
"""Of the Student distribution of a ray's log scale."""
MAX_HARMONICS = 16
"""The maximum number of cosines in an effect that varies with the angle."""
FEATURE_BASIS, POINT_BASIS = (32, 1.0), (100, 0.5)
"""The number and relative width of the radial basis functions over the features and the working points."""

# The fit and the estimate

ITERATION_COUNT = 12
"""Of expectation-maximisation. More iterations changed no score."""
RESIDUAL_WIDTHS = (8.0, 0.04)
"""The residual losses are smoothed over this many degrees, and this range of the log amplitude."""
PRIOR_COUNT = 0.5
"""The prior losses of a factor on the rates, as in Jeffreys' prior: for the residuals, and for the core."""
FRONT_HAZARD = 0.3
"""At this hazard a particle counts half in the residuals: the front says little of the border."""
MISFIT = (0.25, 1.2)
"""The model error: the relative standard deviation of the rates at the front, and of isolated losses."""
ISOLATED_MEAN = 1.4
"""The mean factor on isolated losses, which makes the median of a seed's draws about unbiased."""
STATIC_PROBABILITY = 0.06
"""Until a long run is lost, the probability that no border moves any more, as at a physical aperture."""
EARLY_MISFIT = 0.7
"""The model error in the first half of the periods, for which a plan has little data."""
SEED_MISFIT = 0.35
"""The model error of each seed, as chaotic layers cross many of its angles."""
LAYER_START_WEIGHT = 0.4
"""The weight of a layer's first ray. The rate of isolated losses was too low with 0, and too high with 1."""

# The plan

FIRST_PASS = 0.01
"""The length of the first pass, as a fraction of the final turn."""
MILESTONES = (0.12, 0.28, 0.46, 0.65, 0.84, 1.0)
"""The fraction of all long runs that is complete after each round."""
PROOF_MILESTONES = (0.01, 0.03, 0.08, 0.2, 0.5, 1.0)
"""The same for a proof, which starts with small rounds because one loss ends it."""
ROUND_COMPLETION = 0.3
"""A round counts as complete once this fraction of it has results."""
COST_MARGIN = 0.01
"""The budget applies to an estimate of the full scan's cost that is lowered by this fraction."""
OPTIMISM, HALF_OPTIMISM_RAYS = 1.3, 100
"""Particles are chosen with each rate raised by this many standard deviations, which audits the core.
A study of few rays gains less from the audit: with 100 rays, the increase is halved."""
LAYER_STEPS = 2
"""This many particles next to an innermost loss are chosen as if no deeper than `ISOLATED_DEPTH`."""
LOOK_AHEAD = 0.5
"""The fraction of the deeper losses that other particles are assumed to find."""
MINIMUM_WEIGHT = 0.08
"""For the goal `mean`, the additional weight of the lowest ray."""
OTHER_RAYS_WEIGHT = 0.02
"""For the goal `minimum`, the weight of the other rays, which keep the model calibrated."""
MINIMUM_POWER = 0.3
"""A ray's probability of being the lowest is raised to this power, so that unlikely rays are checked too."""

# A plan without a budget

ROUND_WIDTH, ROUND_GROWTH = 0.016, 0.15
"""A round covers this fraction of each ray, or this fraction of all earlier long runs."""
MIN_ROUNDS = 4
"""After fewer rounds the model can be confidently wrong, as it has not sampled the core."""
TOLERANCE, MAX_MEAN_ERROR = 0.01, 0.45
"""The tolerance is this fraction of a figure, or one amplitude step. A plan ends once the mean absolute error
is probably below this many tolerances, at which nine in ten normal errors are within the tolerance."""
SURVIVOR_DEPTH = 0.4
"""In a small study, survivors must cover this fraction of each ray, inward from its border. In 3,200 single
lattices cut from the replayed studies, no figure was then off by 3%."""
SMALL_STUDY = (3, 15)
"""Up to this many configurations or rays. Beyond, that fraction falls linearly, to 0 at twice the size."""
MIN_MODELLED_TURNS = 1000
"""A shorter study is tracked exactly: its first pass shows too little, and stop bands lie at any depth."""
