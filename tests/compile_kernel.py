"""Fill numba's cache with the native engine's kernel, before the tests start."""

import numpy as np

from dacli.tracking.native.cpu import track_particles
from dacli.tracking.native.program import Program

track_particles(Program(np.empty(0), limit=1.0, beta0=1.0), np.empty((0, 6)), turn_max=1)
