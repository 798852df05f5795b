"""Trains a PyTorch model on handwritten digits through two parameter servers.

    python examples/parameter_server.py                       # starts all roles on this machine
    TF_CONFIG='{...}' python examples/parameter_server.py     # is one role
    mpirun -n 4 python examples/parameter_server.py           # or torchrun, or srun

Each trainer pulls the weights, computes gradients on its own share of the images and pushes them,
without waiting for the other trainers. Adam runs beside the variables. See docs/launching.md.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorferry as ferry

SERVERS = 2
BATCH_SIZE = 32
OPTIMIZER = ferry.Adam(lr=3e-3)


def say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # In one piece, since the roles share their output.


def train(cluster: ferry.Cluster, options: argparse.Namespace) -> None:
    """A trainer. All its state is on the servers, so a restarted one goes on where it was."""
    import torch  # Here, since a parameter server needs neither.
    from sklearn.datasets import load_digits

    # Sorted, since each process may have its jobs in another order.
    trainers = sorted(
        (job, task) for job in cluster.jobs.keys() - {"ps"} for task in cluster.jobs[job]
    )
    rank = trainers.index((cluster.job, cluster.task))
    torch.set_num_threads(1)  # The cores belong to the processes.
    torch.manual_seed(rank)

    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    rows = torch.tensor(np.random.default_rng(0).permutation(len(labels)))
    held_out, own = rows[: len(rows) // 5], rows[len(rows) // 5 :][rank :: len(trainers)]

    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    parameters = dict(model.named_parameters())
    with ferry.parameter_servers("ps", restore=options.checkpoint):
        weights = {name: ferry.Variable(value, name) for name, value in parameters.items()}
        epochs = ferry.Variable(np.zeros(len(trainers), "int64"), "epochs")  # Of each trainer.

    def save() -> None:
        if cluster.is_chief and options.checkpoint:
            ferry.save_variables(options.checkpoint, [*weights.values(), epochs])

    first = int(epochs.numpy()[rank])
    for _ in range(first, options.epochs):
        for batch in own[torch.randperm(len(own))].split(BATCH_SIZE):
            model.load_state_dict(ferry.read_variables(weights, tensors="torch"))
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            gradients = {name: value.grad for name, value in parameters.items()}
            ferry.apply_gradients(weights, gradients, OPTIMIZER)
        cluster.flush()  # An epoch counts once every server has applied it.
        epochs.assign_add(np.eye(len(trainers), dtype="int64")[rank])
        save()
    say(f"Trainer {rank} of {len(trainers)} went from epoch {first} to {epochs.numpy()[rank]}")

    if cluster.is_chief:
        wait_for_trainers(options)
        save()
        for name, variable in weights.items():
            say(f"{name} is on {variable.device}")
        model.load_state_dict(ferry.read_variables(weights, tensors="torch"))
        hits = model(images[held_out]).argmax(1) == labels[held_out]
        say(f"Accuracy on {len(hits)} held-out images: {hits.float().mean():.1%}")


def wait_for_trainers(options: argparse.Namespace) -> None:
    epochs = ferry.Variable.attach("epochs", job="ps")
    while epochs.numpy().min() < options.epochs:
        time.sleep(0.1)


def run_role(options: argparse.Namespace) -> None:
    """The task that TF_CONFIG names. A parameter server runs until it is told to stop."""
    with ferry.Cluster.from_env() as cluster:
        if cluster.job is None:
            sys.exit('TF_CONFIG needs a "task", such as {"type": "worker", "index": 0}')
        elif cluster.job == "ps":
            cluster.serve(options.listen)
        else:
            train(cluster, options)


def run_rank(group: ferry.Group, options: argparse.Namespace) -> None:
    """The first ranks are the parameter servers, and all end together."""
    jobs = {"ps": SERVERS, "worker": None}
    with ferry.Cluster.from_group(group, jobs, listen=options.listen) as cluster:
        if cluster.job == "worker":
            train(cluster, options)
        wait_for_trainers(options)  # Training may take longer than a collective waits.
        group.barrier()


def launch(options: argparse.Namespace) -> None:
    """Does what a scheduler would: starts each role with its TF_CONFIG, and stops what is left."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            job: [Path(folder, f"{job}{task}").as_uri() for task in range(count)]
            for job, count in {"ps": SERVERS, "worker": options.trainers}.items()
        }
        processes = []
        try:
            for job, addresses in jobs.items():
                for task in range(len(addresses)):
                    config = json.dumps({"cluster": jobs, "task": {"type": job, "index": task}})
                    command = [sys.executable, __file__, *sys.argv[1:]]
                    environment = os.environ | {"TF_CONFIG": config}
                    processes.append(subprocess.Popen(command, env=environment))
            while not all(trainer.poll() == 0 for trainer in processes[SERVERS:]):
                if any(process.poll() for process in processes):
                    sys.exit("A role failed, so the others are stopped")
                time.sleep(0.1)
        finally:
            for process in reversed(processes):  # The trainers first.
                process.terminate()
                process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=20, help="of each trainer (default: 20)")
    parser.add_argument("--trainers", type=int, default=2, help="with no launcher (default: 2)")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--listen", help="for several hosts 0.0.0.0:0, which needs FERRY_TOKEN")
    options = parser.parse_args()
    if min(options.epochs, options.trainers) < 1:
        parser.error("--epochs and --trainers must be at least 1")
    if options.checkpoint and not options.checkpoint.parent.is_dir():
        parser.error(f"--checkpoint: there is no folder {options.checkpoint.parent}")

    if os.environ.get("TF_CONFIG"):
        run_role(options)
        return
    with ferry.Group.from_env() as group:
        if group.world_size > 1:
            run_rank(group, options)
        else:
            launch(options)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except ferry.Error as error:
        sys.exit(f"{type(error).__name__}: {error}")
