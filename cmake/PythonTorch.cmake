# For a wheel: puts the PyTorch of the Python that builds it first on CMAKE_PREFIX_PATH.
#
# PyTorch is no build requirement, because pip would then fetch the newest, and the package works
# only with the one it was built with. pip hides installed packages from a build through the
# environment, so the second try ignores that.
foreach(flag -B -E)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" ${flag} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(torch_folder)
    list(PREPEND CMAKE_PREFIX_PATH "${torch_folder}")
    return()
  endif()
endforeach()
message(FATAL_ERROR "Seqweave is built against the PyTorch that you use, and ${Python_EXECUTABLE} "
  "has none. Install PyTorch first; if it is installed, pass --no-build-isolation.")
