# The published pipeline against known faults: missed faults and good monitors removed, for every method.
#   dacli train configs/anomalies-trade-off.yaml
#   dacli gridsearch configs/anomalies-trade-off.yaml
task: anomalies
data:
  example: kick
labels: ../dacli/examples/data/kick-labels.csv
model:
  method: knn
  contamination: 0.04   # the share flagged beside the plainly dead; or `threshold`, or neither
search:
  grid:
    model.method: [svd, dbscan, knn, lof]
    model.contamination: [0.02, 0.04, 0.08]
