# The remaining options, one at a time.
# Published: teacher forcing helps; the others matter little.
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
    model.teacher_forcing: [true, false]
    model.degree: [1, 2, 3]
    model.dropped_states: [0, 5, 15]
    model.noise: [0, 0.001, 0.01]
    random_state: [0, 1, 2, 3, 4]
  pairs: [[model.teacher_forcing], [model.degree], [model.dropped_states], [model.noise], [random_state]]
