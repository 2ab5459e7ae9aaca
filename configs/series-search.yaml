# For `dacli gridsearch`: each trial forecasts late stretches of the training part from what came before.
task: series
data:
  system: mackey-glass
  points: 1000
model:
  units: 60
search:
  grid:
    model.leak: [0.3, 0.6, 1]
    model.ridge: {from: 1e-10, to: 1e-4, points: 4, log: true}
  folds: 2
