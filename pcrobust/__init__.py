from pcrobust import models
from pcrobust.augmentation import scale_and_shift
from pcrobust.backdoors import poison, sphere_trigger
from pcrobust.datasets import load_dataset
from pcrobust.training import fit
from pcrobust.neighbors import knn
