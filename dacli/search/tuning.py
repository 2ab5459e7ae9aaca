"""The tuned constants of `dacli optimize`, chosen on the development sets of docs/benchmarks.md."""

MIN_BATCH_SIZE, BATCH_COUNT = 4, 25
"""A batch is chosen together, and so runs in parallel. Smaller or more batches gain little."""
RANDOM_TRIAL_COUNT = 8
"""The first trials, which are drawn at random."""
MAX_GAUSSIAN_PROCESS_TRIALS = 500
"""Later trials come from Optuna's TPE, since the cost of a Gaussian process is cubic."""
OPTIMISM, EXPLORATION = 1, 2
"""In standard deviations: the prior mean below the mean loss, and the confidence bound below its own."""
GLOBAL_CANDIDATE_COUNT, LOCAL_CANDIDATE_COUNT, CENTER_COUNT, STEP_RANGE = 200, 500, 5, (0.03, 1)
"""Local candidates are normal steps from the best trials, with sizes in this range of each axis's width."""
KERNEL_COUNT, LOG_LENGTH_MEAN, LOG_LENGTH_STD, NOISE_RANGE = 32, -0.3, 0.7, (1e-3, 0.3)
"""The kernels to compare: the mean and deviation of ln(length), and the relative variance of the noise."""
MIN_RIDGE_WIDTH = 0.02
"""Of an axis's width. Half of the local steps, and a third of the kernels, follow the best trials' spread."""
TPE_FRACTION = 0.5
"""Of each batch. The Gaussian process follows ridges, and TPE keeps several optima in play."""
