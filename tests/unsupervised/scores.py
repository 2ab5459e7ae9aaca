import numpy as np


def compute_explained_variance(truth, estimate):
    return 1 - np.mean((truth - estimate) ** 2) / truth.var(axis=0).mean()
