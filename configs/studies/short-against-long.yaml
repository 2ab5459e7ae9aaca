# Tracking to 10⁴ turns against 10⁵, with a tenth observed. Compare trials of the same length only.
# Published: modular gets worse on long runs, where long-short is the best.
# docs/benchmarks.md has the findings; `--set data.path=my_study/` runs this on your own data.
data:
  example: ring-100k
  step: 100
split:
  train: 20
  test: 30
model:
  kind: modular
search:
  grid:
    data.until: [10000, 100000]
    model.kind: [modular, long-short, mean-drop]
