# Compress simulated bunch profiles with PCA.
#   dacli train configs/reduce-profiles.yaml
task: reduce
data:
  example: profiles   # or `path:` a table with one row per profile, or a .npy stack
model:
  method: pca         # or ica, nmf, autoencoder
  variance: 0.98      # as many components as explain this share; or give `components`
