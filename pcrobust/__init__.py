"""Robustness for 3D point-cloud classifiers: `defend` a trained model, and `evaluate` the gain."""

from pcrobust import models
from pcrobust._version import __version__
from pcrobust.attacks import universal_attack
from pcrobust.attention import gradcam_point_attention
from pcrobust.augmentation import Mixture, pointwolf, rsmix, scale_and_shift, wolfmix
from pcrobust.backdoors import poison, sphere_trigger
from pcrobust.corruptions import CORRUPTIONS, SUITES, corrupt
from pcrobust.cvar import cvar_select
from pcrobust.data.files import read_points, write_points
from pcrobust.data.weights import load_weights
from pcrobust.datasets import load_dataset
from pcrobust.defense import Defense, defend
from pcrobust.demo import demo_model
from pcrobust.evaluation import evaluate
from pcrobust.explanation import Explanation, Verdict, View
from pcrobust.filling import refill
from pcrobust.graph import graph_laplacian
from pcrobust.masks import apply_mask
from pcrobust.neighbors import Neighbors, knn
from pcrobust.outliers import sor_select, srs_select
from pcrobust.plots import plot_cloud, plot_selection
from pcrobust.point_selection_tuning import PSFT, PromptGenerator, psft
from pcrobust.pose import align_pose
from pcrobust.preparation import prepare
from pcrobust.purification import PAPER_PURIFICATION, purify_select
from pcrobust.refocus import normalized_entropy, point_influence, refocus_select
from pcrobust.report import Estimate, Report
from pcrobust.sampling import farthest_point_sample
from pcrobust.segments import ball_segments, graph_wavelet_segments, graph_wavelets, voxel_segments
from pcrobust.shapes import SHAPE_CLASSES, make_shapes
from pcrobust.smoothing import denoise
from pcrobust.strays import attached_select, stray_select
from pcrobust.token_filter import FeatureFilter, feature_filter
from pcrobust.training import fit
from pcrobust.transplant import transplant_test
from pcrobust.triggers import Trigger
from pcrobust.tuning import Backbone, Tuned
from pcrobust.tuning_baselines import fine_tune

__all__ = [
    "Backbone",
    "CORRUPTIONS",
    "Defense",
    "Estimate",
    "Explanation",
    "FeatureFilter",
    "Mixture",
    "Neighbors",
    "PAPER_PURIFICATION",
    "PSFT",
    "PromptGenerator",
    "Report",
    "SHAPE_CLASSES",
    "SUITES",
    "Trigger",
    "Tuned",
    "Verdict",
    "View",
    "__version__",
    "align_pose",
    "apply_mask",
    "attached_select",
    "ball_segments",
    "corrupt",
    "cvar_select",
    "defend",
    "demo_model",
    "denoise",
    "evaluate",
    "farthest_point_sample",
    "feature_filter",
    "fine_tune",
    "fit",
    "gradcam_point_attention",
    "graph_laplacian",
    "graph_wavelet_segments",
    "graph_wavelets",
    "knn",
    "load_dataset",
    "load_weights",
    "make_shapes",
    "models",
    "normalized_entropy",
    "plot_cloud",
    "plot_selection",
    "point_influence",
    "pointwolf",
    "poison",
    "prepare",
    "psft",
    "purify_select",
    "read_points",
    "refill",
    "refocus_select",
    "rsmix",
    "scale_and_shift",
    "sor_select",
    "sphere_trigger",
    "srs_select",
    "stray_select",
    "transplant_test",
    "universal_attack",
    "voxel_segments",
    "wolfmix",
    "write_points",
]
