# The long-short network, one key at a time.
# Published: better without the long reservoir; a memory of 15 is best; scaling makes no difference.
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
  kind: long-short
search:
  grid:
    model.weights.long: [0, 1]
    model.memory: [2, 5, 15, 30]
    model.scaler: [none, minmax]
  pairs: [[model.weights.long], [model.memory], [model.scaler]]
