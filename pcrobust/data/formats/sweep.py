"""Headerless float32 `.bin` files: sweeps of KITTI and nuScenes, and ScanObjectNN's objects."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcrobust._core.checks import MAX_COORDINATE
from pcrobust._core.storage import FileFault
from pcrobust.data.scan import COLOURS, XYZ, Fields, Scan, check_count, holds, numbered_fields

_KITTI = (*XYZ, "intensity")
_NUSCENES = (*_KITTI, "ring")
_SCANOBJECTNN = (*XYZ, "nx", "ny", "nz", *COLOURS[:3], "instance", "label")
_EXAMINED = 50_000  # values


@dataclass
class Sweep(Scan):
    counted: bool = False  # whether the number of points comes first

    def write(self, path: Path, keep: np.ndarray) -> None:
        values = np.stack(list(self.fields.values()), 1)[keep]
        path.write_bytes(np.append([len(values)] if self.counted else [], values).astype("<f4").tobytes())


def _usual_names(path: Path) -> tuple[str, ...]:
    return _NUSCENES if path.name.lower().endswith(".pcd.bin") else _KITTI


def _likely_channels(values: np.ndarray, usual: int) -> list[int]:
    """Values of one channel resemble each other, so the true count is a lag at which they differ least."""
    counts = [count for count in range(3, 17) if len(values) % count == 0]
    sample = np.nan_to_num(values[:_EXAMINED])
    if len(sample) < 4 * 16:
        return [usual] if usual in counts else counts
    ranks = np.searchsorted(np.sort(sample), sample) / len(sample)
    roughness = {count: np.abs(ranks[count:] - ranks[:-count]).mean() for count in counts}
    chance = 1.3 / len(sample) ** 0.5  # four standard errors
    likely = [count for count in counts if roughness[count] < min(roughness.values()) + chance]
    # Where no lag stands out, the fourth value must at least look like an intensity, and not like the next x.
    if usual in likely and (all(count % usual == 0 for count in likely) or sample[3::usual].min() >= 0):
        return [usual]
    return [count for count in likely if count != usual or len(likely) > 1]


def read(path: Path, channels: int | None = None) -> Sweep:
    usual, (total, rest) = _usual_names(path), divmod(path.stat().st_size, 4)
    check_count(total // (channels or len(usual)))
    values = np.fromfile(path, "<f4")
    if rest or np.abs(values[np.isfinite(values)]).max(initial=0) > MAX_COORDINATE:
        raise FileFault("it does not hold float32 values, as a sweep does")
    is_counted = total > 1 and divmod(total - 1, len(_SCANOBJECTNN)) == (values[0], 0)
    if is_counted and channels in (None, len(_SCANOBJECTNN)):
        return Sweep(dict(zip(_SCANOBJECTNN, values[1:].reshape(-1, len(_SCANOBJECTNN)).T)), counted=True)
    if channels is None and (likely := _likely_channels(values, len(usual))) != [len(usual)]:
        raise FileFault(
            f"it has no header, and its values do not look like points of {len(usual)} channels"
            f"{f' ({likely[0]} would fit)' if likely else ''}; give their number, with channels= or --channels"
        )
    if total % (channels := channels or len(usual)):
        raise FileFault(f"its {total:,} values are no whole number of points of {channels} channels")
    rows = values.reshape(-1, channels)
    return Sweep(dict(zip(usual, rows.T)) if channels == len(usual) else numbered_fields(rows))


def create(path: Path, fields: Fields) -> Fields:
    names = _usual_names(path)
    if len(fields) != len(names) or not all(holds(np.float32, values) for values in fields.values()):
        raise FileFault(f"such a file holds exactly {len(names)} float32 channels; write .ply or .npy")
    sweep = Sweep(dict(zip(names, fields.values())))
    sweep.write(path, np.ones(len(sweep), bool))
    return sweep.fields
