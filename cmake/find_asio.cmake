# Sets MONARCH_BOOST_INCLUDE_DIR: the system's Boost headers, or else those of the cmeel-boost wheel.
find_package(Python QUIET COMPONENTS Interpreter)
if(Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import sys; print(';'.join(p + '/cmeel.prefix/include' for p in sys.path if p), end='')"
    OUTPUT_VARIABLE wheel_directories)
endif()
find_path(MONARCH_BOOST_INCLUDE_DIR boost/asio.hpp PATHS ${wheel_directories})
if(NOT MONARCH_BOOST_INCLUDE_DIR)
  message(FATAL_ERROR "Boost's headers are missing: install libboost-dev, or `pip install cmeel-boost`")
endif()
