foreach(name server client)
  add_executable(ferry_example_${name} ${name}.c)
  target_link_libraries(ferry_example_${name} PRIVATE ferry::ferry)
endforeach()
