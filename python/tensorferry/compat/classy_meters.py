"""ClassyVision's meters, on `tensorferry.meters`. Bad input is an `AssertionError`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from tensorferry import meters
from tensorferry._base.errors import InvalidArgument

__all__ = ["AccuracyMeter", "PrecisionAtKMeter", "RecallAtKMeter", "VideoAccuracyMeter"]


@contextmanager
def _asserting() -> Iterator[None]:
    try:
        yield
    except (InvalidArgument, TypeError) as error:
        raise AssertionError(str(error)) from None


class _ClassyMeter(meters._TopK):
    def __init__(self, topk: int | Iterable[int]) -> None:
        with _asserting():
            super().__init__(topk)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Makes a meter from its constructor's arguments by name. Other keys are ignored."""
        return cls(config["topk"])

    @property
    def name(self) -> str:
        """ClassyVision's name for this kind of meter, such as "accuracy"."""
        return self._kind

    def update(  # type: ignore[override]  # ClassyVision's parameters.
        self, model_output: object, target: object, mask: object = None, **kwargs: Any
    ) -> None:
        """Counts a batch. Of the further keywords only `is_train` has a meaning."""
        with _asserting():
            super().update(model_output, target, mask, is_train=kwargs.get("is_train", False))

    def validate(
        self, model_output_shape: Sequence[int | None], target_shape: Sequence[object]
    ) -> None:
        """Asserts scores of rank 2, a target of rank 1 or 2, and every k below the class count."""
        with _asserting():
            super().validate(model_output_shape, target_shape)

    def get_classy_state(self) -> dict[str, Any]:
        """The meter's `state_dict()`."""
        return self.state_dict()

    def set_classy_state(self, state: Mapping[str, Any]) -> None:
        """Loads what `get_classy_state` gave on a meter of the same kind and settings."""
        with _asserting():
            self.load_state_dict(state)


class AccuracyMeter(_ClassyMeter, meters.Accuracy):
    """Top-k accuracy."""


class PrecisionAtKMeter(_ClassyMeter, meters.PrecisionAtK):
    """Precision at k."""


class RecallAtKMeter(_ClassyMeter, meters.RecallAtK):
    """Recall at k."""


class VideoAccuracyMeter(_ClassyMeter, meters.VideoAccuracy):
    """Top-k accuracy of videos, from the mean scores of consecutive clips."""

    def __init__(
        self, topk: int | Iterable[int], clips_per_video_train: int, clips_per_video_test: int
    ) -> None:
        with _asserting():
            meters.VideoAccuracy.__init__(self, topk, clips_per_video_train, clips_per_video_test)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """As for the other meters. "clips_per_video_train" is 1 by default."""
        train = config.get("clips_per_video_train", 1)
        return cls(config["topk"], train, config["clips_per_video_test"])

    def update(  # type: ignore[override]  # ClassyVision's parameters.
        self,
        model_output: object,
        target: object,
        is_train: object = False,
        *,
        mask: object = None,
        **kwargs: Any,
    ) -> None:
        """Counts a batch of whole videos. As in ClassyVision, `is_train` may come third."""
        super().update(model_output, target, mask, is_train=is_train)
