"""The `pcrobust` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcrobust._version import __version__
from pcrobust.corruptions import SEVERITIES, SUITES
from pcrobust.datasets import load_dataset
from pcrobust.defense import defend
from pcrobust.demo import run_demo
from pcrobust.evaluation import evaluate
from pcrobust.loading import load_model, resolve
from pcrobust.outliers import sor_select
from pcrobust.readers import read_scan
from pcrobust.rewriting import rewrite
from pcrobust.stages import METHODS
from pcrobust.strays import attached_select, stray_select
from pcrobust.writers import check_writable

_certain_strays = partial(stray_select, doubtful=False)  # a file's points are worth more than a classifier's input
_CLEANERS: dict[str, tuple[Any, ...]] = {
    "strays": (_certain_strays,),
    "strays+clusters": (_certain_strays, attached_select),
    "sor": (sor_select,),
}


def _demo(args: argparse.Namespace) -> None:
    print(
        "Training a small PointNet on generated furniture, then scoring it with and without defend(model).", flush=True
    )
    print(run_demo())


def _evaluate(args: argparse.Namespace) -> None:
    data = load_dataset(args.data, args.split, size=args.size, up=args.up, normals=args.normals, variant=args.variant)
    if args.output and args.output.suffix.lower() != ".json":
        raise ValueError(f"--output is written as JSON, so its name must end in .json, got {args.output}")
    if "purify" in args.defense and not args.clean:
        raise ValueError("--defense purify needs --clean DIR, a data set of trusted clouds")
    device = args.device or (f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    model = load_model(args.model, args.weights)
    model = model.to(device) if isinstance(model, torch.nn.Module) else model
    preprocess = args.preprocess and resolve(args.preprocess)
    clean = args.clean and load_dataset(args.clean, "train", size=args.size, up=args.up, normals=args.normals)
    if clean and preprocess:
        clean = [preprocess(clean[index][0][None])[0] for index in range(0, len(clean), len(clean) // 128 + 1)]
    report = evaluate(
        {"plain": model, **{name: defend(model, name, clean=clean) for name in args.defense}},
        data,
        args.suite,
        severities="mixed" if args.mixed else args.severities,
        limit=args.limit,
        preprocess=preprocess,
        classes=args.classes and [line for line in args.classes.read_text("utf-8-sig").splitlines() if line.strip()],
        seed=args.seed,
        checkpoint=args.checkpoint,
    )
    if os.environ.get("RANK", "0") == "0":
        print(report)
        if args.output:
            report.save(args.output)


def _clean(args: argparse.Namespace) -> None:
    check_writable(args.output)
    if args.output.exists() and not args.force:
        raise FileExistsError(f"{args.output} exists; choose another name, or pass --force to replace it")
    scan = read_scan(args.input, args.samples)
    keep = np.ones(len(scan.points), bool)
    for select in _CLEANERS[args.method]:
        keep[keep] = select(scan.points[keep, :3])
    rewrite(args.input, args.output, scan, keep)
    print(f"kept {keep.sum():,} of {len(keep):,} points: {args.output}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pcrobust", description="Robustness for 3D point-cloud classifiers.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: object, summary: str, example: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, epilog=f"example: pcrobust {example}")
        added.set_defaults(run=run)
        return added

    command(
        "demo", _demo, "Train a small model on generated shapes, and compare it with and without the defense.", "demo"
    )

    summary = "Score your model under corruptions, plain and defended."
    example = "evaluate --model my_models:build --weights best.pth --data modelnet40 --defense auto sor --mixed"
    add = command("evaluate", _evaluate, summary, example).add_argument
    add("--model", required=True, metavar="MODULE:FACTORY", help="a function or class that builds it without arguments")
    add("--weights", type=Path, metavar="FILE", help="a torch or safetensors checkpoint, nested or not")
    add(
        "--data",
        required=True,
        type=Path,
        metavar="DIR",
        help="a downloaded data set, or a folder with a subfolder of scans for each class",
    )
    add("--suite", choices=SUITES, help="default: an official folder's own, or else modelnet-c")
    add(
        "--defense",
        nargs="+",
        choices=METHODS,
        default=["auto"],
        metavar="NAME",
        help=f"of {', '.join(METHODS)}; default: auto",
    )
    add(
        "--clean", type=Path, metavar="DIR", help="trusted clouds (their train split), for purify and to calibrate auto"
    )
    add("--split", default="test", choices=("train", "val", "test"), help="default: test")
    add("--size", type=int, metavar="N", help="points a cloud; default: 1024")
    add("--up", choices=("x", "y", "z"), help="the data's up axis, which is turned to y")
    add("--normals", action="store_true", help="give the model six channels")
    add("--variant", metavar="NAME", help="modelnet10, or a variant of ScanObjectNN such as OBJ_BG")
    add("--preprocess", metavar="MODULE:FUNCTION", help="applied to each (B, N, C) batch after the corruption")
    add("--classes", type=Path, metavar="FILE", help="the model's class names in its own order, one a line")
    add("--severities", nargs="+", type=int, default=SEVERITIES, metavar="S", help="from 1 to 5; default: all")
    add("--mixed", action="store_true", help="one severity for each cloud, in turn: five times faster")
    add("--limit", type=int, metavar="COUNT", help="use only so many clouds")
    add("--seed", type=int, default=0, help="default: 0")
    add("--device", help="default: cuda if there is one, else cpu")
    add("--checkpoint", type=Path, metavar="FILE", help="record progress here, and resume from it")
    add("--output", type=Path, metavar="FILE", help="save the report as JSON")

    summary = (
        "Remove outliers from a scan of one object. The other points keep their order, numeric channels and precision."
    )
    add = command("clean", _clean, summary, "clean scan.ply cleaned.ply").add_argument
    add("input", type=Path, metavar="IN", help="PLY, PCD, LAS, LAZ, NPY, NPZ, KITTI .bin, a text table or a mesh")
    add("output", type=Path, metavar="OUT", help="any of those but a mesh")
    add("--method", choices=_CLEANERS, default="strays", help="default: strays, which acts only on evidence")
    add("--samples", type=int, default=10_000, metavar="N", help="points to draw from a mesh; default: 10000")
    add("--force", action="store_true", help="replace OUT if it exists")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # a user's own model may raise anything
        if args.traceback:
            raise
        kind = "" if isinstance(error, ValueError | OSError | ImportError) else f"{type(error).__name__}: "
        print(f"pcrobust: error: {kind}{' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0
