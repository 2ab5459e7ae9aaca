# A small, quick study of the model ring with a stronger ripple. Needs the `simulate` extra.
task: simulate-da
simulation:
  seeds: 6
  turns: 2000
  angles: 7
  amplitudes: {first: 6, last: 22, step: 0.2}
  ring:
    ripple: 0.006
