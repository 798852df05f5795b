# The part of the gRPC frontend that needs nghttp2. The library works without it.
find_path(NGHTTP2_INCLUDE_DIR nghttp2/nghttp2.h)
find_library(NGHTTP2_LIBRARY nghttp2)

if(NOT FERRY_GRPC OR NOT NGHTTP2_INCLUDE_DIR OR NOT NGHTTP2_LIBRARY)
  if(FERRY_TESTS)
    message(FATAL_ERROR "The tests need FERRY_GRPC and nghttp2 (Debian's libnghttp2-dev).")
  elseif(FERRY_GRPC)
    message(WARNING "Building without gRPC: nghttp2 (Debian's libnghttp2-dev) was not found.")
  else()
    message(WARNING "Building without gRPC: FERRY_GRPC is off.")
  endif()
  return()
endif()
message(STATUS "Building with gRPC, on ${NGHTTP2_LIBRARY}")

file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(ferry PRIVATE ${sources})
target_include_directories(ferry SYSTEM PRIVATE ${NGHTTP2_INCLUDE_DIR})
target_link_libraries(ferry PRIVATE $<BUILD_INTERFACE:${NGHTTP2_LIBRARY}>
                      $<INSTALL_INTERFACE:nghttp2>)
target_compile_definitions(ferry PRIVATE FERRY_HAS_NGHTTP2)

# Distributions add this to old versions, so the version does not tell.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_INCLUDES ${NGHTTP2_INCLUDE_DIR})
set(CMAKE_REQUIRED_LIBRARIES ${NGHTTP2_LIBRARY})
check_symbol_exists(nghttp2_option_set_stream_reset_rate_limit nghttp2/nghttp2.h
                    NGHTTP2_LIMITS_RESETS)
if(NGHTTP2_LIMITS_RESETS)
  target_compile_definitions(ferry PRIVATE FERRY_NGHTTP2_LIMITS_RESETS)
endif()
