task: forecast
data:
  example: ring-10k
model:
  kind: ensemble
search:
  space:
    model.kernels: {from: 1, to: 2048, log: true}
    model.units: {from: 0, to: 256}
  trials: 20
