# The default forecaster, trained on five seeds and scored on the others beside the baselines.
task: forecast
data:
  example: ring-100k
split:
  train: 5
  observe: 10000  # turns of each test seed that the model may see
band: 0.9
model:
  kind: ensemble
