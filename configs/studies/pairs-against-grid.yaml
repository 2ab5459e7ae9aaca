# The full grid of four keys, to set against two planes of it.
# Published: the pairs' best values together score 0.094, and the grid's best 0.086.
# docs/benchmarks.md has the findings; `--set data.path=my_study/` runs this on your own data.
data:
  example: ring-10k
  step: 100
  until: 10000
split:
  train: 20
  test: 30
  observe: 2000
model:
  kind: modular
search:
  grid:
    model.spectral_radius: [0.15, 0.35, 0.6]
    model.connectivity: [0.3, 0.8]
    model.leak: [0.04, 0.25, 0.6]
    model.tanh_leak: [0.1, 0.35, 1]
  # For the planes alone, add:
  # pairs: [[model.spectral_radius, model.connectivity], [model.leak, model.tanh_leak]]
