"""Loading what `ferry serve` serves: at the start, again after SIGHUP, and in a worker."""

import contextlib
import importlib
import linecache
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import tensorferry as ferry
from tensorferry import _native
from tensorferry._base.reloading import remove_doubtful_bytecode, users_modules
from tensorferry._cli import flags, targets
from tensorferry._cli.methods import Method
from tensorferry._cli.text import Failure, UsageError, describe_error, say


def check_engine_flags(chosen: list[Method], provider: str | None) -> None:
    models = [method for method in chosen if method.target.is_model]
    if len(models) == len(chosen) and any(method.options["device"] for method in chosen):
        raise UsageError("--device is for Python targets; ONNX models take --provider")
    if not models and any(method.options["outputs"] is not None for method in chosen):
        raise UsageError("--outputs is for ONNX models")
    if not models and provider is not None:
        raise UsageError("--provider is for ONNX models; Python targets take --device")


class Loader:
    def __init__(self, chosen: list[Method], provider: str | None) -> None:
        self._chosen = chosen
        self._modules_before = set(sys.modules)
        self._session = None
        if any(method.target.is_model for method in chosen):
            try:
                engine = ferry.engines.OnnxRuntime("cpu" if provider is None else provider)
            except ValueError as error:
                raise UsageError(error) from None
            self._session = ferry.Session(ferry.Executor(engine))

    def close(self) -> None:
        if self._session is not None:
            self._session.close()

    def load(self, server: ferry.Server) -> None:
        for method in self._chosen:
            self._bind(server, method, _load(method), replace=False)

    def reload(self, server: ferry.Server) -> None:
        """Imports the user's modules anew, but no installed package other than a target itself."""
        in_python = [method for method in self._chosen if not method.target.is_model]
        names = {*users_modules(), *(method.target.source for method in in_python)}
        old = {
            name: sys.modules.pop(name)
            for name in names - self._modules_before
            if name in sys.modules
        }
        importlib.invalidate_caches()
        linecache.checkcache()
        # They share modules, which a handler may import when it runs. So all load, or none does.
        self._replace(server, in_python, if_none=lambda: sys.modules.update(old))
        for method in self._chosen:
            if method.target.is_model:
                self._replace(server, [method])

    def _replace(
        self, server: ferry.Server, group: list[Method], if_none: Callable[[], None] = lambda: None
    ) -> None:
        count = 0
        try:
            for method, function in [(each, _load(each)) for each in group]:
                self._bind(server, method, function, replace=True)
                count += 1
                say(f"reloaded {method.target.name}")
        except Exception as error:
            if count == 0:
                if_none()
            for name in (method.target.name for method in group[count:]):
                say(
                    f"cannot reload {name}, so the old one goes on serving: {describe_error(error)}"
                )

    def _bind(self, server: ferry.Server, method: Method, function: Any, replace: bool) -> None:
        target, keywords = method.target, dict(method.options)
        del keywords["outputs"]
        is_module = "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module)
        session = self._session if target.is_model else None
        try:
            if is_module and not keywords["training"]:
                with contextlib.suppress(NotImplementedError):  # An exported program's is fixed.
                    function.eval()
            if is_module and keywords["device"] is not None:
                function.to(keywords["device"])
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                server.bind(target.name, function, session=session, replace=replace, **keywords)
        # A build of torch without CUDA says so with an AssertionError.
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            raise Failure(f"cannot serve {target.name}: {error}") from None
        for warning in caught:
            say(f"warning: {warning.message}")


def _load(method: Method) -> Callable[..., object]:
    began = time.time()
    try:
        return targets.load(method.target, method.options["outputs"])
    finally:
        remove_doubtful_bytecode(began)


def set_up_worker(chosen: list[Method], provider: str | None, server: ferry.Server) -> None:
    _native.set_option_names(*flags.SERVER_NAMES.items())
    try:
        Loader(chosen, provider).load(server)
    except (Failure, UsageError, ferry.Error, OSError) as error:
        sys.exit(describe_error(error))
