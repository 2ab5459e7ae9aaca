# Four numbers make each simulated beam image: two positions and two sizes. PCA needs many more
# components than that, since moving a spot is not linear. The auto-encoder gets closer with four.
#   dacli train configs/reduce-autoencoder.yaml
task: reduce
data: {example: images, array: unpaired_inputs}
model:
  method: autoencoder
  components: 4
  epochs: 12          # short, for a quick look; the default is up to 100
