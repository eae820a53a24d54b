# Installs the library from BUILD into SCRATCH, builds EXAMPLE against it and checks its output.

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${SCRATCH})
run(${CMAKE_COMMAND} --install ${BUILD} --component cpp --prefix ${SCRATCH}/prefix)
run(${CMAKE_COMMAND} -S ${EXAMPLE} -B ${SCRATCH}/build -G ${GENERATOR}
    -DCMAKE_MAKE_PROGRAM=${MAKE_PROGRAM} -DCMAKE_PREFIX_PATH=${SCRATCH}/prefix
    -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_CXX_FLAGS=${FLAGS})
run(${CMAKE_COMMAND} --build ${SCRATCH}/build)
execute_process(COMMAND ${SCRATCH}/build/count_primes OUTPUT_VARIABLE output
                COMMAND_ERROR_IS_FATAL ANY)

set(expected "{cpus=4} found 9592 primes below 100000\n{cpus=2} found 25 primes below 100\n")
if(NOT output STREQUAL expected)
  message(FATAL_ERROR "The example printed\n${output}instead of\n${expected}")
endif()
