"""Evaluates a classifier of handwritten digits on uneven shards, one for each rank.

    python examples/digits.py
    torchrun --standalone --nproc-per-node 2 examples/digits.py
    mpirun -n 3 python examples/digits.py

All print the same figures. It needs scikit-learn, and torch or mpi4py for the last two.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import tensorferry as ferry

TRAINING_IMAGES = 1000
BATCH_SIZE = 64


def train(images: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    model = LogisticRegression(max_iter=1000).fit(images, labels)
    return {"weight": model.coef_, "bias": model.intercept_}


def predict(weights: dict[str, np.ndarray], images: np.ndarray) -> np.ndarray:
    """Each class's log-probability."""
    logits = images @ weights["weight"].T + weights["bias"]
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def shard(count: int, group: ferry.Group) -> slice:
    """Later ranks get more, so an average of the ranks' own figures would be wrong."""
    begin, end = (count * rank**2 // group.world_size**2 for rank in (group.rank, group.rank + 1))
    return slice(begin, end)


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    train_images, images = np.split(pixels / 16, [TRAINING_IMAGES])
    train_labels, labels = np.split(digits, [TRAINING_IMAGES])
    meters = {
        "accuracy": ferry.meters.Accuracy(topk=(1, 3)),
        "precision": ferry.meters.PrecisionAtK(topk=3),
        "recall": ferry.meters.RecallAtK(topk=3),
    }
    loss = ferry.meters.Mean()

    with ferry.Group.from_env() as group:
        weights = group.broadcast(train(train_images, train_labels) if group.rank == 0 else None)
        mine = shard(len(labels), group)
        images, labels = images[mine], labels[mine]
        sys.stderr.write(f"rank {group.rank} of {group.world_size}: {len(labels)} images\n")
        for begin in range(0, len(labels), BATCH_SIZE):
            scores = predict(weights, images[begin : begin + BATCH_SIZE])
            target = labels[begin : begin + BATCH_SIZE]
            for meter in meters.values():
                meter.update(scores, target)
            loss.update(-scores[np.arange(len(target)), target])
        for meter in *meters.values(), loss:
            meter.sync_state(group)
        count = group.all_reduce(len(labels))

        if group.rank == 0:
            print(f"images {count}")
            for name, meter in meters.items():
                for key, figure in meter.value.items():
                    print(f"{name} {key} {figure:.6f}")
            print(f"loss {loss.value:.6f}")


if __name__ == "__main__":
    main()
