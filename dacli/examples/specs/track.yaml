task: track
data:
  example: lattice
until: 10000
angles: 7
amplitudes: {first: 4, last: 28, step: 0.1}
emittance: 2.5e-6
delta: 3.0e-4
