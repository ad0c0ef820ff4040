"""The PSFT paper's tables, for those who have the official data and a pre-trained backbone.

Train on ModelNet40 or ScanObjectNN, and score on the official corrupted folders that go with it.
"""

import argparse
from pathlib import Path

import common

import pcrobust

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--train", required=True, type=Path, help="modelnet40_ply_hdf5_2048, or ScanObjectNN's h5_files")
parser.add_argument(
    "--test", required=True, nargs="+", type=Path, help="modelnet_c and modelnet40_c, or scanobjectnn_c"
)
parser.add_argument("--backbone", default="point-mae", choices=pcrobust.models.BACKBONES)
parser.add_argument("--weights", required=True, help="the authors' checkpoint, as a path or hf://owner/repository/file")
parser.add_argument("--methods", nargs="+", default=["full", "idpt", "vpt", "adaptformer", "psft"])
parser.add_argument("--groups", type=int, default=512)
parser.add_argument("--epochs", type=int, default=300)
parser.add_argument("--wolfmix", action="store_true")
parser.add_argument("--output", required=True, type=Path, help="a folder for this run's checkpoints and reports")
args = parser.parse_args()

train, tests = pcrobust.load_dataset(args.train, "train"), [pcrobust.load_dataset(folder) for folder in args.test]
backbone, models = pcrobust.models.backbone(args.backbone, args.weights, groups=args.groups).to(common.DEVICE), {}
for method in args.methods:
    classes = len(train.classes)
    models[method] = (
        pcrobust.psft(backbone, classes) if method == "psft" else pcrobust.fine_tune(backbone, classes, method)
    )
    augment = pcrobust.wolfmix if args.wolfmix else pcrobust.scale_and_shift
    pcrobust.fit(
        models[method],
        train,
        epochs=args.epochs,
        batch_size=16,
        augment=augment,
        checkpoint=args.output / f"{method}.pt",
        seed=1,
    )
for test in tests:
    report = pcrobust.evaluate(models, test)
    report.save(args.output / f"{test.name}.json")
    print(report)
