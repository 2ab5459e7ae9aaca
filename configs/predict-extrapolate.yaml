# No seed goes past 10,000 turns, so all are extrapolated by the scaling law, with wider bands.
task: predict
data:
  example: ring-10k
  until: 100000
