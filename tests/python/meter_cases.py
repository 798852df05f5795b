"""What the meters' tests share: the definitions in plain NumPy, and ClassyVision's test vectors.

The vectors are the inputs and expected fractions of the meter tests of ClassyVision
(https://github.com/facebookresearch/ClassyVision at 08a82e88): MIT, Copyright (c) Meta Platforms,
Inc. and affiliates. They are not in this repository. FERRY_METER_VECTORS names their file.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

from tensorferry import meters

KINDS = {
    "accuracy": meters.Accuracy,
    "precision_at_k": meters.PrecisionAtK,
    "recall_at_k": meters.RecallAtK,
}
VECTORS = Path(
    os.environ.get("FERRY_METER_VECTORS") or ROOT.parent / "shared" / "data" / "meter_vectors.json"
)


def vectors(*kinds):
    if not VECTORS.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{VECTORS} is absent"))]
    cases = json.loads(VECTORS.read_text())["vectors"]
    return [pytest.param(case, id=case["id"]) for case in cases if case["kind"] in kinds]


def meter_for(case, kinds=KINDS | {"video_accuracy": meters.VideoAccuracy}):
    config = dict(case["config"])
    return kinds[config.pop("meter")](**config)


def feed(meter, case, batch):
    scores = np.array(batch["scores"], batch.get("dtype"))
    meter.update(scores, np.array(batch["target"]), is_train=case.get("is_train", False))


def fractions(expected):
    return {key: figure["num"] / figure["den"] for key, figure in expected.items()}


def by_definition(kind, topk, scores, target):
    scores, target = np.asarray(scores, np.float64), np.asarray(target, np.float64)
    if target.ndim == 1:
        target = (target[:, None] == np.arange(scores.shape[1])).astype(np.float64)
    ordered = np.take_along_axis(target, np.argsort(-scores, axis=1, kind="stable"), axis=1)

    def figure(k):
        if kind == "accuracy":
            return ordered[:, :k].max(axis=1).mean()
        whole = k * len(scores) if kind == "precision_at_k" else target.sum()
        return np.minimum(ordered[:, :k], 1).sum() / whole if whole else 0.0

    return {f"top_{k}": figure(k) for k in topk}


def batch(rows, seed=0, classes=7):
    random = np.random.default_rng(seed)
    return random.random((rows, classes), np.float32), random.integers(classes, size=rows)


def fed(meter, *batches):
    for each in batches:
        meter.update(*each)
    return meter
