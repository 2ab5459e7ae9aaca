# A sparse readout: the L1 part of the penalty sets most weights to zero.
data:
  example: ring-10k
  step: 100
split:
  train: 20
  observe: 2000
model:
  kind: modular
  readout: elastic-net
  ridge: 0.5
  l1_ratio: 0.5  # 0 is ridge, 1 is lasso.
