# Predict the beam's image on a downstream screen from its image upstream.
#   dacli train configs/surrogate-images.yaml
task: surrogate
data: {example: images, array: inputs}
outputs: {example: images, array: outputs}
# Images with no partner cannot teach the map, but they do teach each side's compressor.
unpaired_inputs: {example: images, array: unpaired_inputs}
unpaired_outputs: {example: images, array: unpaired_outputs}
compress_inputs: {method: pca, components: 15}
compress_outputs: {method: pca, components: 20}
model:
  kind: gaussian-process   # or ridge, mlp
test: 0.5                  # learn from 50 pairs, and score on the other 50
