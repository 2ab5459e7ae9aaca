# Spectral radius against connectivity.
# Published: the error steps up near a radius of 0.4 to 0.5; connectivity barely matters; no interaction.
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
    model.spectral_radius: [0.1, 0.25, 0.35, 0.45, 0.6, 0.9]
    model.connectivity: [0.05, 0.3, 0.8]
