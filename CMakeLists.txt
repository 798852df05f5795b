cmake_minimum_required(VERSION 3.20)

file(STRINGS include/ferry/runtime.h version_line REGEX "define FERRY_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(tensorferry VERSION ${version} LANGUAGES C)

option(FERRY_PYTHON "Build the Python extension" ${SKBUILD})
option(FERRY_MPI "Build ferry::mpi, a library for groups on MPI" OFF)
option(FERRY_GRPC "Build the gRPC frontend, if nghttp2 is found" ON)
option(FERRY_TESTS "Build the C tests, which need cmocka and nghttp2" OFF)
option(FERRY_FUZZ "With FERRY_TESTS and clang, build the library for the fuzz targets" OFF)
option(FERRY_EXAMPLES "Build the C examples" OFF)
option(FERRY_BENCH "Build the C benchmarks" OFF)
set(FERRY_SANITIZE "" CACHE STRING "What to pass to -fsanitize=, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wno-unused-parameter -Wno-psabi -fno-semantic-interposition
                    -fno-plt)

if(FERRY_SANITIZE)
  add_compile_options(-fsanitize=${FERRY_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${FERRY_SANITIZE})
endif()

# A call crosses many small functions in many files. Fat objects keep the archive usable by any linker.
if(CMAKE_BUILD_TYPE STREQUAL "Release" AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-flto=auto -ffat-lto-objects)
  add_link_options(-flto=auto -Wno-psabi)
endif()

# GCC clears small structs with `rep stos`, whose start-up cost is a sixth of a small call on AMD.
if(CMAKE_C_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64"
   AND CMAKE_BUILD_TYPE STREQUAL "Release")
  add_compile_options(-mstringop-strategy=libcall)
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto SSL)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
# These two folders need libraries that are optional.
list(FILTER sources EXCLUDE REGEX "/(http2|mpi)/[^/]+$")
add_library(ferry STATIC ${sources})
add_library(ferry::static ALIAS ferry)
# So that the optimizers' loops use vectors, where they can: Clang warns that a sanitized one cannot.
# None of this changes a result or needs OpenMP's library.
set_source_files_properties(src/compute/executor/variable/optimizer.c PROPERTIES
  COMPILE_OPTIONS "-fopenmp-simd;-fno-math-errno;-Wno-pass-failed")
# ONNX Runtime's exception for a failed allocation passes through this file.
set_source_files_properties(src/compute/engine/ort/memory.c PROPERTIES COMPILE_OPTIONS -fexceptions)
set(headers $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(ferry PUBLIC ${headers} PRIVATE src)
target_link_libraries(ferry PUBLIC Threads::Threads
                      PRIVATE OpenSSL::SSL OpenSSL::Crypto m ${CMAKE_DL_LIBS})
add_subdirectory(src/frontend/grpc/http2)
add_subdirectory(src/service/trajectory)

# The same objects serve for both. Threads and fork handlers outlive any `dlclose`, hence nodelete.
add_library(ferry_shared SHARED $<TARGET_OBJECTS:ferry>)
add_library(ferry::ferry ALIAS ferry_shared)
set_target_properties(ferry_shared PROPERTIES OUTPUT_NAME ferry VERSION ${version} SOVERSION 0)
target_include_directories(ferry_shared PUBLIC ${headers})
target_link_libraries(ferry_shared PRIVATE $<GENEX_EVAL:$<TARGET_PROPERTY:ferry,LINK_LIBRARIES>>)
target_link_options(ferry_shared PRIVATE LINKER:-z,nodelete)

add_subdirectory(tools/ferryd)
if(FERRY_MPI)
  add_subdirectory(src/service/group/mpi)
endif()
if(FERRY_PYTHON)
  add_subdirectory(python/ext)
else()
  include(cmake/install.cmake)
endif()
if(FERRY_EXAMPLES)
  add_subdirectory(examples/c)
endif()
if(FERRY_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
  add_subdirectory(tests/c/allocation)
  add_subdirectory(tests/fuzz)
endif()
if(FERRY_BENCH)
  add_subdirectory(bench/c)
endif()
