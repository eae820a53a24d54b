execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cc ${PROJECT_SOURCE_DIR}/cpp/python_dispatch/*.cc)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${binding_sources})
# The bindings are the largest folder, so they are compiled in two halves.
set_source_files_properties(collective.cc elastic.cc planner.cc quorum.cc rdma.cc sharding.cc
                            tensor_tree.cc weights.cc PROPERTIES UNITY_GROUP training_bindings)
monarch_unity_build(_native)
target_link_libraries(_native PRIVATE monarch)
nanobind_add_stub(native_stub MODULE _native OUTPUT _native.pyi DEPENDS _native
                  PYTHON_PATH $<TARGET_FILE_DIR:_native>)

install(TARGETS _native host DESTINATION monarch COMPONENT python)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi DESTINATION monarch COMPONENT python)
