"""The largest inputs that dacli accepts. Anything larger is rejected before memory is allocated."""

MAX_UNITS = 5_000
"""Units in one reservoir."""

MAX_POINTS = 100_000
"""Sampled points in one curve."""

MAX_TOTAL_POINTS = 20_000_000
"""Sampled points over all curves of a run."""

MAX_TRIALS = 100_000
"""Trials in one search."""

MAX_SPEC_BYTES = 1_000_000
"""Bytes in a spec file."""

MAX_SPEC_VALUES = 100_000
"""Values in a spec, with its YAML aliases expanded."""

MAX_MODEL_BYTES = 4_000_000_000
"""Bytes in a saved model, unpacked."""

MAX_READ_PARTICLES = 100_000_000
"""Rows of particles or of curves in one study that is read."""

MAX_PARTICLES = 10_000_000
"""Particles in one simulated study, over all seeds."""

MAX_TRACKED_TURNS = 100_000_000
"""Turns in one simulated study."""

MAX_KICKS = 10**14
"""Particles × turns × cells in one simulated study: about half a day on one core."""

MAX_TURNS = 10**15
"""A turn number, which must stay exact in a float."""

MAX_SAMPLE_VALUES = 250_000_000
"""Numbers in a table or stack of samples: rows times columns."""

MAX_EXPORT_BYTES = 2_000_000_000
"""Uncompressed bytes over all files of one archiver export."""

MAX_CHANNELS = 50_000
"""Channels in one long table of signals."""

MAX_STREAMED_VALUES = 100_000_000_000
"""Pixels over all frames of a stack that is reduced in parts, without being held in memory."""

MAX_FRAME_PIXELS = 50_000_000
"""Pixels in one frame."""

MAX_FEATURES = 10_000
"""States that a network's readout sees, over all its reservoirs and powers."""

MAX_DEGREE = 5
"""The highest power of the states in a network's readout."""

MAX_MEMORY = 200
"""Inputs that a short-term reservoir sees."""

MAX_MONITORS = 5_000
"""Monitors in one plane of one kick."""

MAX_READINGS = 500_000_000
"""Turn-by-turn readings in one file, over all its monitors, planes and bunches."""

MAX_GAUSSIAN_PROCESS_PAIRS = 5_000
"""Pairs that a surrogate's Gaussian process learns from."""

MAX_SIMULATED_SAMPLE_VALUES = 50_000_000
"""Bins over all simulated profiles, or pixels over all simulated images."""

MIN_KICK_TURNS = 16
"""The minimum number of turns in a kick."""

MAX_OUTLIER_ROWS = 200_000
"""Rows of a table of features that is searched for outliers."""

MAX_SERIES_COLUMNS = 100
"""Columns that `task: series` forecasts together."""
