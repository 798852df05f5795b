# Without zstd the library works, and stores steps as they are.
find_path(ZSTD_INCLUDE_DIR zstd.h)
find_library(ZSTD_LIBRARY zstd)

if(NOT ZSTD_INCLUDE_DIR OR NOT ZSTD_LIBRARY)
  if(FERRY_TESTS)
    message(FATAL_ERROR "The tests need zstd (Debian's libzstd-dev).")
  endif()
  message(WARNING "Building without compression: zstd (Debian's libzstd-dev) was not found.")
  return()
endif()
message(STATUS "Building with compression, on ${ZSTD_LIBRARY}")

target_include_directories(ferry SYSTEM PRIVATE ${ZSTD_INCLUDE_DIR})
target_link_libraries(ferry PRIVATE $<BUILD_INTERFACE:${ZSTD_LIBRARY}> $<INSTALL_INTERFACE:zstd>)
set_source_files_properties(compression.c ${PROJECT_SOURCE_DIR}/src/rpc/features.c
  TARGET_DIRECTORY ferry PROPERTIES COMPILE_DEFINITIONS FERRY_HAS_ZSTD)
