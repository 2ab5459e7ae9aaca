task: reduce
data:
  example: profiles
model:
  method: pca
  components: 5
