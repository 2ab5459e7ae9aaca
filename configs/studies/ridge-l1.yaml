# The elastic net's strength against its share of L1, from ridge (0) to lasso (1).
# Published: ridge beats any share of L1.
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
  readout: elastic-net
search:
  grid:
    model.ridge: [0.05, 0.5, 5, 50]
    model.l1_ratio: [0, 0.1, 1]
