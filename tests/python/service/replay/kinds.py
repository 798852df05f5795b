"""One face for both replay buffers, whose items are ints here."""

import contextlib

import tensorferry as ferry


class Items:
    type = ferry.Replay
    create = ferry.Replay

    @staticmethod
    def inserter(replay):
        return contextlib.nullcontext(replay.add)

    @staticmethod
    def numbers(sample):
        return sample[0]


class Windows:
    """Each int is a window of two like steps, in one long episode."""

    type = ferry.TrajectoryReplay

    @staticmethod
    def create(capacity, **options):
        return ferry.TrajectoryReplay(2 * capacity, 2, 2, **options)

    @staticmethod
    @contextlib.contextmanager
    def inserter(replay):
        def insert(number, priority=None):
            for _ in range(2):
                writer.append(number, priority=priority)

        with replay.writer() as writer:
            yield insert

    @staticmethod
    def numbers(sample):
        steps, mask, _, _ = sample
        assert mask.all()
        assert (steps[:, 0] == steps[:, 1]).all()
        return steps[:, 0]


def fill(kind, replay, priorities):
    """Inserts each key with its priority."""
    with kind.inserter(replay) as insert:
        for number, priority in priorities.items():
            insert(number, priority)
    return replay
