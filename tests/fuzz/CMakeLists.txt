# Each source is one libFuzzer program, and one test.
set(MONARCH_FUZZ_SECONDS 20 CACHE STRING "How long each fuzzer runs")

file(GLOB fuzzers CONFIGURE_DEPENDS *.cc)
foreach(source ${fuzzers})
  cmake_path(GET source STEM name)
  add_executable(fuzz-${name} ${source})
  target_link_libraries(fuzz-${name} PRIVATE agent)
  if(NOT MONARCH_FUZZ)  # they are listed for clang-tidy all the same
    set_target_properties(fuzz-${name} PROPERTIES EXCLUDE_FROM_ALL ON)
    continue()
  endif()
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
  set(corpus ${CMAKE_CURRENT_BINARY_DIR}/corpus-${name})
  file(MAKE_DIRECTORY ${corpus})
  add_test(NAME Fuzz.${name} COMMAND fuzz-${name} ${corpus} -max_total_time=${MONARCH_FUZZ_SECONDS}
                                     -timeout=10 -len_control=20 -max_len=2048 -verbosity=0 -print_funcs=0)
endforeach()
