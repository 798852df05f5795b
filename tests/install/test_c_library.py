"""Programs outside the tree, against what `cmake --install` or `add_subdirectory` gives."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from commands import run
from support import ROOT, Child

BIN = Path(sys.executable).parent
EXAMPLES = ROOT / "examples" / "c"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after the install, which no file in it should mind."""
    folder = tmp_path_factory.mktemp("install")
    run(BIN / "cmake", "--install", ROOT / "build" / "c", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "second")


@pytest.fixture(scope="module")
def libraries(prefix):
    return next(prefix.glob("lib*/**/libferry.a")).parent


def build(source, folder, prefix):
    ninja = f"-DCMAKE_MAKE_PROGRAM={BIN / 'ninja'}"
    run(
        BIN / "cmake", "-GNinja", ninja, "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    run(BIN / "cmake", "--build", folder)


def needed(program):
    return re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "--dynamic", program))


def assert_examples_talk(folder):
    with Child(folder / "ferry_example_server", "127.0.0.1:0") as server:
        assert "all correct" in run(folder / "ferry_example_client", server.read_line())
        server.process.send_signal(signal.SIGTERM)
        server.finish()


def test_examples_build_with_find_package(prefix, tmp_path):
    build(EXAMPLES, tmp_path, prefix)
    assert "libferry.so.0" in needed(tmp_path / "ferry_example_client")
    assert_examples_talk(tmp_path)


@pytest.mark.parametrize("is_static", [False, True], ids=["shared", "static"])
def test_examples_build_with_pkg_config(libraries, tmp_path, is_static):
    environment = os.environ | {"PKG_CONFIG_PATH": str(libraries / "pkgconfig")}
    mode = ["--static"] if is_static else []
    flags = run("pkg-config", "--cflags", "--libs", *mode, "ferry", env=environment).split()
    flags[flags.index("-lferry")] = "-l:libferry.a" if is_static else "-lferry"
    for name in ("server", "client"):
        program = tmp_path / f"ferry_example_{name}"
        run("cc", EXAMPLES / f"{name}.c", "-o", program, *flags, f"-Wl,-rpath,{libraries}")
        assert ("libferry.so.0" in needed(program)) != is_static
    assert_examples_talk(tmp_path)


def test_cpp_program_links_the_static_library_and_mpi(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.20)
        project(user LANGUAGES C CXX)
        find_package(ferry 0.1 REQUIRED COMPONENTS mpi)
        add_executable(user user.cpp)
        target_compile_definitions(user PRIVATE OMPI_SKIP_MPICXX)
        target_link_libraries(user PRIVATE ferry::mpi ferry::static)
    """)
    (tmp_path / "user.cpp").write_text("""
        #include <ferry/ferry.h>
        #include <ferry/group_mpi.h>
        #include <cstdio>
        auto *volatile keeps_mpi = &ferry_group_create_mpi;
        int main() {
            ferry_value *features = ferry_features();
            std::printf("%s %d", ferry_version(), ferry_map_find(features, "tls") != nullptr);
            ferry_value_release(features);
        }
    """)
    build(tmp_path, tmp_path / "build", prefix)
    assert re.fullmatch(r"\d+\.\d+\.\d+ 1", run(tmp_path / "build" / "user"))
    assert "libferry.so.0" not in needed(tmp_path / "build" / "user")


def test_program_of_the_manual_builds_with_add_subdirectory(tmp_path):
    page = (ROOT / "docs" / "c-api.md").read_text()
    (tmp_path / "user.c").write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.20)
        project(user LANGUAGES C)
        add_subdirectory("{ROOT}" ferry EXCLUDE_FROM_ALL)
        foreach(library ferry static)
          add_executable(with_${{library}} user.c)
          target_link_libraries(with_${{library}} PRIVATE ferry::${{library}})
        endforeach()
    """)
    build(tmp_path, tmp_path / "build", prefix="")
    for name, is_shared in ("with_ferry", True), ("with_static", False):
        assert run(tmp_path / "build" / name) == "5\n"
        assert ("libferry.so.0" in needed(tmp_path / "build" / name)) == is_shared


@pytest.mark.parametrize("compiler", ["cc -x c -std=c11", "c++ -x c++ -std=c++11"])
def test_each_header_compiles_by_itself(prefix, compiler):
    headers = sorted((prefix / "include" / "ferry").glob("*.h"))
    assert [header.name for header in headers] == sorted(os.listdir(ROOT / "include" / "ferry"))
    mpi = [flag.replace("-I", "-isystem") for flag in run("mpicc", "--showme:compile").split()]
    strictly = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-DOMPI_SKIP_MPICXX"]
    run(*compiler.split(), "-fsyntax-only", *strictly, f"-I{prefix / 'include'}", *mpi, *headers)


def test_static_library_claims_only_names_with_its_prefix(libraries):
    listing = run("nm", "--extern-only", "--defined-only", libraries / "libferry.a")
    names = re.findall(r"^\w+ \w (\S+)$", listing, re.MULTILINE)
    assert "ferry_client_call" in names
    assert [name for name in names if not name.startswith("ferry_")] == []


def test_installed_ferryd_runs(prefix):
    assert "--executor" in run(prefix / "bin" / "ferryd", "--help")
