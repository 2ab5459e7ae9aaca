# A whole study from one line: error seeds, matched tunes and chromaticities, and the DA against momentum.
task: track
data: {path: ../dacli/examples/data/lattice/seed_1.json.gz}
seeds: 2
errors:
  - elements: 'bend\d+'
    radius: 0.05
    normal: {2: {std: 1}, 3: {mean: -1, std: 2}}
    skew: {3: {std: 1}}
    truncate: 3
match:
  qx: 2.28
  qy: 2.31
  dqx: 5
  dqy: 5
  vary: [kqf, kqd, ksf, ksd]
delta: -0.0015:0.0015:0.0005
until: 1000
angles: 0:90:30
amplitudes: 2:28:1
emittance: 2.5e-6
