# monarch_unity_build(TARGET [ALONE SOURCE...])
#
# Compiles a target's sources as one translation unit for each folder. Most of a source's time goes
# into the headers and templates that it shares with its neighbours, so this saves most of a build.
# It needs the names in the anonymous namespaces of a folder to be unique.
#
# A source that has a UNITY_GROUP already keeps it. List as ALONE those that are slow to compile
# and share nothing, so that an edit to a neighbour does not compile them again.
function(monarch_unity_build target)
  if(NOT MONARCH_UNITY_BUILD)
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" ALONE)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    get_source_file_property(group ${source} UNITY_GROUP)
    if(NOT group)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(GET folder FILENAME group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
  if(arg_ALONE)
    set_source_files_properties(${arg_ALONE} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
endfunction()
