// One unit, since most of the time to build each of these goes into the standard headers.
#include "api.cpp"
#include "instance.cpp"
#include "launch.cpp"
#include "replay.cpp"
#include "rows.cpp"
#include "run.cpp"
#include "tensor.cpp"
#include "threads.cpp"
