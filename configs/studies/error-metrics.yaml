# Good and bad networks, ranked by every metric; the report sets the rankings side by side.
# Published: the median absolute error best separates good models from bad.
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
  units: 100
search:
  grid:
    model.spectral_radius: [0.1, 0.35, 0.6, 0.9]
    model.ridge: [0.005, 0.05, 0.5, 5, 50, 500]
  metric: mae
