# 15, 30 and 50 training seeds.
# Published: long-short gains from more, and only matches modular on an even split; outliers stay.
# docs/benchmarks.md has the findings; `--set data.path=my_study/` runs this on your own data.
data:
  example: ring-10k
  step: 100
  until: 10000
split:
  train: 30
  test: 5
  observe: 2000
model:
  kind: modular
search:
  grid:
    model.kind: [modular, long-short, mean-drop]
    split.train: [15, 30, 50]
  folds: 11  # Of the 55 seeds that do not test, so that each fold has 50 to fit.
