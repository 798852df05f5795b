add_executable(ferryd main.c options.c parse.c say.c)
target_link_libraries(ferryd PRIVATE ferry::static)

if(SKBUILD)
  install(TARGETS ferryd RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
else()
  install(TARGETS ferryd RUNTIME)
endif()
