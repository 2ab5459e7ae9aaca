# Three columns at once. Points lie 0.1 apart, so 11 of them make one Lyapunov time.
task: series
data:
  system: lorenz
  points: 1600
split:
  train: 1000
  horizon: 200
tune: false
model:
  units: 500
  leak: 1.0
  spectral_radius: 0.02  # The present point says everything, so little memory is needed.
  teacher_forcing: false
  input_scaling: 0.5
  bias_scaling: 0.7
  scaler: standard
  square_states: true
  dropped_states: 20
  ridge: 1e-16
