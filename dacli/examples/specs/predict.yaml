task: predict
data:
  example: ring-partial
