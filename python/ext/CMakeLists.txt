find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)

file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS *.c)
python_add_library(_native MODULE WITH_SOABI ${binding_sources})
target_include_directories(_native PRIVATE .)
target_link_libraries(_native PRIVATE ferry Python::NumPy)

# Hiding libferry keeps this copy apart from any other in the process, and makes calls to it direct.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(_native PRIVATE LINKER:--version-script=${exports})
set_target_properties(_native PROPERTIES LINK_DEPENDS ${exports})

install(TARGETS _native LIBRARY DESTINATION tensorferry COMPONENT python)
