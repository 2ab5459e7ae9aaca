# For `dacli optimize`: NARMA-10, the standard test of learning an output from an input.
task: series
data:
  system: narma-10
  points: 5000
  inputs: [u]
split:
  train: 4000
feedback: false  # The network never sees the output.
model:
  units: 400
search:
  space:
    model.spectral_radius: {from: 0.9, to: 1.1}
    model.input_scaling: {from: 0.0003, to: 0.03, log: true}
    model.ridge: {from: 1e-16, to: 1e-8, log: true}
  trials: 20
  holdout: 800
