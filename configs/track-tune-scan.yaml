# The lowest DA of the shipped lattice at six working points. `qx` and `koct` are knobs of its lines.
task: track
data: {example: lattice}
knobs:
  qx: {from: 2.27, to: 2.29, points: 3}
  koct: [0, 20]
until: 2000
angles: 3
amplitudes: {first: 4, last: 28, step: 0.4}
emittance: 2.5e-6
delta: 3.0e-4
goal: minimum
budget: 0.15
