task: curves
data:
  example: ring-10k
