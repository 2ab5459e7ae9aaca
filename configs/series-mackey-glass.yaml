# The classic test of echo state networks, with every setting given, so that nothing is tuned.
task: series
data:
  system: mackey-glass
  points: 4000
split:
  train: 3000
  horizon: 84
tune: false
model:
  units: 400
  leak: 0.6
  tanh_leak: null  # Equal to the leak: the classic network.
  spectral_radius: 0.9
  teacher_forcing: false
  input_scaling: 0.25
  bias_scaling: 0.7
  scaler: standard
  dropped_states: 1000
  degree: 2  # The readout also sees the square of each state.
  ridge: 1e-17
