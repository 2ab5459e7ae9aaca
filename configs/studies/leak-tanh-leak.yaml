# The leak a against the factor t on the tanh term.
# Published: a broad valley along t = a; a = 0.04 is best at t = 0.25; t ≠ a helps only at a small leak.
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
    model.leak: [0.04, 0.1, 0.25, 0.5, 1]
    model.tanh_leak: [0.04, 0.1, 0.25, 0.5, 1]
