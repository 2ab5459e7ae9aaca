task: series
data:
  system: mackey-glass
