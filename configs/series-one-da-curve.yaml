# One seed's DA, continued from its own first 20,000 turns. Unset network keys are tuned on those turns.
task: series
data:
  example: ring-100k
  seed: 1
  step: 200
split:
  train: 100  # Points, not turns.
model:
  units: 60
