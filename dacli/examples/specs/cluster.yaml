task: cluster
data:
  example: profiles
model:
  method: kmeans
