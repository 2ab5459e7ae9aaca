# Find the regimes of a simulated bunch, and when it switches between them.
#   dacli train configs/cluster-regimes.yaml
#   dacli gridsearch configs/cluster-regimes.yaml
task: cluster
data:
  example: profiles
reduce:               # optional: cluster the components, not the bins
  components: 5
model:
  method: kmeans      # or dbscan; with no `clusters` or `radius`, it is chosen from the data
search:
  grid:
    model.clusters: [2, 3, 4, 5, 6]
