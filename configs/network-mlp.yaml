# A small neural network corrects the ridge readout. The report plots its learning curves.
data:
  example: ring-10k
  step: 100
split:
  train: 20
  observe: 2000
model:
  kind: modular
  readout: mlp
  layers: [50, 10]
  loss: median  # Or absolute, or squared.
  patience: 10
