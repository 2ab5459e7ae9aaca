task: surrogate
data: {example: images, array: inputs}
outputs: {example: images, array: outputs}
unpaired_inputs: {example: images, array: unpaired_inputs}
unpaired_outputs: {example: images, array: unpaired_outputs}
model:
  kind: gaussian-process
