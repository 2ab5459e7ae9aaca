# The minimal network, one key at a time.
# Published: best at a ridge of 5 and a leak of 0.02; 5 training seeds in the scan, 15 in practice.
# docs/benchmarks.md has the findings; `--set data.path=my_study/` runs this on your own data.
data:
  example: ring-10k
  step: 100
  until: 10000
split:
  train: 15
  test: 30
  observe: 2000
model:
  kind: minimal
search:
  grid:
    model.ridge: [0.05, 0.5, 5, 50, 500]
    model.leak: [0.005, 0.02, 0.1, 0.3, 0.9]
    split.train: [2, 5, 10, 15, 20]
  pairs: [[model.ridge], [model.leak], [split.train]]  # A key on its own is a scan.
