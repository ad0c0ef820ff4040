from pathlib import Path
from pcrobust.hdf5 import HDF5Clouds
def load_dataset(path, split="test"):
    return HDF5Clouds(sorted(Path(path).glob(f"*{split}*.h5")), None, None, "")
