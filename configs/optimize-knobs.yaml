# The tunes, sextupoles and octupoles with the highest DA, for a few full scans of tracking.
task: track
data:
  example: lattice
until: 10000
angles: 7
amplitudes: {first: 4, last: 40, step: 0.5}
emittance: 2.5e-6
delta: 3.0e-4
search:
  trials: 40
  space:
    knobs.qx: {from: 2.22, to: 2.32}
    knobs.qy: {from: 2.22, to: 2.32}
    knobs.koct: {from: -20, to: 20}
