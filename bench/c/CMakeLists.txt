add_executable(ferry_bench_echo echo.c link_bare.c link_ferry.c)
target_link_libraries(ferry_bench_echo PRIVATE ferry::static OpenSSL::SSL)
