"""Facts about the public data sets: their classes, and where to get them."""

MODELNET40_CLASSES = (
    "airplane", "bathtub", "bed", "bench", "bookshelf", "bottle", "bowl", "car", "chair", "cone", "cup", "curtain",
    "desk", "door", "dresser", "flower_pot", "glass_box", "guitar", "keyboard", "lamp", "laptop", "mantel", "monitor",
    "night_stand", "person", "piano", "plant", "radio", "range_hood", "sink", "sofa", "stairs", "stool", "table",
    "tent", "toilet", "tv_stand", "vase", "wardrobe", "xbox",
)  # fmt: skip
SCANOBJECTNN_CLASSES = (
    "bag", "bin", "box", "cabinet", "chair", "desk", "display", "door", "shelf", "table", "bed", "pillow", "sink",
    "sofa", "toilet",
)  # fmt: skip
SHAPENETPART_CLASSES = (
    "airplane", "bag", "cap", "car", "chair", "earphone", "guitar", "knife", "lamp", "laptop", "motorbike", "mug",
    "pistol", "rocket", "skateboard", "table",
)  # fmt: skip
SHAPENETPART_PARTS = (4, 2, 2, 4, 4, 3, 3, 2, 4, 2, 6, 2, 3, 3, 3, 3)  # of each class, numbered through all

_STANFORD = "https://shapenet.cs.stanford.edu/media/"
SOURCES = {
    "modelnet40": _STANFORD + "modelnet40_ply_hdf5_2048.zip",
    "modelnet40-text": _STANFORD + "modelnet40_normal_resampled.zip",
    "modelnet40-meshes": "http://modelnet.cs.princeton.edu/ModelNet40.zip",
    "scanobjectnn": "https://github.com/hkust-vgd/scanobjectnn",
    "shapenetpart": _STANFORD + "shapenet_part_seg_hdf5_data.zip",
    "shapenetpart-text": _STANFORD + "shapenetcore_partanno_segmentation_benchmark_v0_normal.zip",
    "modelnet-c": "https://pointcloud-c.github.io/download.html",
    "shapenet-c": "https://pointcloud-c.github.io/download.html",
    "modelnet40-c": "https://zenodo.org/record/6017834",
    "scanobjectnn-c": "https://github.com/Roywangj/AdaptPoint",
}


def advice(name: str) -> str:
    return f"The download may be incomplete; {name} comes from {SOURCES[name]}"
