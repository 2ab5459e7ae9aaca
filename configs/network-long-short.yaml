# Three reservoirs under one readout. The published network has no scaler and leaves the long one out.
data:
  example: ring-10k
  step: 100
split:
  train: 20
  observe: 2000
model:
  kind: long-short
  units: 300
  short_units: 100  # The short reservoir takes most of the time, as it runs `memory` windows at once.
  memory: 15
  long_every: 5
  weights: {regular: 1, short: 1, long: 1}
  scaler: minmax
