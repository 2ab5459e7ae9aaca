task: forecast
data:
  example: ring-10k
model:
  kind: ensemble
search:
  grid:
    model.kernels: [1, 32, 512, 2048]
    model.units: [0, 64, 256]
