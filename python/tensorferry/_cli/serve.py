"""`ferry serve`."""

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import tensorferry as ferry
from tensorferry._base.closing import GRACE
from tensorferry._base.options import MAX_MESSAGE_BYTES, MAX_PENDING
from tensorferry._base.sigterm import Terminated, raising_on_sigterm
from tensorferry._cli import flags, targets
from tensorferry._cli.signatures import parse_signature
from tensorferry._cli.text import Failure, UsageError, one_line
from tensorferry._value.tensors import LIBRARIES

SUMMARY = "serve Python functions, torch Modules and ONNX models"
USAGE = "TARGET [TARGET ...]"
HELP = """\
It prints its address on standard output once it listens. On SIGTERM or Ctrl-C
it finishes the calls that it has accepted; a second signal ends it at once.

A signature has an entry for each argument of one call: float32[3, 84, 84],
float32[?, 128] for any length, int64 for a scalar, str, bytes, and nests such
as {obs: float32[4], done: bool}.

examples:
  ferry serve model:predict
  ferry serve act=agent.py:policy --batch-size 64 --signature 'float32[128]'
  ferry serve 'net=model:Net()' --batch-size 32 --device cuda
  ferry serve classify=resnet.onnx --batch-size 32 --provider cuda
  ferry serve ops:add ops:norm --signature 'norm=float32[?]'
  ferry serve model:predict --address 0.0.0.0:7000 --token-file secret
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="[NAME=]module:callable or [NAME=]path/to/file.py:callable. With () at its end, "
        "it is called once and its result is served. Or [NAME=]path/to/model.onnx",
    )
    parser.add_argument(
        "-a",
        "--address",
        default="127.0.0.1:0",
        help="host:port or unix:/path (default: a free port on 127.0.0.1)",
    )
    parser.add_argument(
        "--advertise", metavar="FILE", help="write the address there, for clients of file:///FILE"
    )
    parser.add_argument(
        "--grace",
        type=flags.seconds,
        default=GRACE,
        metavar="SECONDS",
        help="how long accepted calls get at the end (default: %(default)g)",
    )
    parser.add_argument(
        "--max-message-bytes",
        type=flags.size,
        default=MAX_MESSAGE_BYTES,
        metavar="SIZE",
        help=f"the largest call (default: {MAX_MESSAGE_BYTES >> 30}GiB)",
    )
    parser.add_argument(
        "--metrics-port", type=int, metavar="PORT", help="serve Prometheus metrics over HTTP"
    )
    parser.add_argument(
        "--metrics-host", default="127.0.0.1", metavar="HOST", help="where (default: %(default)s)"
    )
    parser.add_argument(
        "--no-grpc", action="store_false", dest="grpc", default=None, help="refuse gRPC clients"
    )
    _add_method_flags(parser.add_argument_group("methods"))
    group = parser.add_argument_group("security")
    flags.add_token_flags(group)
    group.add_argument("--tls-cert", metavar="PEM", help="serve TLS with this certificate")
    group.add_argument("--tls-key", metavar="PEM", help="its key, if that is in another file")
    group.add_argument("--tls-ca", metavar="PEM", help="demand client certificates from this CA")
    group.add_argument(
        "--insecure", action="store_true", help="listen beyond loopback, and let anybody in"
    )


def _add_method_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "-b", "--batch-size", type=flags.count, metavar="N", help="run up to N calls as one batch"
    )
    group.add_argument(
        "--collate",
        type=str.lower,
        choices=("stack", "concat", "list"),
        default="stack",
        help="how calls become a batch (default: %(default)s)",
    )
    group.add_argument(
        "--max-wait",
        type=flags.seconds,
        default=0.0,
        metavar="SECONDS",
        help="how long a batch may fill; inf waits until it is full (default: 0)",
    )
    group.add_argument(
        "--threads",
        type=flags.count,
        default=1,
        metavar="N",
        help="how many batches of a method run at once (default: 1)",
    )
    group.add_argument(
        "--max-pending",
        type=flags.count,
        default=MAX_PENDING,
        metavar="N",
        help="how many calls of a method may wait (default: %(default)s)",
    )
    group.add_argument(
        "--retry-alone",
        action=argparse.BooleanOptionalAction,
        help="run a failed batch's calls again, so that only the bad ones fail (default: for ONNX "
        "models only, since a function may have effects)",
    )
    group.add_argument(
        "--no-check-rows",
        action="store_false",
        dest="check_rows",
        help="batch an ONNX model even if its rows are not independent",
    )
    group.add_argument(
        "--training",
        action="store_true",
        help="leave a torch Module in training mode, instead of calling its eval()",
    )
    group.add_argument(
        "--tensors",
        type=str.lower,
        choices=LIBRARIES,
        help="what handlers get (default: torch for a Module, else numpy)",
    )
    group.add_argument("--device", help="where arguments and Modules go, such as cuda")
    group.add_argument("--provider", help="where ONNX models run: cpu (default), cuda or cuda:N")
    for flag, text in (("--signature", "the arguments to accept"), ("--returns", "the result")):
        group.add_argument(
            flag,
            action="append",
            default=[],
            metavar="[NAME=]SPECS",
            help=f"{text}, of every method or of NAME",
        )


def run(options: argparse.Namespace) -> None:
    # All that can be checked comes before the imports, which may take long.
    if options.batch_size is None and (options.max_wait or options.collate != "stack"):
        raise UsageError("--collate and --max-wait need --batch-size")
    if options.tls_ca is not None and options.tls_cert is None:
        raise UsageError("--tls-ca needs --tls-cert")
    chosen = [targets.parse(text) for text in options.targets]
    names = [target.name for target in chosen]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"two targets are named {name}; rename one with NAME=module:callable")
    signatures = _specs_by_name(options.signature, names)
    returns = {
        name: nests[0] if len(nests) == 1 else nests
        for name, nests in _specs_by_name(options.returns, names).items()
    }
    with (
        _session_for_models(chosen, options) as session,
        _make_server(options) as server,
        _serving_metrics(server, options),
    ):
        for target in chosen:
            function = targets.load(target)
            name = target.name
            extras: dict[str, Any] = {"session": session} if target.is_model else {}
            extras |= {"signature": signatures.get(name), "returns": returns.get(name)}
            _bind(server, name, function, options, extras)
        _serve(server, names, options.grace)


def _specs_by_name(texts: list[str], names: list[str]) -> dict[str, tuple[Any, ...]]:
    common: dict[str, tuple[Any, ...]] = {}
    named = {}
    for text in texts:
        name, _, specs = (part.strip() for part in text.rpartition("="))
        if not name:
            if common:
                raise UsageError("separate arguments by commas, or name methods as in NAME=SPECS")
            common = dict.fromkeys(names, parse_signature(specs))
        elif name in names:
            named[name] = parse_signature(specs)
        else:
            raise UsageError(f"{text!r} names no target; they are {', '.join(names)}")
    return common | named


@contextlib.contextmanager
def _session_for_models(
    chosen: list[targets.Target], options: argparse.Namespace
) -> Iterator[ferry.Session | None]:
    if options.device is not None and all(target.is_model for target in chosen):
        raise UsageError("--device is for Python targets; ONNX models take --provider")
    if not any(target.is_model for target in chosen):
        if options.provider is not None:
            raise UsageError("--provider is for ONNX models; Python targets take --device")
        yield None
        return
    try:
        engine = ferry.engines.OnnxRuntime("cpu" if options.provider is None else options.provider)
    except ValueError as error:
        raise UsageError(error) from None
    with contextlib.closing(ferry.Session(ferry.Executor(engine))) as session:
        yield session


def _make_server(options: argparse.Namespace) -> ferry.Server:
    advertise = options.advertise
    if advertise is not None and not advertise.strip().lower().startswith("file:"):
        advertise = os.path.abspath(advertise)
    keywords = flags.security(options)
    try:
        return ferry.Server(
            options.address,
            insecure=options.insecure,
            max_message_bytes=options.max_message_bytes,
            advertise=advertise,
            grpc=options.grpc,
            **keywords,
        )
    except ValueError as error:
        raise UsageError(error) from None


def _bind(
    server: ferry.Server,
    name: str,
    function: Any,
    options: argparse.Namespace,
    extras: dict[str, Any],
) -> None:
    is_module = "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module)
    try:
        if is_module and not options.training:
            with contextlib.suppress(NotImplementedError):  # An exported program's mode is fixed.
                function.eval()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            server.bind(
                name,
                function,
                options.batch_size,
                collate=options.collate,
                max_wait=options.max_wait,
                num_threads=options.threads,
                max_pending=options.max_pending,
                tensors=options.tensors,
                device=options.device,
                retry_alone=options.retry_alone,
                check_rows=options.check_rows,
                training=options.training,
                **extras,
            )
        if is_module and options.device is not None:
            function.to(options.device)
    # A build of torch without CUDA says so with an AssertionError.
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise Failure(f"cannot serve {name}: {error}") from None
    for warning in caught:
        _say(f"warning: {warning.message}")


@contextlib.contextmanager
def _serving_metrics(server: ferry.Server, options: argparse.Namespace) -> Iterator[None]:
    if options.metrics_port is None:
        yield
        return
    try:
        from tensorferry.prometheus import Collector  # noqa: I001 (its error says what to install)
        from prometheus_client import REGISTRY, start_http_server

        http, _ = start_http_server(options.metrics_port, options.metrics_host)
    except (ImportError, OSError, OverflowError) as error:
        raise Failure(f"cannot serve metrics on port {options.metrics_port}: {error}") from None
    REGISTRY.register(collector := Collector(server))
    _say(f"metrics are at /metrics on port {http.server_port} of {options.metrics_host}")
    with http:
        try:
            yield
        finally:
            http.shutdown()
            REGISTRY.unregister(collector)


def _serve(server: ferry.Server, names: list[str], grace: float) -> None:
    """Unlike `Server.serve`, it is ready for SIGTERM by the time that anybody has the address."""
    with contextlib.suppress(Terminated), raising_on_sigterm():
        try:
            server.start()
            _say(f"serving {', '.join(names)} on {server.address}")
            print(server.address, flush=True)
            server.wait()
        except (KeyboardInterrupt, Terminated):
            try:
                _say(f"stopping; accepted calls get {grace:g} s")
                server.stop(grace)
            finally:
                server.stop(0)
            raise


def _say(text: str) -> None:
    print(f"ferry: {one_line(text)}", file=sys.stderr, flush=True)
