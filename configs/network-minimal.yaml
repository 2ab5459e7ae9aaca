# The classic leaky echo state network. Every model key here is at its published value, which is the default.
data:
  example: ring-10k
  step: 100
split:
  train: 20
  observe: 2000
model:
  kind: minimal
  units: 100
  leak: 0.02  # tanh_leak follows it unless set.
  spectral_radius: 0.9
  ridge: 5
  scaler: none  # With minmax the units do not saturate.
