# Reservoir size against connectivity.
# Published: the error falls with size; no interaction.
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
    model.units: [25, 50, 100, 250, 500]
    model.connectivity: [0.05, 0.3, 0.8]
