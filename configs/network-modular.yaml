# The modular echo state network. Every model key here is at its published value, which is the default.
data:
  example: ring-10k
  step: 100
split:
  train: 20
  observe: 2000
model:
  kind: modular
  units: 250
  leak: 0.25
  tanh_leak: 1
  spectral_radius: 0.35
  connectivity: 0.8
  teacher_forcing: true
  scaler: minmax
  scale_range: [-1, 1]
  ridge: 5
