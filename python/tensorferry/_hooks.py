"""Gives the extension the Python functions that it calls off its fast paths."""

from tensorferry import (
    _client,
    _courier,
    _errors,
    _future,
    _native,
    _ref,
    _spec,
    _tensors,
    _traced_calls,
)


def install() -> None:
    _native.set_hooks(
        adapt=_tensors.adapt,
        call_async=_future.call_async,
        describe_failure=_errors.describe_failure,
        describe_method=_client.describe_method,
        future_type=_future.Future,
        make_error=_errors.make_error,
        make_spec=_spec.Spec,
        record_call=_traced_calls.record_call,
        ref_type=_ref.Ref,
        start_courier=_courier.start,
    )
