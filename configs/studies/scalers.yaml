# Each scaler, and min-max on three ranges.
# Published: min-max on [-1, 1] is best and no scaling is worst.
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
    model.scaler: [none, standard, maxabs, minmax]
    model.scale_range: [[0.0, 1.0], [-1.0, 1.0], [-0.5, 0.5]]
  pairs: [[model.scaler], [model.scale_range]]
