"""The process in which IREE compiles and runs. It ends when its standard input does."""

import contextlib
import functools
import hashlib
import os
import re
import secrets
import signal
import sys
from pathlib import Path
from typing import Any

import iree.compiler
import iree.runtime
import numpy as np
import onnx
from iree.compiler.extras import onnx_importer

from tensorferry import _native
from tensorferry._base.errors import Code, Error, InvalidArgument, make_error
from tensorferry._server.server import Server
from tensorferry.engines._engine import Arrays
from tensorferry.engines._iree_graphs import Shape, explain_failure, specialize

# The runtime's driver and the compiler's flags.
_TARGETS = {
    "cpu": (
        "local-task",
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=host",
    ),
    "vulkan": ("vulkan", "--iree-hal-target-device=vulkan"),
}

# Of the modules that one program keeps on disk, and that one worker keeps loaded.
_MAX_MODULES = 64

_MAX_THREADS = 64  # IREE's own default.


def _read_model(program: Path) -> Any:
    return onnx.load(program / "model.onnx", load_external_data=False)


def _compile(program: Path, shapes: tuple[Shape, ...], flags: list[str]) -> bytes:
    model = specialize(_read_model(program), shapes)
    try:
        info = onnx_importer.ModelInfo(model)
        module = info.create_module(context=iree.compiler.ir.Context()).operation
        onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
        compiled: bytes = iree.compiler.compile_str(
            module.get_asm(),
            input_type="onnx",
            extra_args=[*flags, "--iree-input-demote-f64-to-f32=false"],
        )
    except (iree.compiler.CompilerToolError, onnx_importer.OnnxImportError) as error:
        found = re.search(r"error: (.*)", str(error))
        message = f"IREE cannot compile this graph: {found[1] if found else error}"
        raise make_error(Code.UNIMPLEMENTED, message, False, None) from None
    return compiled


def _save(compiled: bytes, path: Path) -> None:
    """Other workers read, write and remove these files at the same time."""
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(compiled)
    partial.replace(path)
    with contextlib.suppress(FileNotFoundError):
        for old in sorted(path.parent.glob("*.vmfb"), key=os.path.getmtime)[:-_MAX_MODULES]:
            old.unlink()


class _Runner:
    def __init__(self, target: str) -> None:
        driver, *self._flags = _TARGETS[target]
        threads = min(_native.core_count(), _MAX_THREADS)
        iree.runtime.flags.parse_flags(f"--task_topology_max_group_count={threads}")
        try:
            self._config = iree.runtime.Config(device=iree.runtime.get_device(driver))
        except (RuntimeError, ValueError) as error:
            sys.exit(f"there is no {target} device: {_reason(error)}")
        self._load = functools.lru_cache(_MAX_MODULES)(self._load_uncached)

    def _load_uncached(self, program: Path, shapes: tuple[Shape, ...]) -> Any:
        path = program / f"{hashlib.sha256(repr(shapes).encode()).hexdigest()}.vmfb"
        try:
            compiled = path.read_bytes()
        except FileNotFoundError:
            compiled = _compile(program, shapes, self._flags)
            _save(compiled, path)
        module = iree.runtime.VmModule.copy_buffer(self._config.vm_instance, compiled)
        return iree.runtime.load_vm_module(module, self._config)["main"]

    def _invoke(self, program: str, inputs: Arrays) -> list[Any]:
        shapes = tuple(array.shape for array in inputs)
        function = self._load(Path(program), shapes)
        *outputs, failure = (np.array(output.to_host()) for output in function(*inputs))
        if failure:
            model = _read_model(Path(program))
            raise InvalidArgument(explain_failure(model, shapes, int(failure)))
        return outputs

    def run(self, program: str, inputs: Arrays) -> dict[str, Any]:
        """An exception would arrive without its code."""
        try:
            return {"outputs": self._invoke(program, inputs)}
        except Error as error:
            return {"error": (int(error.code), str(error))}
        except Exception as error:
            # IREE's statuses have gRPC's names too.
            codes = (code for code in Code if f"{code.name};" in str(error))
            return {"error": (int(next(codes, Code.INTERNAL)), f"IREE: {_reason(error)}")}


def _reason(error: Exception) -> str:
    """Drops the place in IREE's source that leads a status."""
    return " ".join(re.sub(r"\S+\.\w+:\d+: ", "", str(error)).split())


def _main(target: str) -> None:
    token = secrets.token_hex()
    server = Server("127.0.0.1:0", token=token, max_message_bytes=2**46)
    server.bind("run", _Runner(target).run)
    server.start()
    print(server.address, token, flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdin.read()
    # Nothing else would stop a graph or a compiler that is running.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _main(sys.argv[1])
